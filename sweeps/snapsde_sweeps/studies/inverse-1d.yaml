# Yang, Daskalakis and Karniadakis, section 4.2: the double well from three snapshots, and its density at t = 5.
name: inverse-1d
trial:
  problem: double-well
  dim: 1
  n: 1e4
grid:
  drift: [cubic, neural]
  method: [moments, sliced]
  seed: [0, 1, 2]
figures: [drifts, training, forecast]
scores: [drift_rel_l2_mean, drift_rel_mse_data, diffusion_rel_rms, forecast_ise]
budgets:
  quick:
    grid:
      seed: [0]
