"""The few moves of a network's weights that the data determine well."""

import torch
from torch import Tensor

from snapsde.methods.task import Task
from snapsde.model.term import Term

POINTS = 768
ROUNDS = 15
NUDGE = 1e-3
"""Large enough for a user's module, which works in single precision."""


def affine_subspace(task: Task, theta: Tensor) -> Tensor:
    """Moves (weights, q) that add an affine function to a drift, or scale one coordinate's noise, at the data."""
    z, t = task.pooled(POINTS).double(), theta.new_full((), task.times[-1] / 2)
    eye, blocks = torch.eye(len(z)).to(z), []
    for term, slots in task.dynamics.terms:
        if term.size > len(term.names):
            if term is task.dynamics.drift:
                shapes = torch.cat([torch.ones_like(z[:1]), z])
                goals = (eye[:, None, :, None] * shapes[:, None]).flatten(0, 1)
            else:
                g = term.bind(theta[None, slots], z.dtype)(z[None], t)
                goals = g * (eye[..., None] if g.ndim == 3 else eye[..., None, None])
            blocks.append(_nearest(term, theta[slots], z, t, goals))
    return torch.block_diag(*blocks)


@torch.enable_grad()
def _nearest(term: Term, weights: Tensor, z: Tensor, t: Tensor, goals: Tensor) -> Tensor:
    """For each of `goals`, the move that changes the field most nearly so: least squares by conjugate gradients."""
    unwhiten, points = term.whitening(weights, z), z.expand(len(goals), -1, -1)
    copies = weights.detach().repeat(len(goals), 1).requires_grad_()
    field = term.bind(copies, z.dtype)(points, t)
    left, moves, direction, last = goals.flatten(1), *torch.zeros(2, *copies.shape).to(z), z.new_ones(())
    for _ in range(ROUNDS):
        pull = torch.autograd.grad(field, copies, left.view_as(field), retain_graph=True)[0]
        steep = torch.stack([unwhiten(unwhiten(each)) for each in pull])
        size = (pull * steep).sum(1, keepdim=True) + 1e-300
        direction, last = steep + size / last * direction, size
        length = direction.norm(dim=1, keepdim=True) + 1e-300
        nudged = term.bind(weights + NUDGE * direction / length, z.dtype)(points, t)
        change = (nudged - field.detach()).flatten(1) * length / NUDGE
        step = size / (change.square().sum(1, keepdim=True) + 1e-300)
        moves, left = moves + step * direction, left - step * change
    return torch.nn.functional.normalize(moves).T
