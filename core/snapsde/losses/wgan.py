"""The Wasserstein-1 distance as a trained critic sees it (WGAN-GP): Yang et al., eqs. 8 and 9."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import Loss
from snapsde.model.network import Architecture, Perceptron

PENALTY = 0.1
BETAS = (0.5, 0.9)


class CriticLoss(Loss):
    """A critic for each snapshot or, given the snapshots' `times`, one critic that is told the time."""

    def __init__(
        self,
        data: Sequence[Tensor],
        times: Sequence[float] | None,
        architecture: Architecture,
        steps: int,
        learning_rate: float,
        seed: int,
    ) -> None:
        super().__init__(data)
        self.times, self.steps = None if times is None else data[0].new_tensor(times)[:, None, None], steps
        self.network = Perceptron(len(data[0]) + (times is not None), architecture, outputs=1)
        rng = torch.Generator().manual_seed(seed)
        weights = [self.network.start(rng) for _ in range(len(data) if times is None else 1)]
        self.weights = torch.stack(weights).to(data[0]).requires_grad_()
        self.optimiser = torch.optim.Adam([self.weights], learning_rate, BETAS, fused=True)

    def _score(self, weights: Tensor, z: Tensor) -> Tensor:
        """Clouds (snapshots, d, n) -> (snapshots, n)."""
        if self.times is not None:
            z = torch.cat([z, self.times.expand(-1, 1, z.shape[-1])], 1)
        return self.network.bind(weights.expand(len(z), -1), z.dtype)(z, z.new_zeros(()))[:, 0]

    def _gap(self, weights: Tensor, made: Tensor, seen: Tensor) -> Tensor:
        return (self._score(weights, seen).mean(1) - self._score(weights, made).mean(1)).sum()

    def adapt(self, simulate: Callable[[int], list[Tensor]], rng: torch.Generator) -> None:
        with torch.no_grad():
            clouds = torch.stack(simulate(self.steps)).nan_to_num()
        for made in clouds.chunk(self.steps, -1):
            seen = self.batches(made.shape[-1], rng)
            share = torch.rand(made[:, :1].shape, generator=rng, device=made.device, dtype=made.dtype)
            between = made.lerp(seen, share).requires_grad_()
            (slope,) = torch.autograd.grad(self._score(self.weights, between).sum(), between, create_graph=True)
            excess = ((slope.square().sum(1) + 1e-12).sqrt() - 1).square().mean(1).sum()
            self.optimiser.zero_grad()
            (PENALTY * excess - self._gap(self.weights, made, seen)).backward()
            self.optimiser.step()

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        return self._gap(self.weights.detach(), torch.stack(list(clouds)), self.batches(clouds[0].shape[1], rng))
