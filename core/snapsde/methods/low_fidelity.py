"""A few paths on fixed noise, which stand in for the model while Gauss-Newton steers."""

import copy
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde.losses.features import FeatureLoss
from snapsde.methods.ensemble import Ensemble
from snapsde.methods.finite_differences import perturbed_means
from snapsde.methods.gauss_newton import descend
from snapsde.methods.geometry import Basis, Geometry
from snapsde.methods.task import Task
from snapsde.methods.uncertainty import Spread, profiled, spread_of
from snapsde.model.stepping import Grid

NUDGE = 4e-3
"""The finite difference along a move: well above single-precision rounding, and well within the linear range."""
STILL_LINEAR = 0.03
"""How far the fields may move before the Jacobian is taken again."""
TOGETHER = 12
ROUGH = 0.5
"""The chance in a Jacobian, beside its weakest direction."""
MOST_SMOOTHED = 40
"""Among more moves, ordinary chance passes that mark, and central differences would only double the cost."""
LONGEST_NUDGE = 0.02
"""As a share of the fields."""


@dataclass(frozen=True, eq=False)
class _Slopes:
    """Derivatives (2, K, q) of the feature means along `basis`, from each half of the starts, taken at `fields`."""

    fields: Tensor
    basis: Basis
    halves: Tensor


class LowFidelity:
    """The feature means as a cheap, smooth function of θ, near `anchor`."""

    def __init__(
        self, task: Task, loss: FeatureLoss, geometry: Geometry, anchor: Tensor, grid: Grid, paths: int
    ) -> None:
        self.grid, self.geometry, self.together = grid, geometry, min(TOGETHER, len(anchor) + 1)
        self.halves = [
            Ensemble(task, loss, starts, paths // 2, task.stream(2, i), anchor)
            for i, starts in enumerate(task.origins(paths).tensor_split(2, -1))
        ]
        self.reach = 0.0
        self._slopes: _Slopes | None = None

    def __call__(self, theta: Tensor) -> Tensor:
        return torch.cat([half.means(theta[None], self.grid, self.together) for half in self.halves]).mean(0)

    def slopes(self, theta: Tensor) -> _Slopes:
        law = theta[self.geometry.dynamics.size :]  # Its weights are in the frame's units already.
        fields = torch.cat([self.geometry.fields(theta), law])
        if self._slopes is None or (fields - self._slopes.fields).norm() > STILL_LINEAR:
            basis = self.geometry.basis(theta, gentle=True)
            basis = replace(basis, moves=torch.block_diag(basis.moves, torch.ones_like(law).diag()))
            count, moves = basis.moves.shape[1], basis.moves.T
            nudges = torch.cat(
                [-self.reach * moves, self.reach * moves] if self.reach else [0 * theta[None], NUDGE * moves]
            )
            means = torch.stack(
                [perturbed_means(half, theta, nudges, self.grid, self.together) for half in self.halves]
            )
            before, after = means.tensor_split([len(nudges) - count], 1)
            self._slopes = _Slopes(fields, basis, (after - before).nan_to_num().mT / (2 * self.reach or NUDGE))
        return self._slopes

    def smooth_if_rough(self, theta: Tensor, white: Tensor) -> None:
        """Near a watershed, a few paths have enormous slopes. Differences over about a standard error tame those."""
        halves = white @ self.slopes(theta).halves
        if self.reach or len(theta) > self.geometry.dynamics.size or not 0 < halves.shape[2] <= MOST_SMOOTHED:
            return
        weakest = torch.linalg.svdvals(halves.mean(0))[-1]
        if torch.linalg.matrix_norm(halves[0] - halves[1], 2) / 2 > ROUGH * weakest:
            self.reach, self._slopes = (
                float((2 / weakest).clamp(NUDGE, LONGEST_NUDGE * self.slopes(theta).fields.norm().clamp(min=1))),
                None,
            )

    def seen_by(self, geometry: Geometry) -> "LowFidelity":
        """On the same noise, with that geometry's moves."""
        other = copy.copy(self)
        other.geometry, other._slopes = geometry, None
        return other

    def descent(
        self,
        theta: Tensor,
        target: Tensor,
        white: Tensor,
        negligible: Callable[[float], float],
        stiffness: Tensor | None = None,
    ) -> Iterator[tuple[Tensor, float]]:
        """Gauss-Newton's steps. Springs of the given `stiffness` tie each parameter to where it begins."""
        springs, bounds = (
            theta.new_zeros(0, len(theta)) if stiffness is None else stiffness.diag(),
            self.geometry.bounds,
        )

        def residual(at: Tensor) -> Tensor:
            return torch.cat([white @ (self(at) - target), springs @ (at - theta)])

        def linearise(at: Tensor) -> tuple[Tensor, Tensor]:
            slopes = self.slopes(at)
            return slopes.basis.moves, torch.cat([white @ slopes.halves.mean(0), springs @ slopes.basis.moves])

        return descend(residual, linearise, theta, negligible, bounds.room if bounds else None)

    def spread(self, theta: Tensor, white: Tensor) -> tuple[Spread, Tensor, int]:
        """At θ; with the whitened residual's change (K, r) for each known error, and the degrees of freedom spent."""
        slopes, size = self.slopes(theta), self.geometry.dynamics.size
        named, vague = slopes.halves.shape[2] - (len(theta) - size), 3 * max(1, float(slopes.fields.norm()))
        halves, spent = profiled(white @ slopes.halves, named, vague)
        along, moves = spread_of(halves, vague), slopes.basis.moves[:size, :named]
        return (
            Spread(moves @ along.known, moves @ along.vague),
            halves.mean(0) @ along.known,
            along.known.shape[1] + spent,
        )

    def errors(self, theta: Tensor, white: Tensor) -> tuple[Tensor, Tensor]:
        """The named parameters' standard errors, and whether each is determined."""
        errors, determined = self.spread(theta, white)[0].of(self.geometry.dynamics.report_jacobian(theta))
        return errors, determined & ~self.slopes(theta).basis.redundant
