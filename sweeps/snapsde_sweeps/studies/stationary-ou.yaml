# Hathcock, Squillante and Tu, section 3: a circulating 6D population at rest, with the paper's 2 × 10 network.
# The flow is given the true diffusion, which it cannot learn.
name: stationary-ou
trial:
  problem: circulating-ou
  n: 200
  width: 10
arms:
  known tracks: {method: pairings, particles: labelled}
  pairings: {method: pairings, particles: same}
  assignment: {method: assignment, particles: same}
  wasserstein: {method: wasserstein, particles: same, start: previous, transition: refined, steps: 400, learning_rate: 0.03}
  sinkhorn: {method: sinkhorn, particles: same, start: previous, transition: gaussian, steps: 400}
  flow: {method: flow, particles: same, diffusion: known, steps: 400}
  fresh flow: {method: flow, particles: fresh, diffusion: known, steps: 400}
grid:
  arm: [known tracks, pairings, assignment, wasserstein, sinkhorn, flow, fresh flow]
  drift: [linear, neural]
  seed: [0, 1, 2, 3, 4]
figures: [figure-1, arms]
scores: [drift_entry, diffusion_entry, diffusion_trace, drift_matrix, rotation_found, prediction_bias]
budgets:
  quick:
    trial: {snapshots: 6, steps: 100}
    grid:
      drift: [linear]
      seed: [0]
