# Yang, Daskalakis and Karniadakis, section 4.2: the double well with 1.5-stable noise, with and without a bounded map.
name: levy-1d
trial:
  problem: levy-well
  dim: 1
  n: 1e4
grid:
  drift: [cubic, neural]
  bound: [null, 2]
  method: [moments, sliced]
  seed: [0, 1, 2]
figures: [drifts, training, forecast]
budgets:
  quick:
    grid:
      drift: [cubic]
      seed: [0]
