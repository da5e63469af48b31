"""The squared sliced Wasserstein-2 distance: Yang et al., Appendix B."""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.losses.loss import Loss, batch


def sliced_wasserstein(x: Tensor, y: Tensor, directions: Tensor) -> Tensor:
    """Eq. 25 between clouds (d, n) of equal size, averaged over unit `directions` (m, d). Differentiable in x."""
    u, v = directions @ x, directions @ y.detach()
    if u.device.type == "cpu":  # NumPy sorts several times faster there.
        order = torch.from_numpy(u.detach().numpy().argsort())
        v.numpy().sort()
    else:
        order, v = u.argsort(), v.sort().values
    return (u - torch.empty_like(v).scatter_(1, order, v)).square().mean()


class SlicedLoss(Loss):
    """On a fresh batch of data and fresh directions at each call."""

    def __init__(self, data: Sequence[Tensor], projections: int) -> None:
        super().__init__(data)
        self.projections = projections if len(data[0]) > 1 else 1  # In 1D, every direction gives the same value.

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        terms = []
        for x, seen in zip(clouds, self.data, strict=True):
            y = batch(seen, x.shape[1], rng)
            directions = torch.randn(self.projections, len(x), generator=rng, device=x.device, dtype=x.dtype)
            terms.append(sliced_wasserstein(x, y, torch.nn.functional.normalize(directions)))
        return torch.stack(terms).sum()
