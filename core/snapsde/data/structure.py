"""Places and directions that stand out in some points. They are found on the CPU, so every device gets the same."""

import math
import warnings
from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.linalg import whitener

CLUSTERED = 3000
ROUNDS = 60
MOST_COMPONENTS = 12
UNLIKE_GAUSSIAN = 2.0
"""Times 1 + √d, in standard errors of the contrast. A search of d Gaussian dimensions finds about 1.8 √d by chance."""
PARALLEL = 0.98
"""A component whose correlation with a coordinate exceeds this adds nothing to it."""
FALSE_PAIRS = 0.5
"""How many that are independent may be expected to pass for correlated."""
GAUSSIAN_CONTRAST = (1 / math.sqrt(2), 0.1)
"""The mean of exp(-u²/2) for a standard Gaussian u, and its deviation once the variance is fixed."""


def centres(z: Tensor, count: int) -> Tensor:
    """At most so many distinct places (count, d) that stand for the points z (d, n), by k-means."""
    from scipy.cluster.vq import kmeans2  # Slow to import.

    points = z[:, :: 1 + z.shape[1] // CLUSTERED].T.double().cpu()
    with warnings.catch_warnings(action="ignore"):  # An empty cluster keeps its centre.
        found = kmeans2(points.numpy(), min(count, len(points.unique(dim=0))), minit="++", seed=0)[0]
    return torch.from_numpy(found).view(-1, len(z))


def spacing(places: Tensor) -> Tensor:
    """The usual distance from one of some places (count, d) to the next."""
    if len(places) < 2:
        return places.new_ones(())
    return torch.cdist(places, places).fill_diagonal_(math.inf).amin(1).mean().clamp(min=1e-2)


def correlated(clouds: Sequence[Tensor], most: int) -> Tensor:
    """The pairs of coordinates (pairs, 2) whose correlations in some clouds (d, n) are beyond chance, strongest first.

    This is sure independence screening (Fan and Lv, 2008), on ranks, which outliers do not sway.
    """
    ranks = [z.cpu().argsort(1).argsort(1).double() for z in clouds]
    pairs = torch.triu_indices(len(ranks[0]), len(ranks[0]), 1)
    chi2 = torch.stack([(own.shape[1] - 1) * own.corrcoef()[*pairs].nan_to_num().square() for own in ranks]).sum(0)
    chance = torch.special.gammaincc(chi2.new_tensor(len(ranks) / 2), chi2 / 2) * len(chi2)
    return pairs.T[chi2.argsort(descending=True)[: min(most, int((chance < FALSE_PAIRS).sum()))]]


def independent_components(z: Tensor) -> tuple[Tensor, Tensor]:
    """Of centred points z (d, n), by FastICA (Hyvärinen, 1999): those that are neither Gaussian nor a coordinate.

    Returns the rows (a, d) that give each one, and the direction (a, d) along which it alone changes.
    """
    z, n = z.double().cpu(), z.shape[1]
    white = whitener(covariance := z @ z.T / n, 1e-6)
    u = (white @ z).float()
    turn = torch.linalg.qr(torch.randn(len(u), len(u), generator=torch.Generator().manual_seed(0))).Q
    for _ in range(ROUNDS):
        bell = ((s := turn @ u).square() / -2).exp()
        left, _, right = torch.linalg.svd((s * bell) @ u.T / n - ((1 - s * s) * bell).mean(1, keepdim=True) * turn)
        turn = left @ right
    mean, deviation = GAUSSIAN_CONTRAST
    contrast = (((turn @ u).square() / -2).exp().mean(1) - mean).abs() * n**0.5 / deviation
    rows = turn.double() @ white
    directions = rows @ covariance
    new = (directions / covariance.diag().sqrt().clamp(min=1e-12)).abs().amax(1) < PARALLEL
    contrast, least = contrast * new, UNLIKE_GAUSSIAN * (1 + len(u) ** 0.5)
    best = contrast.argsort(descending=True)[: int((contrast > least).sum())]
    return rows[best[:MOST_COMPONENTS]], directions[best[:MOST_COMPONENTS]]
