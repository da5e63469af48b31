# Every distance between clouds, by dimension and data size: what section 3.2 of Yang et al. leaves open.
name: metrics
trial:
  problem: double-well
grid:
  dim: [2, 10]
  n: [1e3, 1e5]
  method: [moments, sliced, wgan, wgan-conditional, mmd, sinkhorn, wasserstein]
  seed: [0, 1, 2]
figures: [wall-time]
scores: [drift_rel_ise, drift_rel_l2_mean, diffusion_abs_mean]
budgets:
  quick:
    grid:
      dim: [2]
      n: [1e3]
      seed: [0]
