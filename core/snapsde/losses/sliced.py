"""The squared sliced Wasserstein-2 distance: Yang et al., Appendix B."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import Loss

NUMPY_SORTS = True
"""On a CPU, where it is several times faster than PyTorch."""


def sliced_wasserstein(x: Tensor, y: Tensor, directions: Tensor) -> Tensor:
    """Eq. 25 between clouds (..., d, n), averaged over unit `directions` (..., m, d). Differentiable in x."""
    u, v = directions @ x, directions @ y.detach()
    if NUMPY_SORTS and u.device.type == "cpu":
        order = torch.from_numpy(u.detach().numpy().argsort())
        v.numpy().sort()
    else:
        order, v = u.argsort(), v.sort().values
    return (u - torch.empty_like(v).scatter_(-1, order, v)).square().mean()


class SlicedLoss(Loss):
    """On a fresh batch of data and fresh directions at each call."""

    def __init__(self, data: Sequence[Tensor], projections: int) -> None:
        super().__init__(data)
        self.projections = projections if len(data[0]) > 1 else 1  # In 1D, every direction gives the same value.

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        x = torch.stack(list(clouds))
        directions = torch.randn(len(x), self.projections, x.shape[1], generator=rng, device=x.device, dtype=x.dtype)
        directions = torch.nn.functional.normalize(directions, dim=2)
        return len(x) * sliced_wasserstein(x, self.batches(x.shape[2], rng), directions)
