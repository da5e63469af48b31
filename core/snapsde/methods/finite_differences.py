"""The feature means after each of many nudges to θ, from few simulations.

Nudges that reach different coordinates share a simulation (after Curtis, Powell and Reid, 1974). A feature is of one
coordinate or is a product of two, so each nudge's own means follow: the coordinates that it does not reach are taken
from the paths that were not nudged. A cubic with diagonal noise takes 6 simulations in any dimension.
"""

import torch
from torch import Tensor

from snapsde.methods.ensemble import Ensemble
from snapsde.model.stepping import Grid

WORTH = 0.7
"""Sharing takes twice the products, so it must leave at most this share of the simulations."""


def perturbed_means(ensemble: Ensemble, theta: Tensor, nudges: Tensor, grid: Grid, together: int) -> Tensor:
    """`ensemble.means(theta + nudges, grid, together)`, for nudges (B, size)."""
    task = ensemble.task
    if task.law is not None or not len(nudges):  # A law's weights reach every coordinate.
        return ensemble.means(theta + nudges, grid, together)
    reach = (nudges != 0).float() @ task.sparsity.reach.float() > 0
    turns = torch.tensor(_turns(reach.tolist()), device=theta.device)
    if not 1 < (count := int(turns.max()) + 1) <= WORTH * len(nudges):
        return ensemble.means(theta + nudges, grid, together)
    shared = (turns == torch.arange(count, device=theta.device)[:, None]).to(theta) @ nudges
    table = ensemble.crossed_means(theta + shared, grid, together)
    if task.method.pairs:  # A pair's start comes first, and nothing changes that.
        reach = torch.cat([torch.zeros_like(reach), reach], 1)
    left, right = (reach[:, side].long() for side in torch.cat([phi.coordinates for phi in ensemble.loss.features], 1))
    return table[left, right, turns[:, None], torch.arange(table.shape[-1], device=theta.device)]


def _turns(reach: list[list[bool]]) -> list[int]:
    """For each nudge, the first simulation that has its coordinates free. Simulation 0 is never nudged."""
    taken: list[set[int]] = []
    turns = []
    for marks in reach:
        own = {i for i, marked in enumerate(marks) if marked}
        turn = next((k for k, others in enumerate(taken) if others.isdisjoint(own)), len(taken))
        if turn == len(taken):
            taken.append(set())
        taken[turn] |= own
        turns.append(turn + 1 if own else 0)
    return turns
