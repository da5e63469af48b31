"""Experiments as people run them: doses, hidden proteins, counts, walls, interactions and blurred tracks."""

import math
from abc import abstractmethod
from typing import ClassVar

import numpy as np

from snapsde.data.conditions import Covariates
from snapsde.data.snapshots import Array, Snapshots
from snapsde.errors import InputError
from snapsde.model.sde import SDE
from snapsde.problems.problem import Problem


class Designed(Problem):
    """It is scored by the `truth` of its model's parameters. It is seen at `times` under each of its `conditions`."""

    dims, step = range(1, 2), 0.01
    names: ClassVar[tuple[str, ...]] = ("x",)
    truth: ClassVar[dict[str, float]]
    particles: ClassVar[str] = "fresh"
    conditions: ClassVar[tuple[Covariates, ...]] = ()
    """One for each of the `times`, which then need not rise."""

    @property
    def columns(self) -> tuple[str, ...]:
        return self.names

    def parameters(self, sde: SDE) -> dict[str, float]:
        return self.truth if (sde.drift, sde.diffusion) == (self.model.drift, self.model.diffusion) else {}

    def drift(self, x: Array) -> Array:
        """Of a whole population, hidden coordinates and all."""
        return np.zeros_like(x)

    def diffusion(self) -> Array:
        return self.truth["s"] * np.eye(self.dim)

    def snapshot(self, n: int, k: int, rng: np.random.Generator) -> Array:
        """Number k, of a fresh population. All of it is stepped together, since its particles may interact."""
        x, count = self.start(n, rng), math.ceil(self.times[k] / self.step - 1e-9)
        for _ in range(count):
            x = self.advance(x, self.times[k] / count, rng)
        return self.measure(x, rng)

    def observe(self, n: int, seed: int, same_particles: bool = False) -> Snapshots:
        if same_particles:
            raise InputError("This problem has different particles at each time.")
        rng = np.random.default_rng([seed, n])
        clouds = [self.snapshot(n, k, rng) for k in range(len(self.times))]
        return Snapshots(self.times, clouds, self.columns, conditions=self.conditions or None)


class Relaxing(Designed):
    """Each condition relaxes to a level of its own, from a Gaussian. The snapshots are exact, and differ in size."""

    @abstractmethod
    def course(self, condition: Covariates) -> tuple[float, float, float]:
        """The mean at the start, the rate, and the level."""

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(0, 0.3, (n, 1))

    def snapshot(self, n: int, k: int, rng: np.random.Generator) -> Array:
        (first, rate, level), n = self.course(self.conditions[k]), n * (4 - k % 3) // 4 + 3
        decay = math.exp(-rate * self.times[k])
        spread = self.truth["s"] * math.sqrt((1 - decay**2) / (2 * rate))
        return level + (first + self.start(n, rng) - level) * decay + rng.normal(0, spread, (n, 1))


class Doses(Relaxing):
    """Four doses, which share an untreated start and have different times."""

    times = (0.0, 1.0, 3.0, 0.5, 1.0, 2.0, 4.0, 0.5, 1.5, 4.0, 1.0, 3.0)
    conditions = tuple({"dose": dose} for dose in (0, 0.3, 0.3, 1, 1, 1, 1, 3, 3, 3, 10, 10))
    model, truth = SDE("k*(V*dose/(K + dose) - x)", "s"), {"k": 0.7, "V": 4.0, "K": 1.0, "s": 0.4}

    def course(self, condition: Covariates) -> tuple[float, float, float]:
        return 0, 0.7, 4 * (dose := float(condition["dose"])) / (1 + dose)


class Genotypes(Relaxing):
    """Two strains with starts of their own, which differ in their rate."""

    times = (0.0, 0.5, 1.5, 3.0, 0.0, 1.0, 2.5)
    conditions = tuple({"strain": name} for name in ["control"] * 4 + ["mutant"] * 3)
    model = SDE("k*(m - x)", "s", vary="k")
    truth = {"k[control]": 1.0, "k[mutant]": 0.6, "k[mutant] - k[control]": -0.4, "m": 2.0, "s": 0.5}  # noqa: RUF012

    def course(self, condition: Covariates) -> tuple[float, float, float]:
        return (0, 1.0, 2) if condition["strain"] == "control" else (4, 0.6, 2)


