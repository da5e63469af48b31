# Yang, Daskalakis and Karniadakis, section 4.5: error against dimension, with and without coupled noise.
name: dim-scaling
trial:
  n: 1e5
  particles: same
grid:
  dim: [2, 5, 10, 20]
  problem: [double-well, coupled-wells]
  method: [moments, sliced, wgan]
  seed: [0, 1, 2]
figures: [dimensions, training, drifts]
scores: [drift_rel_l2_mean, drift_rel_l2_max, diffusion_abs_mean]
budgets:
  quick:
    trial:
      n: 1e4
    grid:
      dim: [2, 5]
      seed: [0]
