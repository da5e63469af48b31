"""From the maximum of Bethe's sum to that of the exact one: Newton's method on pairings drawn by a Markov chain."""

import math

import numpy as np
import torch
from torch import Tensor

from snapsde.methods.likelihood.information import Information
from snapsde.methods.likelihood.maximisation import Maximisation
from snapsde.methods.likelihood.pairing import Unknown, lost, turnover_for

MOST_DIMENSIONS = 4
"""In more, short loops are rare, and belief propagation's own error is below the chain's noise."""
ROUGH_DRAWS, DRAWS, GAP_DRAWS = 32, 100, 2000
"""For a first step; and for the last, in which the gaps together have at least `GAP_DRAWS`, to measure a variance."""
NEAR = 4
"""In standard errors, along any one direction: the longest step that Newton's method is trusted to end on."""
MOST_ROUNDS = 6


def refine(climb: Maximisation, pairing: Unknown, basis: Tensor, turnover: bool) -> Information:
    """Transitions `climb.x` along `basis`, and returns the information from just before its last step."""
    transition, q = climb.transition, basis.shape[1]
    rng, gaps = np.random.default_rng(transition.task.stream(11)), len(transition.task.times) - 1
    count = ROUGH_DRAWS
    for turn in range(MOST_ROUNDS):
        pairing.draw(transition, climb.x, count, rng)
        information = Information.of(pairing, transition, climb.x, basis, turnover)
        step, length = information.newton(q)
        x = climb.x + torch.nn.functional.pad(basis @ step[:q], (0, len(climb.x) - len(basis)))
        x[-1] = turnover_for(lost(climb.x[-1]) * step[q].clamp(-1, 1).exp()) * turnover
        climb.x = x
        if count > ROUGH_DRAWS and length < NEAR**2 + q:
            break
        if length < (3 * NEAR) ** 2 + q or turn > 1:
            count = max(DRAWS, math.ceil(GAP_DRAWS / max(gaps, 4)))
    else:
        climb.settled = False
    return information
