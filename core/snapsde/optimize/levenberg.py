"""Levenberg-Marquardt for many small, cheap least-squares problems at once."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

DIFFERENCE = 1e-5
"""Of a variable's unit, for a central difference in double precision."""
STEPS = 30
NEGLIGIBLE = 2e-3
TRIALS = ((1e-9, 1), (1e-9, 0.4), (1e-9, 0.12), (1e-9, 0.03), (1e-2, 1), (1, 1), (1e2, 1), (1e4, 1))
"""Each step tries these dampings and shares. A damping is the cost of changing a variable by its own size."""
CHORDS = 3
"""Corrections with the same Jacobian, which bring a step back to the residual that it promised."""


@dataclass(frozen=True, eq=False)
class Levenberg:
    """The `residual` takes (B, p) to (B, m). It is about linear over each variable's `unit`, near the `usual` x."""

    residual: Callable[[Tensor], Tensor]
    usual: Tensor
    unit: Tensor

    def _sizes(self, x: Tensor) -> Tensor:
        return self.unit * (x.abs() / self.usual.abs().maximum(self.unit)).clamp(min=1)

    def jacobian(self, x: Tensor) -> Tensor:
        """(B, p) -> (B, m, p)."""
        steps = (DIFFERENCE * self._sizes(x)).diag_embed()
        up, down = self.residual((x[:, None] + torch.stack([steps, -steps])).flatten(0, 2)).unflatten(0, (2, *x.shape))
        return (up - down).nan_to_num(0, 0, 0).mT / (2 * steps.sum(1, keepdim=True))

    def solve(self, x: Tensor, target: Tensor, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
        """From each row of x, where the residual comes nearest that row of `target`; and the squared distances.

        Variables stay between `low` and `high`, which are (p,) or (B, p).
        """
        x, low, high = x.clamp(low, high), low.expand_as(x), high.expand_as(x)
        left = self.residual(x) - target
        costs, rows = _cost(left), torch.arange(len(x), device=x.device)
        for turn in range(STEPS):  # For most problems, one whole step is enough.
            damping, share = x.new_tensor(TRIALS if turn else TRIALS[:1]).T[..., None, None]
            if not len(rows := rows[costs[rows] > NEGLIGIBLE]):
                break
            at, sizes, r = x[rows], self._sizes(x[rows]), left[rows].nan_to_num(0, 0, 0)
            jacobian = self.jacobian(at) * sizes[:, None]
            slope = (r[:, None] @ jacobian)[:, 0]
            held = ((at <= low[rows]) & (slope >= 0)) | ((at >= high[rows]) & (slope <= 0))
            u, s, vt = torch.linalg.svd(jacobian * ~held[:, None], full_matrices=False)
            inverse = (vt.mT * (s / (s**2 + damping))[..., None, :]) @ u.mT
            step = share * (inverse @ r[..., None])[..., 0]
            promised, tried, ends = r - (jacobian @ step[..., None])[..., 0], [at[None]], [left[rows][None]]
            for _ in range(1 + CHORDS):
                tried.append((tried[-1] - step * sizes).clamp(low[rows], high[rows]))
                ends.append(self.residual(tried[-1].flatten(0, 1)).unflatten(0, step.shape[:2]) - target[rows])
                step = (inverse @ (ends[-1] - promised).nan_to_num(0, 0, 0)[..., None])[..., 0]
            least, best = _cost(every := torch.cat(ends)).min(0)
            own, gained = torch.arange(len(rows), device=x.device), costs[rows] - least
            x[rows], left[rows], costs[rows] = torch.cat(tried)[best, own], every[best, own], least
            rows = rows[gained > NEGLIGIBLE] if turn else rows
        return x, costs


def _cost(residuals: Tensor) -> Tensor:
    return residuals.square().sum(-1).nan_to_num(torch.inf, torch.inf)
