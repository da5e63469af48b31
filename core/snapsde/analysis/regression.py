"""A smooth function through noisy values at scattered points: a small network, stopped early."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, silu

from snapsde.rng import generator

WIDTH = 24
ROUNDS, ITERATIONS, PATIENCE = 15, 10, 3
"""Of L-BFGS. It stops after so many rounds in which the points that it does not see have not gained."""
HELD_OUT = 6
"""One point in so many."""
RIDGE = 1.0
"""A Gaussian prior's precision on each weight, beside a loss that counts each observation once."""

Loss = Callable[[Tensor, Tensor], Tensor]
"""Outputs and targets (n, K) -> each one's negative log likelihood."""


def bernoulli(logits: Tensor, shares: Tensor) -> Tensor:
    return binary_cross_entropy_with_logits(logits, shares, reduction="none")


def gaussian(outputs: Tensor, values: Tensor) -> Tensor:
    return (outputs - values).square() / 2


@dataclass(frozen=True, eq=False)
class Regression:
    """Inputs are (n, p), and are standardised by `centre` and `scale`."""

    centre: Tensor
    scale: Tensor
    weights: list[Tensor]

    @classmethod
    def of(cls, x: Tensor, targets: Tensor, loss: Loss, counts: Tensor | float = 1.0) -> Self:
        """Each row of `targets` (n, K) is the mean of so many observations."""
        rng, (n, p), outputs = generator(0, x.device), x.shape, targets.shape[1]
        shapes = (p, WIDTH), (WIDTH, WIDTH), (WIDTH + p, outputs)
        weights = [
            torch.randn(shape, generator=rng) * size / shape[0] ** 0.5
            for shape, size in zip(shapes, (0.5, 1, 0), strict=True)
        ]
        weights += [torch.randn(WIDTH, generator=rng) / 2, torch.zeros(WIDTH), torch.zeros(outputs)]
        found = cls(x.float().mean(0), x.float().std(0, correction=0).clamp(min=0.05), weights)
        order, held = torch.randperm(n, generator=rng), n // HELD_OUT * (n >= 20 * HELD_OUT)
        x, targets, counts = x[order], targets[order], (torch.ones(n) * counts)[order]
        with torch.enable_grad():
            optimiser = torch.optim.LBFGS(
                [own.requires_grad_() for own in weights], 1, ITERATIONS, history_size=12, line_search_fn="strong_wolfe"
            )

            def misfit(rows: slice) -> Tensor:
                return counts[rows] @ loss(found(x[rows]), targets[rows].float()).sum(1)

            def closure() -> Tensor:
                optimiser.zero_grad()
                prior = RIDGE / 2 * sum(own.square().sum() for own in weights[:3])
                (value := (misfit(slice(held, None)) + prior) / counts.sum()).backward()
                return value

            best = torch.inf, 0, weights
            for turn in range(ROUNDS):
                optimiser.step(closure)
                if (score := float(misfit(slice(held or None)).detach())) < best[0]:
                    best = score, turn, [own.detach().clone() for own in weights]
                if turn >= best[1] + PATIENCE:
                    break
        return cls(found.centre, found.scale, best[2])

    def features(self, x: Tensor) -> Tensor:
        """What the outputs are linear in."""
        first, second, _, *biases = self.weights
        x = (x.float() - self.centre) / self.scale
        return torch.cat([silu(silu(x @ first + biases[0]) @ second + biases[1]), x], 1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.features(x) @ self.weights[2] + self.weights[5]
