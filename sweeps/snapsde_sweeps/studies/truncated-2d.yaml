# Yang, Daskalakis and Karniadakis, section 4.4: the potential of section 4.3, seen only where x1 < 0.5.
name: truncated-2d
trial:
  problem: truncated-potential
  n: 1e5
  particles: same
grid:
  drift: [parametric, neural-potential]
  method: [moments, sliced]
  seed: [0, 1, 2]
figures: [training, drifts]
scores: [drift_parameters_rel_rms, diffusion_rel_rms, drift_rel_mse_dense]
budgets:
  quick:
    trial:
      n: 1e4
    grid:
      drift: [parametric]
      seed: [0]
