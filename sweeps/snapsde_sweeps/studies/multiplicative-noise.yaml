# What Hathcock, Squillante and Tu's equations allow and their experiment leaves out: a nonlinear drift, with a
# diffusion that depends on the state. The flow is given the true diffusion.
name: multiplicative-noise
trial:
  problem: rough-wells
  n: 100
arms:
  known tracks: {method: pairings, particles: labelled}
  pairings: {method: pairings, particles: same}
  assignment: {method: assignment, particles: same}
  networks, known: {method: pairings, particles: labelled, drift: neural, diffusion: neural}
  networks, pairings: {method: pairings, particles: same, drift: neural, diffusion: neural}
  networks, assigned: {method: assignment, particles: same, drift: neural, diffusion: neural}
  one-step Gaussian: {method: wasserstein, particles: same, start: previous, transition: gaussian, steps: 400}
  refined Gaussian: {method: wasserstein, particles: same, start: previous, transition: refined, steps: 400}
  Fokker-Planck: {method: wasserstein, particles: same, start: previous, transition: fokker-planck, steps: 400}
  flow: {method: flow, particles: same, diffusion: known, steps: 400}
grid:
  arm:
    - known tracks
    - pairings
    - assignment
    - networks, known
    - networks, pairings
    - networks, assigned
    - one-step Gaussian
    - refined Gaussian
    - Fokker-Planck
    - flow
  seed: [0, 1, 2, 3, 4]
figures: [arms, drifts]
scores: [drift_rel_mse_data, diffusion_matrix, diffusion_trace]
budgets:
  quick:
    trial: {snapshots: 8, steps: 100}
    grid:
      seed: [0]
