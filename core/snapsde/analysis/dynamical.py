"""The drift with no noise, as a dynamical system in the frame: its trajectories, its roots and its closed orbits."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from snapsde.analysis.ensemble import Flow, linearised
from snapsde.model.dynamics import Dynamics

PINNED = 100.0
"""The rate given to a direction in which a wall or a clamp holds a point, so that a state there is a root too."""
NEWTON_STEPS, CONVERGED = 30, 1e-6
FARTHEST = 1e3
TOLERANCE, FINE = 2e-3, 1e-4
"""The error of one step, on the way to an attractor and round an orbit."""
ORBIT_STEPS = 500
CLOSED, SMALLEST = 0.02, 0.05
"""An orbit is closed if it returns within this share of its size, which must be at least this."""
DISPLACED = 0.06
"""As a share of an orbit's size. It attracts if trajectories from so far outside and inside end twice as near."""


@dataclass(frozen=True, eq=False)
class Orbits:
    """The last turns of some trajectories: each one's `period` and `size` (B, n), NaN unless it is closed.

    The `track` is (steps, B, d, n), and that turn is made of the steps from `first` on.
    """

    track: Tensor
    first: Tensor
    period: Tensor
    size: Tensor


@dataclass(frozen=True, eq=False)
class System:
    """Points are (B, d, n), with a row for each of the `drift`'s."""

    dynamics: Dynamics
    drift: Flow

    def confined(self, z: Tensor) -> Tensor:
        domain, clamp = self.dynamics.frame.domain, self.dynamics.clamp
        return (clamp(z) if clamp else z).clamp(domain.low.maximum(domain.floor).to(z), domain.high.to(z))

    def distances(self, a: Tensor, b: Tensor) -> Tensor:
        """Points (..., d, n) and (d, m) -> (..., n, m)."""
        return self.dynamics.frame.domain.nearest(a.mT[..., None] - b.to(a)).norm(dim=-2)

    def residual(self, z: Tensor) -> Tensor:
        """The drift, or where it pushes into a wall, a pull towards that."""
        inside = self.confined(z)
        return PINNED * (self.confined(inside + self.drift(inside) / PINNED) - z)

    def roots(self, z: Tensor, steps: int = NEWTON_STEPS) -> tuple[Tensor, Tensor]:
        """By Newton's method, with their Jacobians' eigenvalues (B, n, d). Both are NaN where it finds none."""
        eye = torch.eye(z.shape[1]).to(z)
        for _ in range(steps):
            f, slopes = (each.nan_to_num(0, 0, 0) for each in linearised(self.residual, z))
            step = -torch.linalg.solve_ex(slopes.mT @ slopes + 1e-10 * eye, slopes.mT @ f[..., None]).result[..., 0].mT
            length = step.norm(dim=1, keepdim=True).nan_to_num(FARTHEST)
            z = (z + step.nan_to_num() * ((1 + z.norm(dim=1, keepdim=True)) / 3 / length).clamp(max=1)).clamp(
                -FARTHEST, FARTHEST
            )
            if (length < CONVERGED).all():
                break
        found = (length[:, 0] < 100 * CONVERGED) & (self.residual(z).norm(dim=1) < 100 * CONVERGED)
        found &= z.abs().amax(1) < FARTHEST
        rates = torch.full(f.shape, torch.nan, dtype=torch.complex128)
        rates[found] = torch.linalg.eigvals(slopes[found])
        return self.dynamics.frame.domain.wrapped(z).where(found[:, None], torch.nan), rates

    def trajectories(self, z: Tensor, tolerance: float = TOLERANCE) -> Iterator[tuple[Tensor, Tensor]]:
        """The points and their clocks (B, 1, n), for ever. Each has steps of its own (Bogacki and Shampine, 1989)."""
        first = self.drift(z := self.confined(z))
        z, clock = z.to(first).expand_as(first), torch.zeros_like(first[:, :1])
        h = clock + 0.01
        while True:
            second = self.drift(self.confined(z + h / 2 * first))
            third = self.drift(self.confined(z + 3 * h / 4 * second))
            end = self.confined(z + h * (2 * first + 3 * second + 4 * third) / 9).clamp(-FARTHEST, FARTHEST)
            last = self.drift(end)
            error = (h * (-5 * first + 6 * second + 8 * third - 9 * last) / 72).norm(dim=1, keepdim=True)
            error = error.nan_to_num(torch.inf, torch.inf) / tolerance
            z, first, clock = end.where(kept := error < 1, z), last.where(kept, first), clock + h * kept
            h = (
                (h * (0.8 * error ** (-1 / 3)).clamp(0.2, 2))
                .clamp(max=10)
                .minimum(0.5 / first.norm(dim=1, keepdim=True))
            )
            yield z, clock

    def orbits(self, z: Tensor) -> Orbits:
        """Each trajectory's last return to the plane through its end, across its motion: a Poincaré section."""
        track, clock = map(torch.stack, zip(*islice(self.trajectories(z, FINE), ORBIT_STEPS), strict=True))
        offsets = self.dynamics.frame.domain.nearest(track - track[-1])
        side = (offsets * self.drift(track[-1])).sum(2, keepdim=True)
        share = side[:-1] / (side[:-1] - side[1:])
        gaps = offsets[:-1].lerp(offsets[1:], share).norm(dim=2)
        extent = offsets.norm(dim=2).flip(0).cummax(0).values.flip(0)[1:]
        closed = ((side[:-1] < 0) & (side[1:] >= 0))[:, :, 0] & (gaps < CLOSED * extent) & (extent > SMALLEST)
        first = (closed * torch.arange(len(closed))[:, None, None]).argmax(0)
        period = (clock[-1] - clock[:-1].lerp(clock[1:], share))[:, :, 0].gather(0, first[None])[0]
        turn = offsets * (torch.arange(len(track))[:, None, None] >= first)[:, :, None]
        size = (turn.amax(0) - turn.amin(0)).norm(dim=1)
        return Orbits(track, first, period.where(closed.any(0), torch.nan), size.where(closed.any(0), torch.nan))

    def periods(self, orbit: Tensor) -> Tensor:
        """For each row, that of a limit cycle near this orbit (d, m). It is NaN if none attracts."""
        centre = orbit.mean(1, keepdim=True)
        found = self.orbits((centre + (orbit[:, :1] - centre) * orbit.new_tensor([1 - DISPLACED, 1 + DISPLACED]))[None])
        attracts = found.size.diff(dim=1)[:, 0].abs() < DISPLACED / 2 * found.size.mean(1)
        return found.period.mean(1).where(attracts, torch.nan)
