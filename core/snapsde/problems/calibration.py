"""Models on which intervals, prediction bands and the test are hard to get right, and searches hard to start."""

import math
from functools import cache
from typing import ClassVar

import numpy as np

from snapsde.data.snapshots import Array, Snapshots
from snapsde.model.sde import SDE
from snapsde.problems.experiments import Designed
from snapsde.problems.problem import Problem

TRUE_PATHS = 200_000


class Forecast(Designed):
    """It starts from a Gaussian with that `mean` and `spread`. The mean is also predicted, at the later `horizons`."""

    mean: ClassVar[tuple[float, ...]]
    spread: ClassVar[float]
    horizons: ClassVar[tuple[float, ...]]

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return rng.normal(self.mean, self.spread, (n, self.dim))

    def true_means(self) -> Array:
        """(horizons, d)."""
        return _means(self)


@cache
def _means(truth: Forecast) -> Array:
    clouds = truth.follow(TRUE_PATHS, truth.horizons, np.random.default_rng(0))
    return np.mean(clouds, 1, dtype=np.float64)


class Saturating(Forecast):
    """Michaelis-Menten decay, seen only where it is nearly saturated. Three of its parameters trade off in a curve."""

    times, horizons, mean, spread = (0.0, 0.5, 1.0, 2.0, 4.0), (4.0, 6.0), (5.0,), 0.5
    model, truth = SDE("a - V*x/(K + x)", "s"), {"a": 2.0, "V": 3.0, "K": 1.0, "s": 0.2}

    def drift(self, x: Array) -> Array:
        return 2 - 3 * x / (1 + x)


class SlowRelaxation(Forecast):
    """It is seen for a third of its time constant, so its level m may lie anywhere far off. Its data are exact."""

    times: ClassVar[tuple[float, ...]] = (0.0, 1.0, 2.0, 3.0)
    horizons: ClassVar[tuple[float, ...]] = (3.0, 40.0)
    mean, spread, step = (0.0,), 1.0, math.inf
    model, truth = SDE("k*(m - x)", "s"), {"k": 0.1, "m": 10.0, "s": 1.0}

    def snapshot(self, n: int, k: int, rng: np.random.Generator) -> Array:
        return self.measure(self.advance(self.start(n, rng), self.times[k], rng), rng)

    def drift(self, x: Array) -> Array:
        return self.truth["k"] * (self.truth["m"] - x)

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        rate, level, noise = (self.truth[name] for name in "kms")
        spread = noise * math.sqrt(-math.expm1(-2 * rate * h) / (2 * rate))
        return rng.normal(level + (x - level) * math.exp(-rate * h), spread)

    def true_means(self) -> Array:
        return self.truth["m"] + (self.mean[0] - self.truth["m"]) * np.exp(-self.truth["k"] * np.c_[[*self.horizons]])


class FastRelaxation(SlowRelaxation):
    """It has nearly ended by the second snapshot, so its rate may be any faster one."""

    times, horizons, truth = (0.0, 1.0, 2.0), (0.3, 3.0), {"k": 3.8, "m": 2.0, "s": 1.5}


class NoisyRelaxation(SlowRelaxation):
    """With a known error in each measurement."""

    times, horizons, truth = (0.0, 0.4, 1.0, 2.0), (1.5, 4.0), {"k": 1.0, "m": 2.0, "s": 0.6}
    model = SDE("k*(m - x)", "s", measurement_noise=0.3)

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return rng.normal(cloud, 0.3)


class WindowedRelaxation(NoisyRelaxation):
    """Particles beyond the window are not seen."""

    model = SDE("k*(m - x)", "s", window="x < 2.2")

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return cloud[cloud[:, 0] < 2.2]


class ReplicatedRelaxation(NoisyRelaxation):
    """Each of five replicates is shifted at each time, by a tenth of the spread."""

    model, replicates = SDE("k*(m - x)", "s"), 5

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return cloud + rng.normal(0, 0.1 * cloud.std(), (self.replicates, 1))[np.arange(len(cloud)) % self.replicates]

    def observe(self, n: int, seed: int, same_particles: bool = False) -> Snapshots:
        clouds, labels = super().observe(n, seed, same_particles).clouds, np.arange(n) % self.replicates
        return Snapshots(self.times, clouds, self.names, replicates=[labels] * len(clouds))


class JumpingRelaxation(NoisyRelaxation):
    """With 1.7-stable jumps, by the formula of Chambers, Mallows and Stuck (1976)."""

    model, alpha = SDE("k*(m - x)", "s", noise="levy:1.7"), 1.7

    def measure(self, cloud: Array, rng: np.random.Generator) -> Array:
        return cloud

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        (rate, level, noise), a = (self.truth[name] for name in "kms"), self.alpha
        angle, wait = rng.uniform(-math.pi / 2, math.pi / 2, x.shape), rng.exponential(size=x.shape)
        jump = np.sin(a * angle) / np.cos(angle) ** (1 / a) * (np.cos((1 - a) * angle) / wait) ** (1 / a - 1)
        spread = noise * (-math.expm1(-a * rate * h) / (a * rate)) ** (1 / a)
        return np.array(level + (x - level) * math.exp(-rate * h) + spread * jump)


