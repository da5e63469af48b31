# Hathcock, Squillante and Tu's experiment, with one thing changed at a time: how errors scale, and where pairing ends.
name: pairing-scaling
trial:
  problem: circulating-ou
arms:
  usual: {n: 200}
  N 25: {n: 25}
  N 70: {n: 70}
  N 500: {n: 500}
  N 1000: {n: 1000}
  K 3: {n: 200, snapshots: 3}
  K 7: {n: 200, snapshots: 7}
  K 60: {n: 200, snapshots: 60}
  gap 0.025: {n: 200, gap: 0.025}
  gap 0.2: {n: 200, gap: 0.2}
  gap 0.4: {n: 200, gap: 0.4}
  gap 0.8: {n: 200, gap: 0.8}
  speed 2: {n: 200, speed: 2}
  missed 0.1: {n: 200, missing: 0.1}
  missed 0.3: {n: 200, missing: 0.3}
grid:
  arm: [usual, N 25, N 70, N 500, N 1000, K 3, K 7, K 60, gap 0.025, gap 0.2, gap 0.4, gap 0.8, speed 2, missed 0.1, missed 0.3]
  method: [pairings]
  particles: [same, labelled]
  seed: [0, 1, 2, 3, 4]
figures: [factors]
scores: [drift_matrix, diffusion_matrix, diffusion_trace, links_found]
budgets:
  quick:
    grid:
      arm: [usual, K 3, K 7]
      seed: [0]