class Repressilator(Designed):
    """Three genes, each repressed by the protein of the one before (Elowitz and Leibler, 2000). Only mRNA is seen."""

    dims, names, times = range(3, 4), ("m1", "m2", "m3"), (0.0, 1.0, 2.0, 3.0, 4.5, 6.0, 8.0)
    model = SDE(
        "a/(1 + p3^n) - g*m1; a/(1 + p1^n) - g*m2; a/(1 + p2^n) - g*m3; b*m1 - d*p1; b*m2 - d*p2; b*m3 - d*p3",
        "s; s; s; 0; 0; 0",
        hidden="p1=0.05,p2=0.05,p3=0.05",
    )
    truth = {"a": 8.0, "n": 2.5, "g": 1.0, "b": 0.8, "d": 0.6, "s": 0.15}  # noqa: RUF012
    step = 0.0025

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return np.c_[rng.normal([1, 1.5, 3], 0.2, (n, 3)), np.full((n, 3), 0.05)]

    def drift(self, x: Array) -> Array:
        return np.c_[8 / (1 + x[:, [5, 3, 4]].clip(0) ** 2.5) - x[:, :3], 0.8 * x[:, :3] - 0.6 * x[:, 3:]]

    def diffusion(self) -> Array:
        return np.diag([0.15] * 3 + [0] * 3)

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return cloud[:, :3]


class BirthDeath(Designed):
    """Molecules that are made at the rate k and each decay at the rate g, by Gillespie's method."""

    times: ClassVar[tuple[float, ...]] = (0.0, 0.3, 0.7, 1.5, 3.0)
    first = 0.5
    model, truth = SDE("k - g*x", "sqrt(k + g*x)"), {"k": 3.0, "g": 1.0}

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.poisson(self.first, (n, 1)).astype(float)

    def snapshot(self, n: int, k: int, rng: np.random.Generator) -> Array:
        x, clock, birth = self.start(n, rng)[:, 0], np.zeros(n), self.truth["k"]
        while (clock <= self.times[k]).any():
            total = birth + self.truth["g"] * x
            clock += rng.exponential(1 / total)
            x += (clock <= self.times[k]) * np.where(rng.random(n) * total < birth, 1, -1)
        return x[:, None]


class RareTranscripts(BirthDeath):
    """They decay to a mean of 0.25."""

    times, first, truth = (0.0, 0.5, 1.0, 2.0, 4.0, 6.0), 1.5, {"k": 0.25, "g": 1.0}


class NonNegative(Designed):
    """Square-root noise so strong that the level reaches zero (Feller, 1951). Its data are exact."""

    times, step = (0.0, 0.3, 0.8, 1.5, 3.0), math.inf
    first: ClassVar[float] = 2.0
    model, truth = SDE("k - g*x", "s*sqrt(x)"), {"k": 0.2, "g": 1.0, "s": 1.0}

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.gamma(16, self.first / 16, (n, 1))

    def snapshot(self, n: int, k: int, rng: np.random.Generator) -> Array:
        (birth, decay, s), x, t = self.truth.values(), self.start(n, rng), self.times[k]
        unit = s**2 * -math.expm1(-decay * t) / (4 * decay)
        later = unit * rng.noncentral_chisquare(4 * birth / s**2, x * math.exp(-decay * t) / unit) if t else x
        return self.measure(later, rng)


class SampledCounts(NonNegative):
    """Such a level, of which only a Poisson count is seen."""

    first, truth = 1.0, {"k": 4.0, "g": 1.0, "s": 1.2}
    model = SDE("k - g*x", "s*sqrt(x)", measurement_noise="poisson")

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return rng.poisson(cloud).astype(float)


