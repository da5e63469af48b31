"""What the data say at a minimum: error bars, tests, and what they leave open."""
