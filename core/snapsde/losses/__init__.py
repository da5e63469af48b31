"""Distances between point clouds, one to a file."""
