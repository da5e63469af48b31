# Yang, Daskalakis and Karniadakis, section 5: a population at rest shows its speed in pairs, and not in marginals.
name: paired-ou
trial:
  problem: stationary-ou
  n: 1e4
grid:
  drift: [parametric, neural]
  particles: [labelled, same]
  method: [moments, sliced]
  seed: [0, 1, 2]
figures: [drifts, training]
scores: [drift_parameters_rel_rms, drift_rel_mse_data, diffusion_rel_rms]
budgets:
  quick:
    grid:
      drift: [parametric]
      seed: [0]
