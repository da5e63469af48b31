"""Estimators to compare with. Each is one file with `fit` and `push`, as your own would be."""
