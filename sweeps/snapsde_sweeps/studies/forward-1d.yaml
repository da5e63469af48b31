# Yang, Daskalakis and Karniadakis, section 4.1: a known equation pools five small snapshots, unless they share paths.
name: forward-1d
trial:
  problem: two-humps
  n: 1e3
grid:
  particles: [fresh, same]
  method: [moments, sliced]
  seed: [0, 1, 2]
figures: [densities, density-errors]
scores: [density_ise, kernel_ise, forecast_ise]
budgets:
  quick:
    grid:
      seed: [0]
