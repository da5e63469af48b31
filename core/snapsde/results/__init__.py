"""A finished fit: its members, its summary and its folder."""
