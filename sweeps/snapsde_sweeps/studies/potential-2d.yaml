# Yang, Daskalakis and Karniadakis, section 4.3: a potential, as a formula and as a network, with correlated noise.
name: potential-2d
trial:
  problem: potential
  n: 1e5
  particles: same
grid:
  drift: [parametric, neural-potential]
  method: [moments, sliced]
  seed: [0, 1, 2]
figures: [clouds, training, drifts]
scores: [drift_parameters_rel_rms, diffusion_rel_rms, drift_rel_mse_dense]
budgets:
  quick:
    trial:
      n: 1e4
    grid:
      seed: [0]
