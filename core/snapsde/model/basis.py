"""The functions that a Gaussian process combines: polynomials along some axes, and Gaussian bumps."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from snapsde._accel.kernels import transformed
from snapsde.data.couplings import straight_lines
from snapsde.data.series import Series
from snapsde.data.structure import centres, correlated, independent_components, spacing
from snapsde.linalg import ridge_regression
from snapsde.model.inputs import Inputs

FEW, MANY = 7, 20
LINKS = 2
"""In more than `FEW` dimensions, only coordinates that are correlated are linked: up to so many pairs for each."""
ORDER = 5
"""The highest power of one coordinate. A cubic cannot follow a Hill function."""
JOINT_ORDERS = ((4, 3), (FEW, 2), (math.inf, 1))
"""Up to so many coordinates, the highest degree of a product of two."""
BUMPS = ((MANY, (24, 48)), (math.inf, (8, 24)))
"""Likewise, how many are broad, as wide as the data, and how many are fine, a little wider than they lie apart."""
ALONG = ((MANY, 8), (math.inf, 0))
"""Up to so many coordinates, the bumps of each one alone. They follow a sharp threshold, which polynomials cannot."""
OVERLAP = 1.3
FAINTEST = 1e-4
"""Of the bumps' kernel, the eigenvalues that are kept, as a share of the largest."""
TAIL, MARGIN = 0.005, 1.5
"""Polynomials level off at this many times the range that leaves out this share of the points on either side."""
COMPONENT_POINTS = 20_000
POINTS_PER_LINK = 16
MOST_EPOCHS = 8
STEEPEST_RATE = 10.0
"""A growth prior's spread, over the whole time. One with more is a score in another unit, and is scaled to 1."""

Monomial = tuple[tuple[int, int], ...]
"""Each factor's axis and power."""


