# Yang, Daskalakis and Karniadakis, section 4.4: the potential of section 4.3, measured with noise of an unknown level.
name: noisy-2d
trial:
  problem: noisy-potential
  n: 1e5
  particles: same
grid:
  drift: [parametric, neural-potential]
  method: [moments, sliced]
  seed: [0, 1, 2]
figures: [training, drifts]
scores: [drift_parameters_rel_rms, diffusion_rel_rms, measurement_noise_rel, drift_rel_mse_dense]
budgets:
  quick:
    trial:
      n: 1e4
    grid:
      drift: [parametric]
      seed: [0]
