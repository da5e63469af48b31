"""The few directions of a network's weights that the data determine well."""

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.term import Term
from snapsde.objectives.space import ParameterSpace

POINTS = 768
ROUNDS = 15
DIFFERENCE = 1e-3
"""Large enough for a user's module, which works in single precision."""


def affine_subspace(space: ParameterSpace, theta: Tensor) -> Tensor:
    """Directions (weights, q) that add an affine function to a drift, or scale one coordinate's noise, at the data."""
    dynamics, z, t = (
        space.dynamics,
        torch.nn.functional.pad(space.series.pooled(POINTS).double(), (0, 0, 0, space.dynamics.frame.hidden)),
        theta.new_full((), space.series.times[-1] / 2),
    )
    eye, blocks = torch.eye(len(z)).to(z), []
    for term, slots in dynamics.networks.items():
        if term is dynamics.drift:
            goals = (eye[:, None, :, None] * torch.cat([torch.ones_like(z[:1]), z])[:, None]).flatten(0, 1)
        else:
            g = dynamics.field(term, theta[None, slots], z.dtype)(z[None], t)
            goals = g * (eye[..., None] if g.ndim == 3 else eye[..., None, None])
        blocks.append(_nearest(dynamics, term, theta[slots], z, t, goals))
    return torch.block_diag(*blocks)


@torch.enable_grad()
def _nearest(dynamics: Dynamics, term: Term, weights: Tensor, z: Tensor, t: Tensor, goals: Tensor) -> Tensor:
    """For each of `goals`, the direction that changes the field most nearly so, by conjugate gradients."""
    unwhiten, points = term.whitening(weights, z), z.expand(len(goals), -1, -1)
    copies = weights.detach().repeat(len(goals), 1).requires_grad_()
    field = dynamics.field(term, copies, z.dtype)(points, t)
    left, found, direction, last = goals.flatten(1), *torch.zeros(2, *copies.shape).to(z), z.new_ones(())
    for _ in range(ROUNDS):
        pull = torch.autograd.grad(field, copies, left.view_as(field), retain_graph=True)[0]
        steep = torch.stack([unwhiten(unwhiten(each)) for each in pull])
        size = (pull * steep).sum(1, keepdim=True) + 1e-300
        direction, last = steep + size / last * direction, size
        length = direction.norm(dim=1, keepdim=True) + 1e-300
        perturbed = dynamics.field(term, weights + DIFFERENCE * direction / length, z.dtype)(points, t)
        change = (perturbed - field.detach()).flatten(1) * length / DIFFERENCE
        step = size / (change.square().sum(1, keepdim=True) + 1e-300)
        found, left = found + step * direction, left - step * change
    return torch.nn.functional.normalize(found).T
