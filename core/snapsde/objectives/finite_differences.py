"""The feature means after each of many small changes to θ, from few simulations.

Changes that reach different coordinates share a simulation (after Curtis, Powell and Reid, 1974). A feature is of one
coordinate or is a product of two, so each change's own means follow: the coordinates that it does not reach are taken
from the paths of θ itself. A cubic with diagonal noise takes 6 simulations in any dimension.
"""

import torch
from torch import Tensor

from snapsde.model.sparsity import Sparsity
from snapsde.objectives.ensemble import Ensemble

WORTH = 0.7
"""Sharing takes twice the products, so it must leave at most this share of the simulations."""


def perturbed_means(ensemble: Ensemble, sparsity: Sparsity, theta: Tensor, changes: Tensor, together: int) -> Tensor:
    """`ensemble.means(theta + changes, together)`, for changes (B, size)."""
    experiment = ensemble.experiment
    weighted = experiment.start.learned or experiment.dynamics.growth  # Weights reach every coordinate.
    if weighted or experiment.dynamics.frame.hidden or not len(changes):
        return ensemble.means(theta + changes, together)
    reach = (changes != 0).float() @ sparsity.reach.float() > 0
    colours = torch.tensor(_colours(reach.tolist()), device=theta.device)
    if not 1 < (count := int(colours.max()) + 1) <= WORTH * len(changes):
        return ensemble.means(theta + changes, together)
    shared = (colours == torch.arange(count, device=theta.device)[:, None]).to(theta) @ changes
    table = ensemble.crossed_means(theta + shared, together)
    if ensemble.experiment.pairs:  # A pair's start comes first, and nothing changes that.
        reach = torch.cat([torch.zeros_like(reach), reach], 1)
    left, right = (reach[:, side].long() for side in torch.cat([phi.coordinates for phi in ensemble.loss.features], 1))
    return table[left, right, colours[:, None], torch.arange(table.shape[-1], device=theta.device)]


def _colours(reach: list[list[bool]]) -> list[int]:
    """A greedy colouring: for each change, the first simulation that has its coordinates free. Simulation 0 is θ's."""
    taken: list[set[int]] = []
    colours = []
    for marks in reach:
        own = {i for i, marked in enumerate(marks) if marked}
        colour = next((k for k, others in enumerate(taken) if others.isdisjoint(own)), len(taken))
        if colour == len(taken):
            taken.append(set())
        taken[colour] |= own
        colours.append(colour + 1 if own else 0)
    return colours
