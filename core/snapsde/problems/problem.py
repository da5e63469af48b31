"""What a problem provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import ClassVar

import numpy as np

from snapsde.data.snapshots import MAX_DIMENSION, Array, Snapshots, unnamed
from snapsde.errors import InputError
from snapsde.model.noise import band_entries
from snapsde.model.sde import SDE

MAX_VALUES = 10**9
"""Points × coordinates in one snapshot."""
CHUNK = 2**15


@dataclass(frozen=True)
class Problem(ABC):
    """A true equation in `dim` dimensions, whose particles set out at time `t0` and are seen at `times`.

    `model` is the form in which its parameters are sought, and `step` is the time step of its data.
    """

    dim: int
    dims: ClassVar[range] = range(1, MAX_DIMENSION + 1)
    usual_dim: ClassVar[int] = 2
    t0: ClassVar[float] = 0.0
    times: ClassVar[tuple[float, ...]]
    model: ClassVar[SDE]
    step: ClassVar[float] = 0.0025
    separable: ClassVar[bool] = True
    """Whether each coordinate's drift depends on that coordinate alone."""
    measurement_noise: ClassVar[float] = 0.0
    density_times: ClassVar[tuple[float, ...]] = ()
    """When, in 1D, a fit's density is compared with the true one."""

    @property
    def columns(self) -> tuple[str, ...]:
        return unnamed(self.dim)

    @property
    def most_points(self) -> int:
        return MAX_VALUES // self.dim

    @abstractmethod
    def start(self, n: int, rng: np.random.Generator) -> Array:
        """Points (n, d) at `t0`."""

    @abstractmethod
    def drift(self, x: Array) -> Array:
        """(n, d) -> (n, d)."""

    def drift_parameters(self) -> dict[str, float]:
        """Their true values in `model`."""
        return {}

    def diffusion(self) -> Array:
        """G, (d, d), if it is constant."""
        return np.eye(self.dim)

    def noise(self, x: Array) -> Array:
        """G at points (n, d) -> (n, d, d)."""
        return np.broadcast_to(self.diffusion(), (*x.shape, self.dim))

    def known_diffusion(self) -> str:
        """G in numbers, for a method that must be given it."""
        return str(self.diffusion().round(12).tolist())

    def parameters(self, sde: SDE) -> dict[str, float]:
        """The true values of those named parameters of `sde` that have one."""
        found = (self.drift_parameters() if sde.drift == self.model.drift else {}) | self._noise_parameters(sde)
        name = sde.measurement_noise
        return found | ({name: self.measurement_noise} if isinstance(name, str) and name.isidentifier() else {})

    def aliases(self, values: Mapping[str, float]) -> dict[str, str]:
        """The true parameter that each fitted one stands for, where a symmetry of the model lets them trade places."""
        return {}

    def relabel(self, values: Mapping[str, float]) -> dict[str, float]:
        aliases = self.aliases(values)
        return {name: values[aliases.get(name, name)] for name in values}

    def _noise_parameters(self, sde: SDE) -> dict[str, float]:
        """`parameters`, for a built-in diffusion that can be the true one."""
        g = self.diffusion()
        band = {"auto": 0, "diagonal": 0, "bidiagonal": 1, "full": self.dim}.get(str(sde.diffusion))
        if sde.diffusion == "scalar" and (g == g[0, 0] * np.eye(self.dim)).all():
            return {"sigma": float(g[0, 0])}
        if band is None or np.tril(g, -band - 1).any():
            return {}
        return {name: float(g[entry]) for name, entry in band_entries(self.columns, band).items()}

    def observe(self, n: int, seed: int, same_particles: bool = False) -> Snapshots:
        """Snapshots of n particles each: fresh ones, or the same ones in the same order."""
        rng = np.random.default_rng([seed, n, self.dim])
        clouds = self.follow(n, self.times, rng) if same_particles else self.fresh(n, rng)
        return Snapshots(self.times, [self.measure(cloud, rng) for cloud in clouds])

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        """What is recorded of some particles."""
        return cloud

    def fresh(self, n: int, rng: np.random.Generator) -> list[Array]:
        return [self.follow(n, [t], rng)[0] for t in self.times]

    def follow(self, n: int, times: Sequence[float], rng: np.random.Generator) -> list[Array]:
        """n particles at each of `times`, by Heun's scheme. It shares no code with the stepper that fits use."""
        clouds = np.empty((len(times), n, self.dim), np.float32)
        for part in np.array_split(clouds, 1 + n * self.dim // CHUNK, axis=1):
            x: Array = self.start(part.shape[1], rng).astype(np.float32)
            for cloud, (begin, end) in zip(part, pairwise([self.t0, *times]), strict=True):
                for _ in range(count := max(math.ceil((end - begin) / self.step - 1e-9), end > begin)):
                    x = self.advance(x, (end - begin) / count, rng)
                cloud[:] = x
        return list(clouds)

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        kicked = x + rng.standard_normal(x.shape, np.float32) @ (h**0.5 * self.diffusion().T).astype(np.float32)
        slope = self.drift(x)
        return kicked + h / 2 * (slope + self.drift(kicked + h * slope))


def followed(data: Snapshots, missing: float, seed: int) -> Snapshots:
    """Snapshots whose rows are in line, with each detection missed at that rate, and the rest labelled."""
    if not missing:
        return Snapshots(data.times, data.clouds, data.columns, labelled=True)
    rng = np.random.default_rng([seed, *data.counts])
    ids = [np.flatnonzero(rng.random(count) >= missing) for count in data.counts]
    return Snapshots(
        data.times, [cloud[own] for cloud, own in zip(data.clouds, ids, strict=True)], data.columns, ids=ids
    )


def missed_share(value: object) -> float:
    if not isinstance(value, Real) or not 0 <= float(value) < 1:
        raise InputError(f"missing must be a share from 0 to below 1, not {value!r}.")
    return float(value)
