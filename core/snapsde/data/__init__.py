"""Snapshots: their readers, their preparation, and the form in which a fit sees them."""
