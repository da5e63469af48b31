"""The squared Wasserstein-2 distance between batches, by exact assignment."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import WeightedLoss, squared_distances


def wasserstein(x: Tensor, y: Tensor, power: int = 2) -> Tensor:
    """Between clouds (K, d, n) -> (K,), at the cost of the distance to that `power`, 1 or 2."""
    from scipy.optimize import linear_sum_assignment  # Slow to import.

    costs = (squared_distances(x, y).detach().nan_to_num().clamp(min=0) ** (power / 2)).cpu().numpy()
    partners = torch.stack([cloud[:, linear_sum_assignment(cost)[1]] for cloud, cost in zip(y, costs, strict=True)])
    return (x - partners).square().sum(1).clamp(min=1e-12).pow(power / 2).mean(1)


class WassersteinLoss(WeightedLoss):
    on_device = False

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        return wasserstein(torch.stack(list(clouds)), self.batches(clouds[0].shape[1], rng)) @ self.weights
