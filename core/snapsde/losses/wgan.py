"""The Wasserstein-1 distance as a trained critic sees it (WGAN-GP): Yang et al., eqs. 8 and 9."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snapsde._accel import kernels
from snapsde._accel.kernels import product
from snapsde.losses.loss import Loss
from snapsde.model.network import LEAK, Architecture, Perceptron
from snapsde.optimize.adam import adam_state, restore_adam
from snapsde.optimize.optimizer import State

PENALTY = 0.1
BETAS = (0.5, 0.9)
RESIDUAL_ABOVE = 2
"""In more dimensions a critic has residual connections, as in the authors' code."""
CACHED = 2**16
"""Points × the width."""


class CriticLoss(Loss):
    """A critic for each snapshot or, given the snapshots' `times`, one critic that is told the time."""

    settings: tuple[str, ...] = ("critic_width", "depth", "critic_steps", "critic_rate", "seed")

    def __init__(
        self,
        data: Sequence[Tensor],
        critic_width: int,
        depth: int,
        critic_steps: int,
        critic_rate: float,
        seed: int,
        times: Sequence[float] | None = None,
    ) -> None:
        super().__init__(data)
        self.times = None if times is None else data[0].new_tensor(times[-len(data) :])[:, None, None]
        shape = Architecture(critic_width, depth, "leaky-relu", True, len(data[0]) > RESIDUAL_ABOVE)
        self.network, self.steps = Perceptron(len(data[0]) + (times is not None), shape, outputs=1), critic_steps
        rng = torch.Generator().manual_seed(seed)
        weights = [self.network.start(rng) for _ in range(len(data) if times is None else 1)]
        self.weights = torch.stack(weights).to(data[0])
        self.optimiser = torch.optim.Adam([self.weights], critic_rate, BETAS, fused=True, capturable=data[0].is_cuda)

    def _inputs(self, z: Tensor) -> Tensor:
        return z if self.times is None else torch.cat([z, self.times.expand(-1, 1, z.shape[-1])], 1)

    def score(self, weights: Tensor, z: Tensor) -> Tensor:
        """Clouds (snapshots, d, n) -> (snapshots, n)."""
        return self.network.bind(weights.expand(len(z), -1), {})(self._inputs(z), z.new_zeros(()))[:, 0]

    def gradient(self, made: Tensor, seen: Tensor, between: Tensor) -> Tensor:
        """Of eq. 8 by the weights, from clouds (snapshots, d, n). A CPU's cache holds one snapshot's at a time."""
        points = self._inputs(torch.cat([made, seen, between], 2)).mT.contiguous()
        large = kernels.tuned(points) and points.shape[1] * self.network.architecture.width > CACHED
        parts = (each.split(1 if large else len(made)) for each in (self.weights.expand(len(made), -1), points))
        return torch.cat([*map(self._gradient, *parts)]).sum_to_size(self.weights.shape)

    def _gradient(self, weights: Tensor, points: Tensor) -> Tensor:
        """From the made, the seen and those between, (snapshots, 3 n, inputs).

        The critic is piecewise linear. So the penalty's gradient needs no second derivatives: it is that of the
        critic's slope along a fixed direction, which passes through the layers as an input does, less the biases.
        """
        count, d, n, residual = len(points), len(self.data[0]), points.shape[1] // 3, self.network.architecture.residual
        *hidden, (_, last) = self.network.layers(weights)
        inputs, outputs = [points], []
        for layer, (bias, weight) in enumerate(hidden):
            outputs.append(torch.nn.functional.leaky_relu_(product(inputs[-1], weight.mT, bias.mT), LEAK))
            inputs.append(inputs[-1] + outputs[-1] if layer and residual else outputs[-1])

        # The scores of made points count as 1/n, those of seen points as -1/n, and the slope is taken at the rest.
        signs = torch.cat([points.new_full((count, n, 1), sign) for sign in (1 / n, -1 / n, 1)], 1)
        pull, pulls = signs * last, list[Tensor]()
        for layer in reversed(range(len(hidden))):
            pulls.insert(0, _gate(pull, outputs[layer]))
            if layer:
                pull = product(pulls[0], hidden[layer][1], pull if residual else None)
        slope = product(pulls[0][:, 2 * n :], hidden[0][1])
        slope[..., d:].zero_()
        along = slope * (2 * PENALTY / n) * (1 - 1 / slope.norm(dim=2, keepdim=True).clamp(min=1e-6))

        blocks = []
        for layer, (_, weight) in enumerate(hidden):
            change = _gate(product(along, weight.mT), outputs[layer][:, 2 * n :])
            inputs[layer][:, 2 * n :], along = along, along + change if layer and residual else change
            blocks += [torch.cat([pulls[layer][:, : 2 * n].sum(1)[..., None], _outer(pulls[layer], inputs[layer])], 2)]
        inputs[-1][:, 2 * n :] = along
        blocks += [torch.nn.functional.pad(_outer(signs, inputs[-1]), (1, 0))]
        return torch.cat([block.flatten(1) for block in blocks], 1)

    @torch.no_grad()
    def adapt(self, simulate: Callable[[int], list[Tensor]], rng: torch.Generator) -> None:
        made = torch.stack(simulate(self.steps)).nan_to_num()
        seen = self.batches(made.shape[-1], rng)
        share = torch.rand(made[:, :1].shape, generator=rng, device=made.device, dtype=made.dtype)
        for clouds in zip(*(z.chunk(self.steps, -1) for z in (made, seen, made.lerp(seen, share))), strict=True):
            self.weights.grad = self.gradient(*clouds)
            self.optimiser.step()

    def state(self) -> State:
        return adam_state(self.optimiser)

    def restore(self, state: State) -> None:
        restore_adam(self.optimiser, state)

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        seen, made = self.batches(clouds[0].shape[1], rng), torch.stack(list(clouds))
        return (self.score(self.weights, seen) - self.score(self.weights, made)).mean(1).sum()


class ConditionalCriticLoss(CriticLoss):
    settings = (*CriticLoss.settings, "times")


def _gate(values: Tensor, output: Tensor) -> Tensor:
    """`values` times the slope of the leaky ReLU that gave `output`."""
    return torch.ops.aten.leaky_relu_backward(values, output, LEAK, True)


def _outer(a: Tensor, b: Tensor) -> Tensor:
    """aᵀ b for (K, n, i) and (K, n, j). It sums in parts, because one long, thin product leaves a GPU idle."""
    if kernels.tuned(a):
        return product(a.mT, b)
    parts = math.gcd(a.shape[1], 24)
    return (a.unflatten(1, (parts, -1)).mT @ b.unflatten(1, (parts, -1))).sum(1)
