# Yang, Daskalakis and Karniadakis, Appendix C: error against the size of the data.
name: appendix-c
trial:
  problem: double-well
  dim: 2
grid:
  n: [1e3, 1e4, 1e5, 1e6, 1e7]
  drift: [cubic, neural]
  method: [moments, sliced]
  seed: [0, 1, 2]
include:
  - {drift: gp, method: moments}
figures: [figure-14]
budgets:
  quick:
    grid:
      n: [1e3, 1e4, 1e5]
      seed: [0]
