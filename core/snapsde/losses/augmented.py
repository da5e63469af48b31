"""Any loss, between clouds that are first changed: Yang et al., section 3.3."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import Loss, State


def squeezed(a: float, cloud: Tensor) -> Tensor:
    """Eq. 10's map h(x) = a tanh(x / a), after which heavy tails cannot rule a loss."""
    return a * (cloud / a).tanh()


def masked(cloud: Tensor) -> Tensor:
    """Eq. 12: (d + 1, n) -> (d, n). The points whose weight, the last row, is positive are repeated to fill it."""
    hidden, n = cloud[-1] <= 0, cloud.shape[1]
    turn = torch.arange(n, device=cloud.device) % (n - hidden.sum()).clamp(min=1)
    return cloud[:-1].index_select(1, hidden.int().argsort(stable=True)[turn])


class AugmentedLoss(Loss):
    """`inner`, whose data have had `change` already, on simulated clouds that are changed likewise."""

    def __init__(self, inner: Loss, change: Callable[[Tensor], Tensor]) -> None:
        super().__init__(inner.data)
        self.inner, self.change, self.on_device = inner, change, inner.on_device

    def adapt(self, simulate: Callable[[int], list[Tensor]], rng: torch.Generator) -> None:
        self.inner.adapt(lambda batches: [*map(self.change, simulate(batches))], rng)

    def state(self) -> State:
        return self.inner.state()

    def restore(self, state: State) -> None:
        self.inner.restore(state)

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        return self.inner([*map(self.change, clouds)], rng)
