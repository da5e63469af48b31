"""What Adam needs of a distance between clouds."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snapsde.model.initial import resample

State = dict[str, Tensor]


class Loss(ABC):
    """Yang et al., eq. 7: a sum over the snapshots in `data`, which are clouds (d, n) in the frame."""

    unit = 1.0
    """About the loss of a cloud that is off by its own size."""
    on_device = True
    """Whether a GPU can compute it without waiting for the CPU."""

    def __init__(self, data: Sequence[Tensor]) -> None:
        self.data = data

    @abstractmethod
    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        """From a simulated cloud (d, batch) for each snapshot. Differentiable in those."""

    def adapt(self, simulate: Callable[[int], list[Tensor]], rng: torch.Generator) -> None:  # noqa: B027
        """Runs before each step, for a loss that learns. `simulate(k)` gives clouds of k batches."""

    def state(self) -> State:
        """What `adapt` has changed, for a checkpoint."""
        return {}

    def restore(self, state: State) -> None:  # noqa: B027
        """Takes up a `state` that was saved. Its tensors are on the CPU."""

    def batches(self, n: int, rng: torch.Generator) -> Tensor:
        """n random points of each snapshot, (snapshots, d, n)."""
        return torch.stack([batch(seen, n, rng) for seen in self.data])


class WeightedLoss(Loss):
    """One whose snapshots count by their `weights`: Hathcock et al., eq. 4."""

    def __init__(self, data: Sequence[Tensor], weights: Sequence[float] | None = None) -> None:
        super().__init__(data)
        self.weights = data[0].new_tensor(weights or [1] * len(data))


def adam_state(optimiser: torch.optim.Adam) -> State:
    """Of an optimiser of one tensor, with that tensor."""
    (weights,) = optimiser.param_groups[0]["params"]
    return {"weights": weights.detach(), **optimiser.state.get(weights, {})}


def restore_adam(optimiser: torch.optim.Adam, state: State) -> None:
    (weights,) = optimiser.param_groups[0]["params"]
    weights.detach().copy_(state["weights"])
    optimiser.state[weights] = {name: value.to(weights.device) for name, value in state.items() if name != "weights"}


def batch(seen: Tensor, n: int, rng: torch.Generator) -> Tensor:
    """Drawn with replacement, unless n is the whole snapshot."""
    if n == seen.shape[1]:
        return resample(seen, n, rng)
    return seen.gather(1, torch.randint(seen.shape[1], (n,), generator=rng, device=seen.device).expand(len(seen), n))


def squared_distances(x: Tensor, y: Tensor) -> Tensor:
    """Between clouds (K, d, n) and (K, d, m) -> (K, n, m)."""
    return torch.baddbmm(x.square().sum(1)[..., None] + y.square().sum(1)[:, None], x.mT, y, alpha=-2)
