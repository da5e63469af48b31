"""What a problem provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from snapsde.model.sde import SDE
from snapsde.snapshots import Array, Snapshots, unnamed

MAX_VALUES = 10**9
"""Points × coordinates in one snapshot."""


@dataclass(frozen=True)
class Problem(ABC):
    """A true equation in `dim` dimensions, whose particles set out at time `t0`."""

    dim: int
    t0 = 0.0

    @property
    def columns(self) -> tuple[str, ...]:
        return unnamed(self.dim)

    @property
    def most_points(self) -> int:
        return MAX_VALUES // self.dim

    @abstractmethod
    def observe(self, n: int, seed: int) -> Snapshots:
        """Snapshots of n points each."""

    @abstractmethod
    def drift(self, x: Array) -> Array:
        """(n, d) -> (n, d)."""

    @abstractmethod
    def diffusion(self) -> Array:
        """G, (d, d)."""

    @abstractmethod
    def parameters(self, sde: SDE) -> dict[str, float]:
        """The true values of those named parameters of `sde` that have one."""
