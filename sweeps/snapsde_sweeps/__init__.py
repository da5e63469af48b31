"""Studies: a grid of trials, run by Ray Tune and recorded in MLflow. Importing this package imports neither."""
