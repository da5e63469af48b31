"""The squared sliced Wasserstein-2 distance: Yang et al., Appendix B."""

from collections.abc import Sequence

import torch
from torch import Tensor


def sliced_wasserstein(x: Tensor, y: Tensor, directions: Tensor) -> Tensor:
    """Eq. 25 between clouds (d, n) of equal size, averaged over unit `directions` (m, d). Differentiable in x."""
    u, v = directions @ x, directions @ y.detach()
    if u.device.type == "cpu":  # NumPy sorts several times faster there.
        order = torch.from_numpy(u.detach().numpy().argsort())
        v.numpy().sort()
    else:
        order, v = u.argsort(), v.sort().values
    return (u - torch.empty_like(v).scatter_(1, order, v)).square().mean()


class SlicedLoss:
    """Eq. 7: the sum over snapshots, on a fresh batch of data and fresh directions at each call."""

    unit = 1.0

    def __init__(self, data: Sequence[Tensor], projections: int) -> None:
        self.data = data
        self.projections = projections if len(data[0]) > 1 else 1  # In 1D, every direction gives the same value.

    def __call__(self, clouds: Sequence[Tensor], rng: torch.Generator) -> Tensor:
        terms = []
        for x, seen in zip(clouds, self.data, strict=True):
            rows = torch.randint(seen.shape[1], x.shape[1:], generator=rng, device=x.device)
            directions = torch.randn(self.projections, len(x), generator=rng, device=x.device, dtype=x.dtype)
            terms.append(sliced_wasserstein(x, seen[:, rows], torch.nn.functional.normalize(directions)))
        return torch.stack(terms).sum()
