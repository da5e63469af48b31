"""From an equation to simulated snapshots: a start, a propagator, and the experiment that joins them."""
