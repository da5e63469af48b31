# States, fates, links and knock-outs, from fits with no options.
name: questions
trial:
  method: auto
  n: 2000
arms:
  lopsided 2D: {problem: lopsided-switch, dim: 2}
  lopsided 10D: {problem: lopsided-switch, dim: 10}
  three fates 3D: {problem: three-fates, dim: 3}
  three fates 8D: {problem: three-fates, dim: 8}
  turned 6D: {problem: turned-switch, dim: 6}
  ring 7D: {problem: asked-ring, dim: 7}
  network 10D: {problem: gene-network, dim: 10}
grid:
  arm: [lopsided 2D, lopsided 10D, three fates 3D, three fates 8D, turned 6D, ring 7D, network 10D]
  seed: [400, 401, 402, 403, 404, 405, 406, 407, 408, 409]
figures: [arms]
scores: [states_right, fate_error, fate_coverage, link_precision, knockout_error, slowest_question]
budgets:
  quick:
    grid:
      arm: [lopsided 2D]
      seed: [400]
