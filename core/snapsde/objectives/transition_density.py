"""Particles' transitions over one gap, and their Gaussian density. Points are rows, (n, d)."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, fields, replace
from itertools import pairwise, starmap
from typing import Self

import torch
from torch import Tensor

from snapsde.data.domain import Domain
from snapsde.model.dynamics import Dynamics
from snapsde.model.term import as_matrix
from snapsde.simulation import schemes, walls
from snapsde.simulation.gaussian import GaussianMoments, inverse_root
from snapsde.simulation.propagator import Grid, step_control

CHUNK = 2**18
"""Entries of the covariances that are worked on at once."""
PROCESS_WIDTH = 48
PILOT_POINTS = 512
STEP_TOLERANCE = 0.1
"""The divergence, over all the data, that halving the sub-step may make. No estimate then moves by half its error."""
MOST_SUBSTEPS = 64
DIFFERENCE = 1e-5
"""The change of a field, in the frame, for finite differences."""


@dataclass(frozen=True, eq=False)
class Transitions:
    """From `z` at time `t`, over `gap`. With the chance `weight` it is seen, near `end` with covariance `scatter`.

    Those in one `condition` lie together.
    """

    z: Tensor
    t: Tensor
    gap: Tensor
    weight: Tensor
    end: Tensor
    scatter: Tensor
    condition: Tensor

    @classmethod
    def certain(cls, z: Tensor, t: Tensor, gap: Tensor, end: Tensor, condition: Tensor) -> Self:
        return cls(z, t, gap, torch.ones_like(t), end, z.new_zeros(()).expand(*z.shape, z.shape[1]), condition)

    @staticmethod
    def joined(parts: Sequence["Transitions"]) -> "Transitions":
        kind = type(parts[0])
        return kind(*(torch.cat([getattr(part, field.name) for part in parts]) for field in fields(kind)))

    def __len__(self) -> int:
        return len(self.t)

    def __getitem__(self, which: Tensor | slice) -> Self:
        return type(self)(*(getattr(self, field.name)[which] for field in fields(self)))

    def thinned(self, most: int) -> Self:
        return self[:: math.ceil(len(self) / most)]

    def cuts(self, size: int) -> Iterator[slice]:
        """Runs of about so many, which can be worked on apart. Each is in one condition."""
        return starmap(slice, pairwise(self._edges(size).unique().tolist()))

    def _edges(self, size: int) -> Tensor:
        ends = self.condition.unique_consecutive(return_counts=True)[1].cumsum(0)
        return torch.cat([torch.arange(0, len(self), size), ends])

    def chunks(self, copies: int = 1) -> Iterator[Self]:
        return (self[rows] for rows in self.cuts(max(1, CHUNK // (copies * self.z.shape[1] ** 2))))


@dataclass(frozen=True, eq=False)
class Gaussians:
    """Means (..., n, d), and the lower triangular matrices (..., n, d, d) that whiten a deviation from them."""

    mean: Tensor
    white: Tensor
    domain: Domain

    def __getitem__(self, which: Tensor | slice | int) -> Self:
        return type(self)(self.mean[which], self.white[which], self.domain)

    def deviation(self, points: Tensor) -> Tensor:
        """By the nearest image, in a coordinate that wraps round."""
        return self.domain.nearest((points - self.mean)[..., None])[..., 0]

    def whitened(self, points: Tensor) -> Tensor:
        return (self.white * self.deviation(points)[..., None, :]).sum(-1)

    @property
    def log_height(self) -> Tensor:
        return self.white.diagonal(dim1=-2, dim2=-1).log().sum(-1) - self.mean.shape[-1] / 2 * math.log(2 * math.pi)

    def expected_features(self, transitions: Transitions) -> Tensor:
        u = self.whitened(transitions.end)
        return features(u) + _packed(0 * u, self.white @ transitions.scatter @ self.white.mT)

    def change(self, other: Self) -> Tensor:
        """To a nearby `other`, in the coordinates of `features`. Half its square is their divergence."""
        stretch = (self.white - other.white) @ torch.linalg.inv_ex(self.white).inverse
        return _packed(self.whitened(other.mean), stretch + stretch.mT)


def features(u: Tensor) -> Tensor:
    """The score of a whitened deviation (..., d), by its Gaussian's mean and covariance. They are white too."""
    return _packed(u, u[..., None] * u[..., None, :] - torch.eye(u.shape[-1]))


def _packed(vector: Tensor, matrix: Tensor) -> Tensor:
    """The vector, the matrix's diagonal, and then what lies below that."""
    rows, columns = torch.tril_indices(vector.shape[-1], vector.shape[-1], -1)
    return torch.cat([vector, matrix.diagonal(dim1=-2, dim2=-1) / 2**0.5, matrix[..., rows, columns]], -1)


