"""Damped Gauss-Newton: minimises |r(θ)|² within a trust region."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.linalg import complement
from snapsde.optimize.optimizer import Optimizer, Point, State

FIRST_RADIUS = 0.5
"""In the units of the directions, where 1 shifts a cloud by about its own size."""


class Jacobian(ABC):
    """A residual's derivatives along some `directions` (p, q) of θ, as an operator, which may have no matrix."""

    directions: Tensor

    def change(self, step: Tensor) -> Tensor:
        """Of θ."""
        return self.directions @ step

    @abstractmethod
    def __matmul__(self, step: Tensor) -> Tensor:
        """(q,) -> the change of the residual."""

    @abstractmethod
    def step(self, r: Tensor, radius: float) -> Tensor:
        """The step s, (q,), that makes |r + J s| least within about `radius`."""


@dataclass(frozen=True)
class LeastSquares:
    residual: Callable[[Tensor], Tensor]
    jacobian: Callable[[Tensor], Jacobian]


@dataclass(frozen=True, eq=False)
class Trusted(Point):
    residual: Tensor
    radius: float


@dataclass(frozen=True)
class GaussNewton(Optimizer[LeastSquares, Trusted]):
    """It ends once the next step could gain only `negligible(|r|²)`. A step that is taken back counts too."""

    negligible: Callable[[float], float]

    def steps(self, objective: LeastSquares, theta: Tensor, saved: State) -> Iterator[Trusted]:
        if saved:
            last = Trusted.restored(saved, theta.device)
            theta, r, radius = last.theta, last.residual, last.radius
        else:
            r, radius = objective.residual(theta), FIRST_RADIUS
        while True:
            yield Trusted(theta, loss := float(r @ r), r, radius)
            jacobian = objective.jacobian(theta)
            step = jacobian.step(r, radius)
            promised = loss - float((r + jacobian @ step).square().sum())
            if not promised > self.negligible(loss):
                return
            trial = theta + jacobian.change(step)
            tried = objective.residual(trial)
            kept = (loss - float(tried @ tried)) / promised
            if kept > 0:
                theta, r = trial, tried
            if not kept > 0.25:
                radius = float(step.norm()) / 3
            elif kept > 0.7:
                radius = max(radius, 2 * float(step.norm()))


@dataclass(frozen=True, eq=False)
class DenseJacobian(Jacobian):
    """Its `matrix` is (K, q). With `limits` A and b, θ's first entries may change by c only if A c <= b.

    A `path` gives the change of θ for a step, where that is not a straight line.
    """

    directions: Tensor
    matrix: Tensor
    limits: tuple[Tensor, Tensor] | None = None
    path: Callable[[Tensor], Tensor] | None = None

    def change(self, step: Tensor) -> Tensor:
        return self.path(step) if self.path else super().change(step)

    def __matmul__(self, step: Tensor) -> Tensor:
        return self.matrix @ step

    def step(self, r: Tensor, radius: float) -> Tensor:
        """It stops at the first limit in its way, and goes on along that."""
        if self.limits is None:
            return _within(self.matrix, r, radius)
        (walls, slack), q = self.limits, self.matrix.shape[1]
        walls, step, free = walls @ self.directions[: walls.shape[1]], r.new_zeros(q), torch.eye(q).to(r)
        while free.shape[1]:
            more = free @ _within(self.matrix @ free, r + self.matrix @ step, radius)
            towards = walls @ more
            shares = ((slack - walls @ step) / towards).where(towards > 1e-9 * walls.norm(dim=1) * more.norm(), 1)
            if not len(shares) or shares.min() >= 1:
                return step + more
            step, free = step + shares.min().clamp(min=0) * more, free @ complement(walls[shares.argmin()][None] @ free)
        return step


def _within(jacobian: Tensor, r: Tensor, radius: float) -> Tensor:
    """The least damped step -(JᵀJ + λ)⁻¹ Jᵀ r that is no longer than `radius`."""
    if not jacobian.shape[1]:
        return r[:0]
    u, s, vt = torch.linalg.svd(jacobian, full_matrices=False)
    pull = s * (u.T @ r)
    damping = (pull.norm() / radius + 1e-300) * torch.logspace(-14, 0.01, 141, dtype=r.dtype, device=r.device)[:, None]
    steps = -pull / (s * s + damping)
    return steps[(steps.norm(dim=1) <= radius).int().argmax()] @ vt