class Rotor(Designed):
    """An angle that turns unevenly (Adler, 1946)."""

    names, times = ("theta",), (0.0, 1.0, 2.0, 3.5, 5.0)
    model = SDE("w - a*sin(theta)", "s", periodic="theta=0:2*pi")
    truth = {"w": 1.5, "a": 0.6, "s": 0.2}  # noqa: RUF012

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(4.5, 0.3, (n, 1))

    def drift(self, x: Array) -> Array:
        return 1.5 - 0.6 * np.sin(x)

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return cloud % (2 * math.pi)


class Box(Designed):
    """A steady drift between reflecting walls. A step is pushed back by how far its Brownian bridge went beyond one."""

    times, step = (0.0, 0.5, 1.2, 2.5, 4.0), 0.02
    model, truth = SDE("v", "s", walls="x=0:1"), {"v": 0.1, "s": 0.25}

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.beta(6, 14, (n, 1))

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        move = rng.normal(0.1 * h, 0.25 * h**0.5, x.shape)
        reach = np.sqrt(move**2 + 2 * 0.25**2 * h * rng.exponential(size=x.shape))
        return x + move + (-x - (move - reach) / 2).clip(0) - (x + (move + reach) / 2 - 1).clip(0)


class MeanField(Designed):
    """Each particle is drawn to the mean of its own population."""

    times = (0.0, 0.3, 0.8, 1.5, 3.0)
    model, truth = SDE("-k*x - c*(x - mean(x))", "s"), {"k": 0.3, "c": 1.0, "s": 0.5}

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(2, 1, (n, 1))

    def drift(self, x: Array) -> Array:
        return -0.3 * x - (x - x.mean(0))


class Repulsion(Designed):
    """Particles in a trap, which push each other apart at short range. Every pair is summed."""

    dims, names, times, step = range(2, 3), ("x", "y"), (0.0, 0.2, 0.5, 1.2), 0.025
    most_points = 20_000
    model = SDE("-k*x; -k*y", "s", pair_potential="A*exp(-(r/w)^2/2)")
    truth = {"k": 1.0, "s": 0.3, "A": 2.0, "w": 0.3}  # noqa: RUF012

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal([1.0, 0.5], 0.15, (n, 2)) + rng.choice([0, 1], (n, 1)) * [-0.6, 0.5]

    def drift(self, x: Array) -> Array:
        squares = (u := (x / 0.3).astype(np.float32)).dot(u.T)
        kernel = np.exp((squares - (own := squares.diagonal() / 2)[:, None] - own).clip(-60))
        return np.array(-x + 2.0 / 0.3 * (u * kernel.mean(1, keepdims=True) - kernel @ u / len(x)))


class BlurredTracks(Designed):
    """Tracks of 30 frames in a weak trap. Each position has an error of 0.3, and a tenth are missed."""

    dims, names, times = range(2, 3), ("x", "y"), tuple(map(float, range(30)))
    particles = "labelled"
    model, truth = SDE("-k*x; -k*y", "s", measurement_noise="e"), {"k": 0.02, "s": 0.5, "e": 0.3}

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(0, 2.5, (n, 2))

    def observe(self, n: int, seed: int, same_particles: bool = False) -> Snapshots:
        rng, clouds, ids, decay = np.random.default_rng([seed, n]), [], [], math.exp(-0.02)
        x = self.start(n, rng)
        for _ in self.times:
            ids.append(np.flatnonzero(rng.random(n) > 0.1))
            clouds.append(rng.normal(x, 0.3)[ids[-1]])
            x = rng.normal(decay * x, 2.5 * math.sqrt(1 - decay**2))
        return Snapshots(self.times, clouds, self.names, ids=ids)


EXPERIMENTS: dict[str, type[Problem]] = {
    "doses": Doses,
    "genotypes": Genotypes,
    "repressilator": Repressilator,
    "birth-death": BirthDeath,
    "rare-transcripts": RareTranscripts,
    "sampled-counts": SampledCounts,
    "non-negative": NonNegative,
    "rotor": Rotor,
    "box": Box,
    "mean-field": MeanField,
    "repulsion": Repulsion,
    "blurred-tracks": BlurredTracks,
}
