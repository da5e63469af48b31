# Yang, Daskalakis and Karniadakis, Appendix B: the drift's estimate oscillates under WGAN-GP, and not under sliced.
# The rate is the paper's, and constant, since a falling one would damp the oscillation.
name: oscillation
trial:
  problem: drifting-brownian
  n: 1e4
  learning_rate: 0.001
  critic_rate: 0.001
  schedule: constant
grid:
  method: [moments, sliced, wgan]
  seed: [0, 1, 2]
figures: [training]
scores: [drift_parameters_rel_rms, diffusion_rel_rms]
budgets:
  standard:
    trial:
      steps: 4000
      batch: 256
  quick:
    grid:
      seed: [0]
