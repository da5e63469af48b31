"""A few paths on fixed noise, which stand in for the model while Gauss-Newton steers."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde.losses.features import FeatureLoss
from snapsde.methods.ensemble import Ensemble
from snapsde.methods.geometry import Basis, Geometry
from snapsde.methods.task import Task
from snapsde.methods.uncertainty import profiled, standard_errors
from snapsde.model.stepping import Grid

NUDGE = 4e-3
"""The finite difference along a move: well above single-precision rounding, and well within the linear range."""
STILL_LINEAR = 0.03
"""How far the fields may move before the Jacobian is taken again."""
TOGETHER = 12


@dataclass(frozen=True, eq=False)
class _Slopes:
    """Derivatives (2, K, q) of the feature means along `basis`, from each half of the starts, taken at `fields`."""

    fields: Tensor
    basis: Basis
    halves: Tensor


class Sketch:
    """The feature means as a cheap, smooth function of θ, near `anchor`."""

    def __init__(
        self, task: Task, loss: FeatureLoss, geometry: Geometry, anchor: Tensor, grid: Grid, paths: int
    ) -> None:
        self.grid, self.geometry, self.together = grid, geometry, min(TOGETHER, len(anchor) + 1)
        self.halves = [
            Ensemble(task, loss, starts, paths // 2, task.stream(2, i), anchor)
            for i, starts in enumerate(task.origins(paths).tensor_split(2, -1))
        ]
        self._slopes: _Slopes | None = None

    def _means(self, thetas: Tensor) -> Tensor:
        return torch.stack([half.means(thetas, self.grid, self.together) for half in self.halves])

    def __call__(self, theta: Tensor) -> Tensor:
        return self._means(theta[None]).mean(0)[0]

    def slopes(self, theta: Tensor) -> _Slopes:
        law = theta[self.geometry.dynamics.size :]  # Its weights are in the frame's units already.
        fields = torch.cat([self.geometry.fields(theta), law])
        if self._slopes is None or (fields - self._slopes.fields).norm() > STILL_LINEAR:
            basis = self.geometry.basis(theta)
            basis = replace(basis, moves=torch.block_diag(basis.moves, torch.ones_like(law).diag()))
            means = self._means(torch.cat([theta[None], theta + NUDGE * basis.moves.T]))
            self._slopes = _Slopes(fields, basis, (means[:, 1:] - means[:, :1]).nan_to_num().mT / NUDGE)
        return self._slopes

    def errors(self, theta: Tensor, white: Tensor) -> tuple[Tensor, Tensor, int]:
        """As `standard_errors`, at θ."""
        slopes, dynamics = self.slopes(theta), self.geometry.dynamics
        named = slopes.halves.shape[2] - (len(theta) - dynamics.size)
        to_reported = dynamics.report_jacobian(theta) @ slopes.basis.moves[: dynamics.size, :named]
        vague = 3 * max(1, float(slopes.fields.norm()))
        halves, spent = profiled(white @ slopes.halves, named, vague)
        errors, determined, rank = standard_errors(halves, to_reported, vague)
        return errors, determined & ~slopes.basis.redundant, rank + spent
