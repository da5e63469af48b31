"""The squared sliced Wasserstein-2 distance: Yang et al., Appendix B."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from snapsde.losses.loss import Loss, batch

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
        normal = partial(torch.randn, self.projections, x.shape[1], generator=rng, device=x.device, dtype=x.dtype)
        y, directions = zip(*((batch(seen, x.shape[2], rng), normal()) for seen in self.data), strict=True)
        units = torch.nn.functional.normalize(torch.stack(directions), dim=2)
        return len(x) * sliced_wasserstein(x, torch.stack(y), units)
