"""The equation: its terms, its initial laws and how it is stepped."""
