# Why Appendix C of Yang et al. stops improving: the sliced method's error against its batch, its time step and N.
name: batch-size
trial:
  problem: double-well
  dim: 2
  method: sliced
  transition: euler
grid:
  n: [1e4, 1e5, 1e6]
  batch: [250, 1000, 4000]
  step: [0.05, 0.01]
  seed: [0, 1, 2]
budgets:
  quick:
    grid:
      n: [1e4, 1e5]
      batch: [250, 1000]
      step: [0.05]
      seed: [0]
