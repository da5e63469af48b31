"""First guesses at an initial distribution that must be learned."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice, zip_longest

import torch
from torch import Tensor

from snapsde.data.series import Series, Taper
from snapsde.errors import InputError
from snapsde.model.dynamics import MAX_PARAMETERS
from snapsde.optimize.bfgs import BFGS, Smooth
from snapsde.simulation.initial import Mixture, Start, together

POINTS = 20_000
NODES = 4096
"""Quasi-random points of each Gaussian, for its share inside the window."""
GOLDEN = (5**0.5 - 1) / 2
MOST_GAUSSIANS = 8
MOST_WEIGHTS = 150
"""Unless one Gaussian has more. Each weight costs Gauss-Newton a simulation."""
FLOOR = 1e-4
"""Added to each variance, as a share of the snapshot's: a Gaussian would otherwise collapse on a repeated value."""
MOST_STEPS, NEGLIGIBLE = 100, 1e-4
"""Of BFGS; and a gain in log likelihood that ends it. Overlapping Gaussians have long, flat ridges."""


def mixtures(series: Series, t0: float) -> Iterator[Start]:
    """Ever richer. With several starts, each is at its own time, and gains Gaussians for as long as it can."""
    starts, laws = series.design.starts, dict[int, Mixture]()
    for new in zip_longest(*(_mixtures(series, k) for k in starts)):
        laws |= {k: replace(law, time=series.times[k] if k else t0) for k, law in zip(starts, new, strict=True) if law}
        yield together([*laws.values()])


def _mixtures(series: Series, k: int) -> Iterator[Mixture]:
    """Gaussians for snapshot k: as many as the Bayesian information criterion picks, and then more.

    Counts begin with one, since their features show little of its shape.
    """
    z = series.clouds[k][:POINTS].resampled.double()
    lattice = series.domain.lattice if series.domain else z.new_zeros(1)
    if counts := bool(lattice.any()):
        z = z + lattice * (torch.arange(z.shape[1]).to(z) * GOLDEN % 1 - 0.5)  # Between the whole numbers.
    width = Mixture.width(len(z))
    if width > MAX_PARAMETERS:
        raise InputError(
            f"In {len(z)}D an initial distribution has {width:,} parameters and the limit is {MAX_PARAMETERS:,}."
        )
    most = max(1, min(MOST_GAUSSIANS, MOST_WEIGHTS // width // len(series.design.starts), z.shape[1] // (4 * width)))
    fits = map(partial(_most_likely, series.tapers[k] if series.tapers else _everywhere, z), range(1, most + 1))
    best, score = next(fits)
    for law, likelihood in fits:
        if counts or likelihood - score < width / 2 * math.log(z.shape[1]):
            yield from (best, law)
            yield from (richer for richer, _ in fits)
            return
        best, score = law, likelihood
    yield best


def _everywhere(z: Tensor) -> Tensor:
    return torch.ones_like(z[..., 0, :])


@torch.enable_grad()
def _most_likely(taper: Taper, z: Tensor, count: int) -> tuple[Mixture, float]:
    """With its log likelihood. In a window, the tapered points are a sample of the tapered and renormalised density."""
    d, law = len(z), _clusters(z, count)
    uniform = torch.quasirandom.SobolEngine(d, scramble=True, seed=0).draw(NODES, dtype=z.dtype)
    nodes, seen, floor = torch.special.ndtri(uniform.clamp(1e-9, 1 - 1e-9)).T.to(z), taper(z), _floor(z)

    def gaussians(weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        shares, means, roots = law.parts(weights)
        return shares, means, torch.linalg.cholesky_ex(roots @ roots.mT + floor).L

    def surprise(at: Tensor) -> tuple[float, Tensor]:
        shares, means, roots = gaussians(weights := at.detach().requires_grad_())
        distances = (torch.linalg.inv_ex(roots).inverse @ (z - means)).square().sum(1)
        heights = shares.clamp(min=1e-30).log() - roots.diagonal(dim1=1, dim2=2).log().sum(1)
        inside = shares @ taper(means + roots @ nodes).mean(1)
        value = inside.clamp(min=1e-3).log() - (heights[:, None] - distances / 2).logsumexp(0) @ seen / seen.sum()
        return float(value.detach()), torch.autograd.grad(value, weights)[0]

    search = BFGS(1, NEGLIGIBLE / float(seen.sum())).steps(Smooth(surprise, _directions(law)), law.weights, {})
    *_, best = islice(search, MOST_STEPS)
    shares, means, roots = gaussians(best.theta)
    return Mixture.of(0.0, shares.clamp(min=1e-4), means[..., 0], roots), -best.value * float(seen.sum())


def _directions(law: Mixture) -> Tensor:
    """Of its weights: each Gaussian moves in its own axes, so that one point's information is about 1 along each."""
    (shares, _, roots), blocks = law.parts(law.weights), []
    rows, columns = torch.tril_indices(law.dim, law.dim, device=shares.device)
    for share, root in zip(shares, roots, strict=True):
        shape = root[rows[:, None], rows] * (columns[:, None] == columns) / 2**0.5
        blocks.append(torch.block_diag(root.new_ones(1, 1), root, shape) / share.sqrt())
    return torch.block_diag(*blocks)


def _floor(z: Tensor) -> Tensor:
    return (FLOOR * z.var(1) + 1e-10).diag()


def _clusters(z: Tensor, count: int) -> Mixture:
    """Halves the cluster with the most scatter across its long axis, until there are `count`."""

    def covariance(part: Tensor) -> Tensor:
        return part.cov(correction=0).view(len(z), -1) + _floor(z)

    parts = [z]
    while len(parts) < count:
        parts.sort(key=lambda part: float(covariance(part).trace()) * (part.shape[1] - 1))
        part = parts.pop()
        along, order = (torch.linalg.eigh(covariance(part)).eigenvectors[:, -1] @ part).sort()
        below = int((along < along.mean()).sum().clamp(1, len(along) - 1))
        parts += [part[:, order[:below]], part[:, order[below:]]]
    shares = z.new_tensor([part.shape[1] / z.shape[1] for part in parts])
    roots = torch.linalg.cholesky(torch.stack([covariance(part) for part in parts]))
    return Mixture.of(0.0, shares, torch.stack([part.mean(1) for part in parts]), roots)