def _affine(at_corners: Tensor, kind: Tensor, z: Tensor) -> Tensor:
    """From its values at `TransitionDensity._corners`, an affine function's at the points z."""
    origin, ends = at_corners.unflatten(0, (-1, z.shape[1] + 1)).tensor_split([1], 1)
    return origin[kind, 0] + torch.einsum("nd,nd...->n...", z, (ends - origin).index_select(0, kind))


@dataclass(frozen=True, eq=False)
class TransitionDensity:
    """By the `propagator`, with as many sub-steps in every gap as the `grid` has in the longest.

    Between walls, it is the Gaussian with the reflected law's mean and covariance, whose score has no bias either.
    """

    dynamics: Dynamics
    propagator: GaussianMoments
    grid: Grid

    @property
    def exact(self) -> bool:
        """Whether the true transition is Gaussian, with a mean that is affine in the start."""
        dynamics, domain = self.dynamics, self.domain
        return dynamics.drift.affine and dynamics.diffusion.constant and not (domain.walled or domain.periodic)

    @property
    def domain(self) -> Domain:
        return self.dynamics.frame.domain

    def model(self, transitions: Transitions) -> Dynamics:
        """For one of their `cuts`."""
        return self.dynamics.under(int(transitions.condition[0]))

    @property
    def _width(self) -> int:
        """A Gaussian process holds many functions at each point."""
        return PROCESS_WIDTH if self.dynamics.processes else 1

    @property
    def rough(self) -> Self:
        """For a metric, one step will do over a short gap. Not with formulas, whose noise may miss a coordinate."""
        diffusion = self.dynamics.diffusion
        short = self.grid.steps <= 2 and (diffusion.scaled or diffusion in self.dynamics.networks)
        return replace(self, propagator=replace(self.propagator, refined=False)) if short else self

    def __call__(self, theta: Tensor, transitions: Transitions) -> Gaussians:
        corners, kind = self._corners(transitions)
        found = self._carried(theta[None], corners)[0]
        if kind is None:
            return found
        white = found.white[:: transitions.z.shape[1] + 1].index_select(0, kind)
        return Gaussians(_affine(found.mean, kind, transitions.z), white, self.domain)

    def _corners(self, transitions: Transitions) -> tuple[Transitions, Tensor | None]:
        """If `exact`, transitions from the origin and each axis's end tell all. With them, each one's kind of gap."""
        if self.exact:
            (_, kind), d = transitions.gap.float().unique(return_inverse=True), transitions.z.shape[1]
            keys, kind = (kind + len(kind) * transitions.condition).unique(return_inverse=True)
            gaps = (kind.bincount(transitions.gap) / kind.bincount()).repeat_interleave(d + 1)
            if len(gaps) < len(transitions):
                z = torch.eye(d + 1).to(gaps)[:, 1:].repeat(len(gaps) // (d + 1), 1)
                return Transitions.certain(z, 0 * gaps, gaps, z, (keys // len(kind)).repeat_interleave(d + 1)), kind
        return transitions, None

    def _carried(self, theta: Tensor, transitions: Transitions) -> Gaussians:
        """For each row of `theta`, (B, size)."""
        z = transitions.z.expand(len(theta), -1, -1)
        mean, covariance = walls.reflected(self.domain, z, *self._free(theta, transitions))
        return Gaussians(mean, inverse_root(covariance), self.domain)

    def _free(self, theta: Tensor, transitions: Transitions) -> tuple[Tensor, Tensor]:
        mean, covariance = self.propagator.moments(
            self.model(transitions), theta, transitions.z.T, transitions.t, transitions.gap, self.grid.steps
        )
        return mean.mT, covariance

    def beyond_gaussian(self, theta: Tensor, transitions: Transitions, rows: Tensor, ends: Tensor) -> Tensor | float:
        """For those `rows`, the logarithm of the reflected law's density at their `ends` over the Gaussian's."""
        if not self.domain.walled:
            return 0.0
        parts = zip(*(self._free(theta[None], part) for part in transitions.chunks(self._width)), strict=True)
        z, (mean, covariance) = transitions.z, (torch.cat(part, 1)[0] for part in parts)
        laws = (mean, covariance), walls.reflected(self.domain, z, mean, covariance)
        free, matched = ((centre[rows], own.diagonal(0, 1, 2).sqrt()[rows]) for centre, own in laws)
        gaussian = torch.distributions.Normal(*matched, validate_args=False).log_prob(ends)
        return (walls.log_density(self.domain, z[rows], *free, ends) - gaussian).sum(1)

    def prepared(self, theta: Tensor, transitions: Transitions) -> Transitions:
        """For values near θ."""
        return transitions

    def simulated(self, theta: Tensor, transitions: Transitions, rng: torch.Generator) -> Iterator[Tensor]:
        """Antithetic pairs of ends (2, n, d), by fine steps."""
        while True:
            yield self._paths(theta, transitions, transitions.z.expand(2, -1, -1), rng)

    def _paths(self, theta: Tensor, transitions: Transitions, starts: Tensor, rng: torch.Generator) -> Tensor:
        count, (_, n, d), wall = 2 * self.grid.steps + 2, starts.shape, self.propagator.wall
        scheme, rows = (schemes.platen, d * (d + 1) // 2) if self.domain.walled else schemes.select(self.dynamics)
        f, g = self.model(transitions).bind(theta[None], torch.float32)
        t, h = transitions.t.float().repeat(1, 2), transitions.gap.float().repeat(2) / count
        z = self.domain.reflected(starts.flatten(0, 1).T.float().contiguous()[None])
        for k in range(count):
            noise = torch.randn(rows, n, generator=rng, dtype=torch.float32)
            z, last = scheme(f, g, z, t + k * h, h, torch.cat([noise, -noise], 1)).clamp(-wall, wall), z
            if self.domain.walled:
                z = walls.pushed(self.domain, last, z, as_matrix(g(last, t + k * h)).square().sum(2) * h, rng)
        return z[0].T.view(2, n, -1)

    def response(self, theta: Tensor, transitions: Transitions) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """The paths' midpoints (n, d), and how p shifts of their ends (n, d, p) would move the whitened means."""
        ahead = self.at(theta, transitions)
        return transitions.z - ahead.deviation(transitions.z) / 2, lambda shifts: ahead.white @ shifts

    def at(self, theta: Tensor, transitions: Transitions) -> Gaussians:
        parts = [self(theta, part) for part in transitions.chunks(self._width)]
        return Gaussians(
            torch.cat([part.mean for part in parts]), torch.cat([part.white for part in parts]), self.domain
        )

    def log_likelihood(self, theta: Tensor, transitions: Transitions) -> Tensor:
        """Its expectation over the transitions' ends."""
        found = self(theta, transitions)
        squares = found.whitened(transitions.end).square().sum(1) + (
            found.white @ transitions.scatter * found.white
        ).sum((1, 2))
        return transitions.weight @ (found.log_height - squares / 2)

    @torch.enable_grad()
    def value_and_slope(self, theta: Tensor, transitions: Transitions) -> tuple[float, Tensor]:
        at, total, slope = theta.detach().requires_grad_(), 0.0, torch.zeros_like(theta)
        for part in transitions.chunks(self._width):
            value = self.log_likelihood(at, part)
            total, slope = total + float(value.detach()), slope + torch.autograd.grad(value, at)[0]
        return total, slope

    def slopes(self, theta: Tensor, basis: Tensor, transitions: Transitions) -> Callable[[slice], Tensor]:
        """For any run of the transitions, their `change` along each column of `basis` (p, q): (n, features, q)."""
        perturbed = theta + torch.nn.functional.pad(DIFFERENCE * basis.T, (0, len(theta) - len(basis), 1, 0))

        def direct(some: Transitions) -> Tensor:
            each = (self._carried(perturbed, part) for part in some.chunks(self._width * len(perturbed)))
            changes = torch.cat([found[0].change(found[1:]).permute(1, 2, 0) for found in each])
            return changes.nan_to_num(0, 0, 0) / DIFFERENCE

        (corners, kind), d = self._corners(transitions), transitions.z.shape[1]
        if kind is None:
            return lambda rows: direct(transitions[rows])
        shifts, spreads = direct(corners).tensor_split([d], 1)
        return lambda rows: torch.cat(
            [_affine(shifts, kind[rows], transitions.z[rows]), spreads[:: d + 1][kind[rows]]], 1
        )

    def resolved(self, theta: Tensor, transitions: Transitions, tolerance: float = STEP_TOLERANCE) -> tuple[Self, bool]:
        """With no fewer sub-steps, and whether those suffice."""
        pilot = transitions.thinned(PILOT_POINTS)

        def accurate(grid: Grid) -> bool:
            coarse, fine = (replace(self, grid=each).at(theta, pilot) for each in grid.coupled())
            return bool(fine.change(coarse).square().sum(1).mean() * len(transitions) / 2 <= tolerance)

        grid, resolved = step_control(self.grid, accurate, MOST_SUBSTEPS)
        return replace(self, grid=grid), resolved