class Proportional(Forecast):
    """Its noise is s times each coordinate, so it is stepped in logarithms, where that is constant."""

    def start(self, n: int, rng: np.random.Generator) -> Array:
        return self.mean * rng.lognormal(0, self.spread, (n, self.dim))

    def noise(self, x: Array) -> Array:
        return self.diffusion() * x[..., None]

    def advance(self, x: Array, h: float, rng: np.random.Generator) -> Array:
        kicked = x * np.exp(rng.normal(-h * self.truth["s"] ** 2 / 2, h**0.5 * self.truth["s"], x.shape))
        guess = kicked * np.exp(h * (rate := self.drift(x) / x))
        return np.array(kicked * np.exp(h / 2 * (rate + self.drift(guess) / guess)))


class Logistic(Proportional):
    """Growth that has only begun to slow, so its capacity K is weakly held."""

    times, horizons, mean, spread, step = (0.0, 0.5, 1.0, 1.5), (1.5, 6.0), (1.0,), 0.3, 0.02
    model, truth = SDE("r*x*(1 - x/K)", "s*x"), {"r": 0.8, "K": 12.0, "s": 0.25}

    def drift(self, x: Array) -> Array:
        return 0.8 * x * (1 - x / 12)


class SelfActivation(Forecast):
    """A gene that turns itself on through a Hill function."""

    times, horizons, mean, spread = (0.0, 0.5, 1.2, 2.5), (2.5, 5.0), (1.2,), 0.3
    model, truth = SDE("V*x^n/(K^n + x^n) - g*x", "s"), {"V": 3.0, "n": 3.0, "K": 1.2, "g": 1.0, "s": 0.2}

    def drift(self, x: Array) -> Array:
        return 3 * (cube := x.clip(0) ** 3) / (1.2**3 + cube) - x


class Bistable(Forecast):
    """Two wells, from a start nearer one."""

    times, horizons, mean, spread = (0.0, 0.3, 0.8, 2.0), (2.0, 5.0), (0.3,), 0.3
    model, truth = SDE("a*x - b*x^3", "s"), {"a": 1.0, "b": 1.0, "s": 0.6}

    def drift(self, x: Array) -> Array:
        return x - x**3


class Quiet(SlowRelaxation):
    """Its noise is so faint beside the start's spread that it may be none."""

    spread = 0.3
    times, horizons, truth = (0.0, 0.5, 1.0, 2.0), (2.0, 5.0), {"k": 0.5, "m": 2.0, "s": 0.04}


class Spiral(Forecast):
    """A damped rotation in the plane."""

    dims, names = range(2, 3), ("x", "y")
    times, horizons, mean, spread = (0.0, 0.6, 1.5, 2.5), (2.5, 4.0), (2.0, 0.0), 0.4
    model, truth = SDE("-g*x - w*y; w*x - g*y", "s"), {"g": 0.3, "w": 1.2, "s": 0.4}

    def drift(self, x: Array) -> Array:
        return x @ np.array([[-0.3, 1.2], [-1.2, -0.3]], x.dtype)


class LotkaVolterra(Proportional):
    """Prey and predators, over nearly two cycles."""

    dims, names = range(2, 3), ("x", "y")
    times, horizons, mean, spread = tuple(map(float, range(10))), (10.0,), (4.0, 1.0), 0.1
    model = SDE("a*x - b*x*y; c*x*y - d*y", "s*x; s*y")
    truth = {"a": 1.5, "b": 0.9, "c": 0.5, "d": 1.2, "s": 0.05}  # noqa: RUF012

    def drift(self, x: Array) -> Array:
        return x * (x[:, ::-1] * [-0.9, 0.5] + [1.5, -1.2])


class GeneOscillator(Proportional):
    """A repressilator of three proteins, which are all seen, over two cycles."""

    dims, names = range(3, 4), ("x", "y", "z")
    times, horizons, mean, spread = tuple(0.8 * k for k in range(10)), (8.0,), (1.0, 2.0, 5.0), 0.1
    model = SDE("a/(1 + (z/K)^n) - g*x; a/(1 + (x/K)^n) - g*y; a/(1 + (y/K)^n) - g*z", "s*x; s*y; s*z")
    truth = {"a": 10.0, "K": 1.2, "n": 3.0, "g": 1.0, "s": 0.08}  # noqa: RUF012

    def drift(self, x: Array) -> Array:
        return 10 / (1 + (x[:, [2, 0, 1]] / 1.2) ** 3) - x


CALIBRATION: dict[str, type[Problem]] = {
    "saturating": Saturating,
    "slow-relaxation": SlowRelaxation,
    "fast-relaxation": FastRelaxation,
    "noisy-relaxation": NoisyRelaxation,
    "windowed-relaxation": WindowedRelaxation,
    "replicated-relaxation": ReplicatedRelaxation,
    "jumping-relaxation": JumpingRelaxation,
    "quiet-relaxation": Quiet,
    "logistic": Logistic,
    "self-activation": SelfActivation,
    "bistable": Bistable,
    "spiral": Spiral,
    "lotka-volterra": LotkaVolterra,
    "gene-oscillator": GeneOscillator,
}
