"""Any loss, between clouds that are first squeezed into a box, so that heavy tails cannot rule it."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import Loss


class BoundedLoss(Loss):
    """Yang et al., eq. 10, with the map h(x) = a tanh(x / a)."""

    def __init__(self, data: Sequence[Tensor], a: float, inner: Callable[[Sequence[Tensor]], Loss]) -> None:
        super().__init__(data)
        self.a = a
        self.inner = inner(self._squeezed(data))

    def _squeezed(self, clouds: Sequence[Tensor]) -> list[Tensor]:
        return [self.a * (cloud / self.a).tanh() for cloud in clouds]

    def adapt(self, simulate: Callable[[int], list[Tensor]], rng: torch.Generator) -> None:
        self.inner.adapt(lambda batches: self._squeezed(simulate(batches)), rng)

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        return self.inner(self._squeezed(clouds), rng)
