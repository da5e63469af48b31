"""χ² as a cheap function of the named parameters, which does not depend on how the model is written.

It is quadratic in the generator's coefficients: the drift, and the noise's variance. Along a direction in which those
are weakly held, simulation says how far from quadratic it really is.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from snapsde.objectives.bounds import Bounds
from snapsde.objectives.coefficients import Coefficients
from snapsde.objectives.space import ParameterSpace
from snapsde.optimize.levenberg import Levenberg

MOST_NAMES = 40
"""For a profile, each of whose steps is a fit of all the rest."""
ABOVE_ZERO = 1e-3
"""As a share of a parameter's value."""
BEYOND = 12
"""So many of the ways in which the coefficients curve out of their tangent plane are counted."""


@dataclass(frozen=True, eq=False)
class Bend:
    """What a profile trace takes from the residual, `changes` (n, r), at `knots` (n,) along one `axis`."""

    axis: int
    knots: Tensor
    changes: Tensor

    def __call__(self, w: Tensor) -> Tensor:
        s = w[:, self.axis].nan_to_num().contiguous()
        k = torch.searchsorted(self.knots, s).clamp(1, len(self.knots) - 1)
        share = (s - self.knots[k - 1]) / (self.knots[k] - self.knots[k - 1])
        return self.changes[k - 1].lerp(self.changes[k], share[:, None])


@dataclass(frozen=True, eq=False)
class Surrogate:
    """Its variables are the named parameters in the data's units, which are `values` at θ = `anchor`.

    The residual is `white` (r + more, M) times the coefficients' change from the `centre`. Its first r entries are
    along the principal axes of their errors, the weakest first. A standard error of each changes the coefficients
    by `sizes` (r,), and θ by `errors` (p, r). The rest hold a trial near the plane of those axes.
    """

    coefficients: Coefficients
    anchor: Tensor
    errors: Tensor
    sizes: Tensor
    white: Tensor
    centre: Tensor
    bends: tuple[Bend, ...] = ()

    @classmethod
    def of(cls, space: ParameterSpace, anchor: Tensor, errors: Tensor, theta: Tensor, step: Tensor) -> Self:
        """The `errors` (p, any) hold at the `anchor`. To first order there, the minimum lies a `step` (p,) from θ."""
        p, coefficients = len(errors), Coefficients(space, (*space.dynamics.named,), variances=True)
        units = _units(space, anchor)
        slopes = coefficients.slopes(anchor[:p], units.diag()) / units
        axes, sizes, turn = torch.linalg.svd(slopes @ errors, full_matrices=False)
        kept = sizes > 1e-9 * sizes[:1]
        signs = (torch.arange(len(axes)).to(axes).square().cos() @ axes).sign()  # The same, however it is written.
        axes, sizes, errors = (axes * signs)[:, kept], sizes[kept], errors @ (turn.T * signs)[:, kept]
        some = anchor[:p] * (1 + 0.3 * torch.arange(2 * BEYOND * p).to(anchor).square().sin().view(-1, p))
        curved = (coefficients(some) - coefficients(anchor[None, :p])).nan_to_num(0, 0, 0).T
        others, amounts, _ = torch.linalg.svd(curved - axes @ (axes.T @ curved), full_matrices=False)
        others = others[:, amounts > 1e-7 * curved.norm()][:, :BEYOND]
        white = torch.cat([axes / sizes, others / sizes[:1].sum().clamp(min=1e-12)], 1).T
        return cls(coefficients, anchor, errors, sizes, white, coefficients(theta[None, :p])[0] + slopes @ step)

    @property
    def space(self) -> ParameterSpace:
        return self.coefficients.space

    @cached_property
    def values(self) -> Tensor:
        return self.space.dynamics.report(self.anchor)

    @cached_property
    def to_values(self) -> Tensor:
        return self.space.dynamics.report_jacobian(self.anchor)

    @cached_property
    def from_values(self) -> Tensor:
        return torch.linalg.inv_ex(self.to_values).inverse.nan_to_num(0, 0, 0)

    @cached_property
    def bounds(self) -> Bounds:
        """A parameter whose sign cannot matter stays a little above zero, where it still has a slope."""
        space, p = self.space, len(self.values)
        given = space.bounds or Bounds.of(space.dynamics, {})
        even = [
            bool(self.values[i] > 0) and space.is_even(self.anchor, [i]) for i in range(p if p <= MOST_NAMES else 0)
        ]
        floor = (ABOVE_ZERO * self.values).where(self.values.new_tensor(even or [0] * p) > 0, -torch.inf)
        return replace(given, low=given.low.maximum(floor))

    @cached_property
    def solver(self) -> Levenberg:
        return Levenberg(self, self.values, self.to_values.abs() @ _units(self.space, self.anchor))

    def theta(self, values: Tensor) -> Tensor:
        """Its named part, for each row."""
        return self.anchor[: values.shape[-1]] + (values - self.values) @ self.from_values.T

    def __call__(self, values: Tensor) -> Tensor:
        """(B, p) -> (B, r + more)."""
        w = (self.coefficients(self.theta(values)) - self.centre) @ self.white.T
        if not self.bends:
            return w
        return w - self.padded(torch.stack([bend(w) for bend in self.bends]).sum(0))

    def padded(self, w: Tensor) -> Tensor:
        return torch.nn.functional.pad(w, (0, len(self.white) - w.shape[-1]))

    def nearest(self, starts: Tensor, targets: Tensor) -> Tensor:
        """From some values (B, p), those whose residual comes nearest each of the `targets` (B, r)."""
        return self.solver.solve(starts, self.padded(targets), self.bounds.low, self.bounds.high)[0]

    def bent(self, bends: list[Bend]) -> Self:
        return replace(self, bends=(*bends,))


def _units(space: ParameterSpace, theta: Tensor) -> Tensor:
    """For each named parameter, a change that leaves the fields of about their size, and about linear in it."""
    natural = 1 / space.effects(theta).clamp(min=1e-100)
    own = theta[: len(natural)].abs()
    return natural.minimum(own.where(own > 1e-3 * natural, natural.minimum(own * 1e3).where(own > 0, 1)))
