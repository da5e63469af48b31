"""Damped Gauss-Newton: minimises |r(θ)|² within a trust region."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

FIRST_RADIUS = 0.5
"""In the units of the moves, where 1 shifts a cloud by about its own size."""


def descend(
    residual: Callable[[Tensor], Tensor],
    linearise: Callable[[Tensor], tuple[Tensor, Tensor]],
    theta: Tensor,
    negligible: Callable[[float], float],
    room: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None,
) -> Iterator[tuple[Tensor, float]]:
    """Yields θ and |r|² after each attempted step, and ends once the next could gain only `negligible(|r|²)`.

    `linearise(θ)` gives moves (p, q), in which the region is a ball, and r's derivatives along them, (K, q).
    `room(θ)` gives A and b, such that θ's first entries may change by c if A c <= b.
    """
    r, radius = residual(theta), FIRST_RADIUS
    while True:
        moves, jacobian = linearise(theta)
        if room:
            walls, slack = room(theta)
            step = _confined(jacobian, r, radius, walls @ moves[: walls.shape[1]], slack)
        else:
            step = _within(jacobian, r, radius)
        loss = float(r @ r)
        promised = loss - float((r + jacobian @ step).square().sum())
        if not promised > negligible(loss):
            return
        trial = theta + moves @ step
        tried = residual(trial)
        kept = (loss - float(tried @ tried)) / promised
        if kept > 0:
            theta, r = trial, tried
        if not kept > 0.25:
            radius = float(step.norm()) / 3
        elif kept > 0.7:
            radius = max(radius, 2 * float(step.norm()))
        yield theta, float(r @ r)


def _confined(jacobian: Tensor, r: Tensor, radius: float, walls: Tensor, slack: Tensor) -> Tensor:
    """As `_within`, but it stops at the first wall in its way, and goes on along that."""
    step, free = r.new_zeros(jacobian.shape[1]), torch.eye(jacobian.shape[1]).to(r)
    while free.shape[1]:
        more = free @ _within(jacobian @ free, r + jacobian @ step, radius)
        towards = walls @ more
        shares = ((slack - walls @ step) / towards).where(towards > 1e-9 * walls.norm(dim=1) * more.norm(), 1)
        if not len(shares) or shares.min() >= 1:
            return step + more
        step, free = step + shares.min().clamp(min=0) * more, free @ complement(walls[shares.argmin()][None] @ free)
    return step


def complement(rows: Tensor) -> Tensor:
    """Orthonormal columns that span whatever is at right angles to the rows."""
    _, strengths, axes = torch.linalg.svd(torch.nn.functional.normalize(rows, dim=1, eps=1e-300))
    return axes[int((strengths > 1e-9).sum()) :].T


def _within(jacobian: Tensor, r: Tensor, radius: float) -> Tensor:
    """The least damped step -(JᵀJ + λ)⁻¹ Jᵀ r that is no longer than `radius`."""
    if not jacobian.shape[1]:
        return r[:0]
    u, s, vt = torch.linalg.svd(jacobian, full_matrices=False)
    pull = s * (u.T @ r)
    damping = (pull.norm() / radius + 1e-300) * torch.logspace(-14, 0.01, 141, dtype=r.dtype, device=r.device)[:, None]
    steps = -pull / (s * s + damping)
    return steps[(steps.norm(dim=1) <= radius).int().argmax()] @ vt
