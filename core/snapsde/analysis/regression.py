"""A smooth function through noisy values at scattered points: a small network, stopped early."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits, silu

from snapsde._accel.threads import whole_jobs
from snapsde.data.snapshots import Array
from snapsde.rng import generator

WIDTH = 24
MOST_STEPS, PATIENCE = 160, 30
"""Of L-BFGS. It stops after so many in which the points that it does not see have not gained."""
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
    def of(cls, x: Tensor, targets: Tensor, loss: Loss, counts: Tensor | float = 1.0) -> "Regression":
        """Each row of `targets` (n, K) is the mean of so many observations."""
        from scipy.optimize import minimize  # Slow to import.

        rng, (n, p), outputs = generator(0, x.device), x.shape, targets.shape[1]
        order, held = torch.randperm(n, generator=rng), n // HELD_OUT * (n >= 20 * HELD_OUT)
        x, targets, counts = x[order].float(), targets[order].float(), (torch.ones(n) * counts)[order]
        shapes = (p, WIDTH), (WIDTH, WIDTH), (WIDTH + p, outputs), (WIDTH,), (WIDTH,), (outputs,)
        sizes = 0.5 / p**0.5, 1 / WIDTH**0.5, 0, 0.5, 0, 0
        first = torch.cat(
            [size * torch.randn(math.prod(own), generator=rng) for own, size in zip(shapes, sizes, strict=True)]
        )
        centre, scale, tried = x.mean(0), x.std(0, correction=0).clamp(min=0.05), list[tuple[float, Tensor]]()

        def network(flat: Tensor) -> "Regression":
            parts = flat.split([*map(math.prod, shapes)])
            return cls(centre, scale, [part.view(shape) for part, shape in zip(parts, shapes, strict=True)])

        @torch.enable_grad()
        def objective(values: Array) -> tuple[float, Array]:
            found = network(flat := torch.tensor(values, dtype=torch.float32, requires_grad=True))
            each = counts * loss(found(x), targets).sum(1)
            value = (
                each[held:].sum() + RIDGE / 2 * sum(own.square().sum() for own in found.weights[:3])
            ) / counts.sum()
            tried.append((float(each[: held or None].detach().sum().nan_to_num(torch.inf)), flat.detach()))
            return float(value.detach()), torch.autograd.grad(value, flat)[0].double().numpy()

        def stop(values: Array) -> None:
            if len(tried) - np.argmin([score for score, _ in tried]) > PATIENCE:
                raise StopIteration

        options = {"maxfun": MOST_STEPS, "ftol": 0, "gtol": 1e-6}
        with whole_jobs():  # PyTorch's waiting threads would hold up SciPy's.
            minimize(objective, first.double().numpy(), jac=True, method="L-BFGS-B", callback=stop, options=options)
        return network(min(tried, key=lambda own: own[0])[1])

    def features(self, x: Tensor) -> Tensor:
        """What the outputs are linear in: `WIDTH` units, and then the inputs."""
        first, second, _, *biases = self.weights
        x = (x.float() - self.centre) / self.scale
        return torch.cat([silu(silu(x @ first + biases[0]) @ second + biases[1]), x], 1)

    def __call__(self, x: Tensor) -> Tensor:
        return self.features(x) @ self.weights[2] + self.weights[5]
