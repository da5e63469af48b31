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
figures: [training, drifts]
budgets:
  quick:
    trial:
      n: 1e4
    grid:
      seed: [0]
