# Yang, Daskalakis and Karniadakis, section 4.2: the double well with 1.5-stable noise, and two cures for its tails.
name: levy-1d
trial:
  problem: levy-well
  dim: 1
  n: 1e4
arms:
  moments: {method: moments}
  plain: {method: sliced, bound: null}
  mask: {method: sliced, bound: null, window: -3 < x1 < 3}
  bounded: {method: sliced, bound: 2}
grid:
  drift: [cubic, neural]
  arm: [moments, plain, mask, bounded]
  seed: [0, 1, 2]
figures: [drifts, training, forecast]
scores: [drift_rel_mse_data, diffusion_rel_rms, forecast_ise]
budgets:
  quick:
    grid:
      drift: [cubic]
      seed: [0]
