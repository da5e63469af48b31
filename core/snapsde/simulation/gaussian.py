"""Gaussian approximations of where a particle goes: Hathcock et al., section 2, options (ii) and (iii).

Each particle has its own time `t` and `gap`, (n,). From points z (d, n), both give means (B, d, n) and covariances
(B, n, d, d), for each row of `theta`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.data.domain import Domain
from snapsde.model.dynamics import Dynamics
from snapsde.model.term import Field, as_matrix
from snapsde.simulation import walls
from snapsde.simulation.propagator import GapPropagator, Grid, end_to_end

KURTOSIS = 3
"""Probes at the root of this many standard deviations have a Gaussian's fourth moment too."""
JITTER = 1e-12
"""As a share of the total variance. It gives a root to the covariance of a noise that misses some coordinates."""

Linear = tuple[Tensor, Tensor, Tensor]
"""Means, covariances, and the slopes (B, n, d, d) of the ends by the starts."""


@dataclass(frozen=True, eq=False)
class GaussianMoments(GapPropagator):
    """Through sub-steps if `refined`, and otherwise in one step."""

    refined: bool = True

    def moments(
        self, dynamics: Dynamics, theta: Tensor, z: Tensor, t: Tensor, gap: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """As if the domain had no walls."""
        return (
            refined(dynamics, theta, z, t, gap, count, self.wall)
            if self.refined
            else one_step(dynamics, theta, z, t, gap)
        )

    def carry(self, dynamics: Dynamics, theta: Tensor, z: Tensor, grid: Grid, rng: torch.Generator) -> Tensor:
        points, t, gap = (part.double() for part in end_to_end(z, grid))
        mean, covariance = self.moments(dynamics, theta[None], points, t, gap, max(grid.counts))
        noise = torch.randn(len(t), len(points), 1, generator=rng, device=z.device, dtype=torch.float32)
        ends = (mean[0] + (root(covariance[0]) @ noise.double())[..., 0].T).nan_to_num().to(z.dtype)
        return ends.unflatten(1, (len(z), -1)).transpose(0, 1)


def one_step(dynamics: Dynamics, theta: Tensor, z: Tensor, t: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
    """N(z + f δt, 2 D δt). Its errors are of first order in the gap."""
    f, g = dynamics.bind(theta, z.dtype)
    points = z.expand(len(theta), -1, -1)[:, :, None]
    return (points + gap * _at(f, points, t))[:, :, 0], _spreading(g, points, t)[:, 0] * gap[:, None, None]


def refined(
    dynamics: Dynamics, theta: Tensor, z: Tensor, t: Tensor, gap: Tensor, count: int, wall: float
) -> tuple[Tensor, Tensor]:
    """`count` sub-steps, each of half the drift, the noise, and half the drift. Its errors are of second order."""
    return linearised(dynamics, theta, z.expand(len(theta), -1, -1), None, t, gap, count, wall)[:2]


def linearised(
    dynamics: Dynamics, theta: Tensor, z: Tensor, spread: Tensor | None, t: Tensor, gap: Tensor, count: int, wall: float
) -> Linear:
    """As `refined`, from means z (B, d, n). If those have the covariances `spread`, also the end's slope by the start.

    The drift carries 2d + 1 probes, whose divided differences give the next mean and covariance.
    """
    (f, g), h, d = dynamics.bind(theta, z.dtype), gap / count, z.shape[1]
    slope = torch.eye(d).to(z)

    def drifted(points: Tensor, now: Tensor, span: Tensor) -> Tensor:
        middle = torch.addcmul(points, span / 2, _at(f, points, now))
        return torch.addcmul(points, span, _at(f, middle, now + span / 2)).clamp(-wall, wall)

    def carried(mean: Tensor, covariance: Tensor, now: Tensor, span: Tensor) -> tuple[Tensor, Tensor]:
        nonlocal slope
        lower = root(covariance)
        mean, covariance, along = _gathered(drifted(_probes(mean, lower, KURTOSIS), now, span))
        if spread is not None:
            slope = along @ torch.linalg.solve_triangular(lower, slope, upper=False)
        return mean, covariance

    mean = z[:, :, None]
    mean, covariance = (drifted(mean, t, h / 2), z.new_zeros(())) if spread is None else carried(mean, spread, t, h / 2)
    rate = _spreading(g, mean, t)[:, 0]
    for k in range(count):
        now = t + (k + 0.5) * h
        if not dynamics.diffusion.constant:
            rate = averaged(g, mean[:, :, 0], covariance + h[:, None, None] / 2 * rate, now)
        mean, covariance = carried(mean, covariance + h[:, None, None] * rate, now, h if k + 1 < count else h / 2)
    return mean[:, :, 0], covariance, slope


def bounced(domain: Domain, z: Tensor, spread: Tensor, free: Linear) -> Linear:
    """What was `linearised` from those starts, with the walls. A probe beyond one stands for its mirror image."""
    (mean, covariance, slope), lower, d = free, root(spread), z.shape[1]
    starts = domain.reflected(_probes(z[:, :, None], lower, KURTOSIS).transpose(1, 2)).permute(1, 0, 3, 2)
    ends = mean.mT + (slope @ (starts - z.mT)[..., None])[..., 0]
    ends, scatters = walls.reflected(domain, starts, ends, covariance - slope @ spread @ slope.mT)
    mean, covariance, along = _gathered(ends.permute(1, 3, 0, 2))
    scatter = scatters[0].lerp(scatters[1:].mean(0), min(d / KURTOSIS, 1))
    return mean[:, :, 0], covariance + scatter, torch.linalg.solve_triangular(lower, along, upper=False, left=False)


def averaged(g: Field, mean: Tensor, covariance: Tensor, t: Tensor) -> Tensor:
    """G Gᵀ over each Gaussian, with no negative weight."""
    wide = max(KURTOSIS, d := mean.shape[1])
    around = _spreading(g, _probes(mean[:, :, None], root(covariance), wide), t)
    return around[:, 0].lerp(around[:, -2 * d :].mean(1), d / wide)


def root(covariance: Tensor) -> Tensor:
    """Cholesky's, and NaN where there is none."""
    floor = JITTER * covariance.detach().diagonal(dim1=-2, dim2=-1).sum(-1)[..., None, None] + 1e-100
    lower, failed = torch.linalg.cholesky_ex(covariance + floor * torch.eye(covariance.shape[-1], device=floor.device))
    return torch.where(failed[..., None, None] > 0, torch.nan, lower)


def inverse_root(covariance: Tensor) -> Tensor:
    """The lower triangular matrix that whitens."""
    return torch.linalg.solve_triangular(root(covariance), torch.eye(covariance.shape[-1]).to(covariance), upper=False)


def _probes(mean: Tensor, lower: Tensor, squared_reach: float) -> Tensor:
    """The mean (B, d, 1, n), then a point on either side of it along each column of a root: (B, d, 2d + 1, n)."""
    offsets = squared_reach**0.5 * lower.permute(0, 2, 3, 1)
    return torch.cat([mean, mean + offsets, mean - offsets], 2)


def _gathered(probes: Tensor) -> Linear:
    """From where `_probes` went: the mean (B, d, 1, n), the covariance, and the slope along each column of the root."""
    centre, up, down = probes.split([1, d := probes.shape[1], d], 2)
    along, bend = (up - down) / (2 * KURTOSIS**0.5), (up + down - 2 * centre) / (2 * KURTOSIS)
    both = torch.cat([along, bend * (KURTOSIS - 1) ** 0.5], 2).permute(0, 3, 1, 2).contiguous()
    return centre + bend.sum(2, keepdim=True), both @ both.mT, both[..., :d]


def _at(field: Field, points: Tensor, t: Tensor) -> Tensor:
    """The field at m points for each particle, (B, d, m, n)."""
    value = field(points.flatten(2), t.repeat(1, points.shape[2]))
    return value[..., None] if value.shape[-1] == 1 else value.unflatten(-1, points.shape[2:])


def _spreading(g: Field, points: Tensor, t: Tensor) -> Tensor:
    """G Gᵀ at those points, (B, m, n, d, d)."""
    matrices = _at(lambda z, now, population=None: as_matrix(g(z, now)), points, t).permute(0, 3, 4, 1, 2)
    return matrices @ matrices.mT
