# The fit with no options: a Gaussian-process drift with bands, and growth where the evidence wants it.
name: no-formula
trial:
  method: auto
arms:
  wells 2D: {problem: wells, dim: 2, n: 3000}
  van der Pol: {problem: van-der-pol, n: 3000}
  tristable: {problem: tristable, n: 3000}
  wells 10D: {problem: wells, dim: 10, n: 3000}
  gene ring 7D: {problem: gene-ring, n: 1500}
  turned wells 5D: {problem: turned-wells, n: 3000}
  dividing: {problem: dividing, n: 3000}
  dividing with sizes: {problem: dividing, sizes: known, n: 3000}
  selected switch: {problem: selected-switch, n: 3000}
  switch 2D: {problem: switch, dim: 2, n: 3000}
  switch 5D: {problem: switch, n: 1000}
  gated switch: {problem: gated-switch, n: 600}
grid:
  arm:
    - wells 2D
    - van der Pol
    - tristable
    - wells 10D
    - gene ring 7D
    - turned wells 5D
    - dividing
    - dividing with sizes
    - selected switch
    - switch 2D
    - switch 5D
    - gated switch
  seed: [200, 201, 202, 203, 204, 205, 206, 207]
figures: [arms]
scores: [drift_rel_mse_data, band_coverage, noise_ratio, growth_correlation, committed, p_value]
budgets:
  quick:
    grid:
      seed: [200]
