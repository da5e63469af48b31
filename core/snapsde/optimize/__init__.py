"""Gauss-Newton, BFGS and Adam, and the monitor that runs them. They know nothing of equations."""
