"""Where particles can be: between walls, round a circle, above zero, or on the whole numbers."""

import math
from dataclasses import dataclass
from functools import cached_property

from torch import Tensor


@dataclass(frozen=True, eq=False)
class Domain:
    """Each tensor is (d, 1), in the frame. Points are (..., d, n), or have only the first so many coordinates.

    Walls reflect at `low` and `high`, which may be infinite. A coordinate whose `period` is not 0 wraps round from its
    `seam`. No coordinate passes below its `floor`, where its noise vanishes. `lattice` is the spacing of a count, or 0.
    """

    low: Tensor
    high: Tensor
    seam: Tensor
    period: Tensor
    floor: Tensor
    lattice: Tensor

    @cached_property
    def walled(self) -> bool:
        return bool(self.low.isfinite().any() or self.high.isfinite().any())

    @cached_property
    def periodic(self) -> bool:
        return bool(self.period.any())

    @cached_property
    def floored(self) -> list[int]:
        return self.floor[:, 0].isfinite().nonzero()[:, 0].tolist()

    @cached_property
    def _box(self) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Whether there is a wall; one wall; the way in from it; and twice the width, which a half-line has ample."""
        below, width = self.low.isfinite(), (self.high - self.low).clamp(max=2.0**60)
        return (
            below | self.high.isfinite(),
            self.low.where(below, self.high).nan_to_num(0, 0, 0),
            2 * below - 1,
            2 * width,
        )

    def reflected(self, z: Tensor) -> Tensor:
        """Points that are beyond a wall, by their mirror images."""
        return self.mirror(z)[0] if self.walled else z

    def mirror(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Those, and -1 wherever the image is turned over."""
        walled, *rest = (part[: z.shape[-2]] for part in self._box)
        wall, inward, trip = (part.to(z) for part in rest)
        depth = (z - wall) * inward
        depth = depth - trip * (depth / trip).round()
        return (wall + inward * depth.abs()).where(walled, z), 1 - 2 * (walled & (depth < 0)).to(z)

    def nearest(self, difference: Tensor) -> Tensor:
        """The shortest way between two points."""
        if not self.periodic:
            return difference
        period = self.period[: difference.shape[-2]].to(difference)
        return difference - period * (difference / period.where(period > 0, math.inf)).round()

    def wrapped(self, z: Tensor) -> Tensor:
        if not self.periodic:
            return z
        seam, period = (part[: z.shape[-2]].to(z) for part in (self.seam, self.period))
        return z - period * ((z - seam) / period.where(period > 0, math.inf)).floor()