@dataclass(frozen=True, eq=False)
class Basis:
    """In the frame. `mix` turns the `raw` functions into ones of unit size, which a prior takes as independent.

    Polynomials are of `axes @ z - offsets`, softly clipped to ±1. The axes are the coordinates, and then independent
    components, which each have a `direction`. Bumps have `centres` and, along each coordinate, `precisions`. `scales`
    counts the functions of the broad ones, of the fine ones, and of each coordinate's own. `points` are a sample of
    where particles pass. The field may deviate in each epoch between two `knots`, and `rate` has the weights of a
    growth prior. The `links` are the pairs of coordinates that may act on each other by any function.
    """

    axes: Tensor
    offsets: Tensor
    directions: Tensor
    centres: Tensor
    precisions: Tensor
    scales: Tensor
    mix: Tensor
    points: Tensor
    knots: Tensor
    rate: Tensor
    links: Tensor

    @classmethod
    def of(cls, series: Series, inputs: Inputs, epochs: bool) -> Self:
        """For the snapshots, and the straight lines between them. With no `epochs`, the field never deviates."""
        share, d = max(COMPONENT_POINTS // len(series.times), 1), len(series.clouds[0].x)
        later = [z[:, :: 1 + z.shape[1] // share].cpu() for z in series.points[1:]]
        spread = None if len(inputs.angles) else torch.cat([z - z.mean(1, keepdim=True) for z in later], 1)
        basis = cls.around(inputs.anywhere(straight_lines(series)[0]), spread)
        if basis.dim > FEW:
            most = min(LINKS * basis.dim, *(z.shape[1] // POINTS_PER_LINK for z in series.points))
            links, others = correlated([z[:, : share * 5] for z in series.points], most), torch.arange(d, basis.dim)
            basis = replace(basis, links=torch.cat([links, torch.cartesian_prod(torch.arange(d), others)]))
        if epochs:
            times = basis.knots.new_tensor(series.times)
            knots = times[torch.linspace(0, len(times) - 1, min(len(times), MOST_EPOCHS + 1)).round().long()]
            basis = replace(basis, knots=knots)
        if series.rates:
            each = zip(series.clouds, map(series.design.covariates, series.conditions), strict=True)
            z = torch.cat([inputs(cloud.x[:, :share], covariates) for cloud, covariates in each], 1).double().cpu()
            rates = torch.cat([own[:share] for own in series.rates]).double().cpu()
            rate = ridge_regression(functions := basis(z), rates[None], 1.0)[0]
            steepness = float((rate @ functions).std())
            basis = replace(basis, rate=rate / steepness if steepness > STEEPEST_RATE else rate)
        return basis

    @classmethod
    def around(cls, z: Tensor, spread: Tensor | None = None) -> Self:
        """For points z (d, n). Independent components are sought in `spread`."""
        d, none = len(z), z.new_zeros(0)
        rows, directions = (z.new_zeros(0, d),) * 2 if spread is None else independent_components(spread)
        rows, directions = (torch.nn.functional.pad(each, (0, d - each.shape[1])) for each in (rows, directions))
        axes = torch.cat([torch.eye(d).to(z), rows])
        low, high = (axes @ z).quantile(z.new_tensor([TAIL, 1 - TAIL]), 1, keepdim=True)
        half = MARGIN * (high - low).clamp(min=0.1) / 2
        sample = z[:, :: 1 + 5 * (z.shape[1] // 5000 + 1)].contiguous()
        places = [centres(z, count) for count in next(counts for most, counts in BUMPS if d <= most)]
        lengths = [torch.pdist(sample.T).median().clamp(min=0.5), OVERLAP * spacing(places[1])]
        precisions = [length**-2 * torch.ones(d) for length in lengths]
        if count := next(count for most, count in ALONG if d <= most):
            for i, own in enumerate(torch.eye(d).to(z)):
                along = torch.linspace(-1, 1, count).to(z) * half[i] / MARGIN + (low + high)[i] / 2
                places.append(along.outer(own))
                precisions.append(own / (along[1] - along[0]) ** 2)
        roots = []
        for own, precision in zip(places, precisions, strict=True):
            values, vectors = torch.linalg.eigh((-((own[:, None] - own).square() * precision).sum(2) / 2).exp())
            roots.append((vectors / values.clamp(min=1e-300).sqrt()).T[values > FAINTEST * values[-1]])
        each = torch.cat([precision.expand_as(own) for own, precision in zip(places, precisions, strict=True)]).to(z)
        scales = torch.tensor([len(root) for root in roots])
        basis = cls(
            axes / half,
            (low + high) / 2 / half,
            directions,
            torch.cat(places),
            each,
            scales,
            none,
            sample,
            none,
            none,
            none,
        )
        return replace(basis, mix=torch.block_diag(basis._orthonormal(z), *roots))

    @classmethod
    def plain(cls, dim: int) -> Self:
        """For a model that is only looked at, before there are data."""
        eye, none = torch.eye(dim).double(), torch.zeros(0).double()
        basis = cls(eye, 0 * eye[:, :1], eye[:0], eye[:1], eye[:1], torch.tensor([1]), none, eye, none, none, none)
        return replace(basis, mix=torch.eye(len(basis.monomials) + 1).double())

    def _orthonormal(self, z: Tensor) -> Tensor:
        """Each monomial, less what its divisors explain of it at the points z, scaled to unit variance."""
        values = self.raw(z.dtype)(z[None])[0][0]
        gram, mix = values @ values.T / z.shape[1], torch.eye(len(values)).to(z)
        for k, monomial in enumerate(self.monomials[1:], 1):
            own = dict(monomial)
            lower = [j for j, other in enumerate(self.monomials[:k]) if all(own.get(a, 0) >= p for a, p in other)]
            among = gram[lower][:, lower]
            mix[k, lower] = -torch.linalg.solve(among + 1e-9 * torch.eye(len(lower)), gram[lower, k])
            mix[k] /= (mix[k] @ gram @ mix[k] + 1e-4 * gram[k, k] + 1e-12).sqrt()
        return mix

    def to(self, device: torch.device) -> Self:
        return type(self)(**{name: value.to(device) for name, value in self.tensors.items()})

    @property
    def tensors(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @property
    def dim(self) -> int:
        return self.axes.shape[1]

    def linked(self, i: int) -> set[int]:
        """The coordinates that are linked to this one, and itself."""
        if self.dim <= FEW:
            return {*range(self.dim)}
        return {i, *(j for pair in self.links.tolist() if i in pair for j in pair)}

    @cached_property
    def monomials(self) -> list[Monomial]:
        """The constant, each power of each axis, and products of two coordinates."""
        joint = next(order for most, order in JOINT_ORDERS if self.dim <= most)
        alone = [((a, p),) for p in range(1, ORDER + 1) for a in range(len(self.axes))]
        pairs = combinations(range(self.dim), 2)
        products = [((i, p), (j, n - p)) for i, j in pairs for n in range(2, joint + 1) for p in range(1, n)]
        return [(), *alone, *products]

    @cached_property
    def _factors(self) -> Tensor:
        """(2, products): their places among the monomials."""
        places = [[self.monomials.index((each,)) for each in both] for both in self.monomials if len(both) == 2]
        return torch.tensor(places, dtype=torch.long, device=self.axes.device).view(-1, 2).T.contiguous()

    @cached_property
    def _derivatives(self) -> Tensor:
        """(axes, monomials, monomials): each one's derivative along an axis is a multiple of another."""
        places = {monomial: k for k, monomial in enumerate(self.monomials)}
        found = torch.zeros(len(self.axes), len(places), len(places))
        for monomial, k in places.items():
            for axis, power in monomial:
                found[axis, k, places[tuple((a, p - (a == axis)) for a, p in monomial if (a, p) != (axis, 1))]] = power
        return found.to(self.axes.device)

    def raw(self, dtype: torch.dtype) -> Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]:
        """Points (B, d, n) -> the monomials, the bumps, and the ninth root of the soft clip's slope on each axis."""
        axes, offsets, (left, right) = self.axes.to(dtype), -self.offsets.to(dtype), self._factors
        gain, places = math.log2(math.e) * self.precisions, self.centres
        exponents = torch.cat([gain * places, -gain / 2, (-gain * places**2 / 2).sum(1, keepdim=True)], 1).to(dtype)

        def functions(z: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            y = (axes @ z).add_(offsets).clamp(-1e3, 1e3)
            clip = y.square().square().square().add_(1).rsqrt().sqrt().sqrt()
            powers = [torch.ones_like(z[:, :1]), u := y * clip]
            for _ in range(ORDER - 1):
                powers.append(powers[-1] * u)
            monomials = torch.cat(powers, 1)
            if len(left):
                monomials = torch.cat(
                    [monomials, monomials.index_select(1, left) * monomials.index_select(1, right)], 1
                )
            bumps = transformed(exponents, torch.cat([z, z.square(), powers[0]], 1)).clamp_(min=-60).exp2_()
            return monomials, bumps, clip

        return functions

    def __call__(self, z: Tensor) -> Tensor:
        """Points (d, n) -> every function there, (functions, n)."""
        return self.mix.to(z) @ self.unmixed(z)

    def unmixed(self, z: Tensor) -> Tensor:
        """Likewise, the raw ones."""
        return torch.cat(self.raw(z.dtype)(z[None])[:2], 1)[0]

    def beyond(self, z: Tensor) -> Tensor:
        """How much farther each of the points (d, n) is from the data than nearly all of those are from each other."""
        points = self.points.T.to(z)
        each = [points.square().sum(1, keepdim=True).addmm(points, part, alpha=-2).amin(0) for part in z.split(1024, 1)]
        return ((torch.cat(each) + z.square().sum(0)).clamp(min=0).sqrt() - self._spacing).clamp(min=0)

    @cached_property
    def _spacing(self) -> float:
        return float(torch.cdist(self.points.T, self.points.T).kthvalue(2).values.quantile(1 - 2 * TAIL))

    def _split(self, weights: Tensor, mixed: bool = True) -> list[Tensor]:
        """Weights (..., functions) -> those of the monomials and of the bumps."""
        raw = (weights.double() @ self.mix).to(weights.dtype) if mixed else weights
        return [part.contiguous() for part in raw.tensor_split([len(self.monomials)], -1)]

    def combined(self, weights: Tensor) -> Callable[[Tensor], Tensor]:
        """Weights (B, outputs, functions) -> a map from points (B, d, n) to (B, outputs, n)."""
        (of_monomials, of_bumps), raw = self._split(weights), self.raw(weights.dtype)

        def values(z: Tensor) -> Tensor:
            monomials, bumps, _ = raw(distinct(z))
            return transformed(of_monomials, monomials) + transformed(of_bumps, bumps)

        return values

    def gradient(self, weights: Tensor, mixed: bool = True) -> Callable[[Tensor], Tensor]:
        """Of `combined`, by the coordinates: (B, outputs, d, n). Unless `mixed`, the weights are the raw functions'."""
        (of_monomials, of_bumps), raw, d = self._split(weights, mixed), self.raw(weights.dtype), self.dim
        along = torch.einsum("bom,amk->boak", of_monomials, self._derivatives.to(weights)).flatten(1, 2)
        pulls = torch.cat([self.centres * self.precisions, self.precisions], 1).T.to(weights)
        towards, axes = (of_bumps[:, :, None] * pulls).flatten(1, 2), self.axes.T.to(weights)

        def slopes(z: Tensor) -> Tensor:
            monomials, bumps, clip = raw(z := distinct(z))
            by_axis = transformed(along, monomials).unflatten(1, (-1, axes.shape[1])) * clip.pow(9)[:, None]
            pulled, total = transformed(towards, bumps).unflatten(1, (-1, 2 * d)).tensor_split([d], 2)
            return (axes @ by_axis).add_(pulled).addcmul_(total, z[:, None], value=-1)

        return slopes


def distinct(z: Tensor) -> Tensor:
    """Points (B, d, n) that are one cloud, expanded, need the functions only once."""
    return z if z.stride(0) else z[:1]
