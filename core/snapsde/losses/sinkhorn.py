"""The Sinkhorn divergence: entropic transport at the cost |x - y|², less each cloud's transport to itself."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import WeightedLoss, squared_distances

BLUR = 0.3
"""ε, as a share of a snapshot's total variance. Less blur needs more rounds, and a larger batch to be of use."""
ROUNDS = 8


def transport(x: Tensor, y: Tensor, epsilon: Tensor, rounds: int) -> Tensor:
    """min ⟨π, C⟩ + ε KL(π | uniform) between clouds (K, d, n), with ε (K,).

    Only the last round is differentiated: at the optimum, the potentials' own change adds nothing.
    """
    gains = squared_distances(x, y) / -epsilon[:, None, None] - math.log(x.shape[-1])
    with torch.no_grad():
        g = gains.new_zeros(len(x), x.shape[-1])
        for _ in range(rounds):
            f = -(gains + g[:, None]).logsumexp(2)
            g = -(gains + f[..., None]).logsumexp(1)
    return epsilon * (g - (gains + g[:, None]).logsumexp(2)).mean(1)


def sinkhorn_divergence(x: Tensor, y: Tensor, epsilon: Tensor, rounds: int = ROUNDS) -> Tensor:
    """Each transport is between half-batches, even a cloud's to itself (Salimans et al., 2018).

    Their sampling errors then cancel. Otherwise the loss would favour clouds that are too small.
    """
    (a, b), (u, v) = (cloud[..., : cloud.shape[-1] // 2 * 2].chunk(2, -1) for cloud in (x, y))
    costs = (
        transport(torch.cat([a, b, a, u]), torch.cat([u, v, b, v]), epsilon.repeat(4), rounds).view(2, 2, -1).mean(1)
    )
    return costs[0] - costs[1]


class SinkhornLoss(WeightedLoss):
    debiased = True

    def __init__(self, data: Sequence[Tensor], weights: Sequence[float] | None = None) -> None:
        super().__init__(data, weights)
        self.epsilon = BLUR * torch.stack([cloud.var(1).sum() for cloud in data]).clamp(min=1e-3)

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        seen = self.batches(clouds[0].shape[1], rng)
        return sinkhorn_divergence(torch.stack(list(clouds)), seen, self.epsilon) @ self.weights
