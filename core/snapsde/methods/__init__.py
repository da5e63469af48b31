"""Ways of fitting, and the two optimisers that they share."""
