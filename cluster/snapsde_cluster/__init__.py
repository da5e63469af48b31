"""Starts and stops Ray safely."""
