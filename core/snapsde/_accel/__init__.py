"""The tuned operations. Each equals a plain one that a test compares it with."""
