"""What Adam needs of a distance between clouds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.optimize.optimizer import State


class Loss(ABC):
    """Yang et al., eq. 7: a sum over the snapshots in `data`, which are clouds (d, n) of equal points in the frame."""

    settings: tuple[str, ...] = ()
    """What its constructor takes after the data: fields of the method, the snapshots' `times`, or a `seed`."""
    unit = 1.0
    """About the loss of a cloud that is off by its own size."""
    on_device = True
    """Whether a GPU can compute it without waiting for the CPU."""
    pairwise = False
    """Whether it holds a matrix of the batch squared for each snapshot."""
    debiased = False
    """Whether it sets a batch's distance to itself against that to the data."""
    bound: float | None = None
    _weighted: Sequence[Particles] = ()

    def __init__(self, data: Sequence[Tensor]) -> None:
        self.data = data

    @classmethod
    def of(cls, seen: Sequence[Particles], bound: float | None, settings: dict[str, Any]) -> Self:
        """With a `bound`, it sees every cloud through the map of eq. 10, so that heavy tails cannot rule it."""
        seen = [cloud.moved(_squeezed(cloud.x, bound)) for cloud in seen]
        loss = cls([cloud.resampled for cloud in seen], **{name: settings[name] for name in cls.settings})
        loss.bound, loss._weighted = bound, seen if any(cloud.log_weight is not None for cloud in seen) else ()
        return loss

    @abstractmethod
    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        """From a simulated cloud (d, batch) for each snapshot. Differentiable in those."""

    def between(self, simulate: Callable[[int], list[Particles]], rng: torch.Generator) -> Tensor:
        """For one step. `simulate(k)` gives k batches. In a window, their resampling is the mask of eq. 12."""

        def plain(batches: int) -> list[Tensor]:
            return [_squeezed(cloud.resampled, self.bound) for cloud in simulate(batches)]

        self.adapt(plain, rng)
        return self(plain(1), rng)

    def adapt(self, simulate: Callable[[int], list[Tensor]], rng: torch.Generator) -> None:  # noqa: B027
        """Runs before each step, for a loss that learns. `simulate(k)` gives clouds of k batches."""

    def state(self) -> State:
        """What `adapt` has changed, for a checkpoint."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027
        """Takes up a `state` that was saved. Its tensors are on the CPU."""

    def batch(self, k: int, n: int, rng: torch.Generator) -> Tensor:
        """n random points of snapshot k, by their weights. They are drawn with replacement, unless n is all of it."""
        seen = self._weighted[k] if self._weighted else Particles(self.data[k])
        return seen.draw(n, rng, replace=n != seen.count)

    def batches(self, n: int, rng: torch.Generator) -> Tensor:
        """Of each snapshot, (snapshots, d, n)."""
        return torch.stack([self.batch(k, n, rng) for k in range(len(self.data))])


class WeightedLoss(Loss):
    """One whose snapshots count by their `weights`: Hathcock et al., eq. 4."""

    settings, pairwise = ("weights",), True

    def __init__(self, data: Sequence[Tensor], weights: Sequence[float] | None = None) -> None:
        super().__init__(data)
        self.weights = data[0].new_tensor(weights[-len(data) :] if weights else [1] * len(data))


def _squeezed(cloud: Tensor, bound: float | None) -> Tensor:
    return cloud if bound is None else bound * (cloud / bound).tanh()


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """Between clouds (K, d, n) and (K, d, m) -> (K, n, m)."""
    return torch.baddbmm(x.square().sum(1)[..., None] + y.square().sum(1)[:, None], x.mT, y, alpha=-2)
