# What Hathcock, Squillante and Tu's equations allow and their experiment leaves out: a nonlinear drift, with a
# diffusion that depends on the state. The flow is given the true diffusion.
name: multiplicative-noise
trial:
  problem: rough-wells
arms:
  known tracks: {method: pairings, particles: labelled, n: 100}
  pairings: &same {method: pairings, particles: same, n: 100}
  assignment: {<<: *same, method: assignment}
  flow: {<<: *same, method: flow, diffusion: known, steps: 400}
  nets on known tracks: {<<: *same, particles: labelled, drift: neural, diffusion: neural}
  nets by pairings: {<<: *same, drift: neural, diffusion: neural}
  nets by assignment: {<<: *same, method: assignment, drift: neural, diffusion: neural}
  # As many points, over the same time, in 6 snapshots. These gaps are too long to pair, and tell transitions apart.
  long gaps by moments: &long {method: moments, particles: same, n: 500, snapshots: 6, gap: 0.3}
  long gaps in one step: &carried {<<: *long, method: sinkhorn, start: previous, transition: gaussian, steps: 400}
  long gaps refined: {<<: *carried, transition: refined}
  long gaps on a grid: {<<: *carried, transition: fokker-planck}
grid:
  arm:
    - known tracks
    - pairings
    - assignment
    - flow
    - nets on known tracks
    - nets by pairings
    - nets by assignment
    - long gaps by moments
    - long gaps in one step
    - long gaps refined
    - long gaps on a grid
  seed: [0, 1, 2, 3, 4]
figures: [arms, drifts]
scores: [drift_rel_mse_data, diffusion_matrix, diffusion_trace]
budgets:
  quick:
    trial: {snapshots: 6, steps: 100}
    grid:
      seed: [0]
