# Why Appendix C of Yang et al. stops improving: the sliced method's error against N, by its batch and its time step.
# As in the paper, the optimiser's steps do not grow with N. The batch arms have step control.
name: batch-size
trial:
  problem: double-well
  dim: 2
  method: sliced
  steps: 2000
arms:
  batch 250: {batch: 250}
  batch 1000: {batch: 1000}
  batch 4000: {batch: 4000}
  batch 1000, Euler 0.05: {batch: 1000, transition: euler, step: 0.05}
  batch 1000, Euler 0.01: {batch: 1000, transition: euler, step: 0.01}
grid:
  n: [1e4, 1e5, 1e6]
  arm: [batch 250, batch 1000, batch 4000, "batch 1000, Euler 0.05", "batch 1000, Euler 0.01"]
  seed: [0, 1, 2]
figures: [errors]
scores: [drift_rel_ise, drift_parameters_bias, diffusion_mse]
budgets:
  quick:
    trial:
      steps: 300
    grid:
      n: [1e4, 1e5]
      arm: [batch 250, "batch 1000, Euler 0.05"]
      seed: [0]
  paper:
    trial:
      steps: 200000
