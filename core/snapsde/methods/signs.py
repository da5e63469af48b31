"""Parameters whose sign cannot matter, such as noise levels."""

import torch
from torch import Tensor

from snapsde.methods.geometry import Geometry
from snapsde.model.formula import Formulas

FAINT = 0.2
"""In the frame. A fainter noise acts through its square, so the slope at its own level says little about its error."""


def _is_even(geometry: Geometry, theta: Tensor, group: list[int]) -> bool:
    """Whether flipping these parameters together changes none of f, G Gᵀ and the measurement's variance."""

    def law(values: Tensor) -> Tensor:
        f, g, *blur = (geometry.field(term, values[slots]) for term, slots in geometry.dynamics.terms)
        g = g.view(len(g), geometry.dynamics.frame.dim, -1)
        return torch.cat(
            [f.flatten(), (g @ g.mT if g.shape[2] > 1 else g**2).flatten(), *(e.flatten() ** 2 for e in blur)]
        )

    flipped = theta.clone()
    flipped[group] *= -1
    return torch.allclose(law(flipped), law(theta), rtol=1e-12, atol=0)


def with_positive_signs(geometry: Geometry, theta: Tensor) -> Tensor:
    """θ, with each formula parameter whose sign cannot matter made positive."""
    dynamics, theta = geometry.dynamics, theta.clone()
    for names in (names for term, _ in dynamics.terms if isinstance(term, Formulas) for names in term.sign_groups()):
        group = [dynamics.names.index(name) for name in names]
        if theta[group[0]] < 0 and _is_even(geometry, theta, group):
            theta[group] *= -1
            if geometry.bounds and geometry.bounds.outside(theta)[group].any():
                theta[group] *= -1
    return theta


def lifted(geometry: Geometry, theta: Tensor, among: Tensor) -> Tensor:
    """θ, with each faint noise level among those marked raised to `FAINT`."""
    effect, raised = geometry.effects(theta), theta.clone()
    for i in torch.cat([slots for _, slots in geometry.dynamics.terms[1:]]).tolist():
        if among[i] and 0 < abs(theta[i]) * effect[i] < FAINT and _is_even(geometry, theta, [i]):
            raised[i] = FAINT / effect[i]
    return raised
