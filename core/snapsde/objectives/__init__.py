"""What is minimised: an experiment and a loss on the data, as a function of θ."""
