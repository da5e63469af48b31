"""Switches off each heuristic in turn, and counts the fits that go wrong. See docs/evidence.md."""

import argparse
import math
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import product
from multiprocessing import get_context
from unittest.mock import patch

import numpy as np
import pandas as pd
import torch

import snapsde
from snapsde import SDE, Snapshots
from snapsde.estimators import moments, starting
from snapsde.estimators.likelihood import Likelihood
from snapsde.estimators.matching import Matching
from snapsde.inference import error_bars
from snapsde.losses.features import FeatureLoss
from snapsde.model.magnitudes import Balance
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.objectives.space import ParameterSpace
from snapsde.problems import problem

MISS = 3.5
"""In standard errors."""
NOMINAL = 0.05
"""The standard error of a method that gives none, as a share of the truth."""
REJECTED = 1e-3


@dataclass(frozen=True)
class Case:
    """`truth` has parameters and combinations that must be found, and `unknowable` those that must get no number."""

    data: Callable[[int], Snapshots]
    sde: SDE
    truth: dict[str, float]
    unknowable: tuple[str, ...] = ()
    optional: bool = False
    """Whether a parameter may be called undetermined. One that gets a number must still be right."""
    method: str = "moments"
    t0: float | None = None


def built_in(name: str, dim: int, n: int, **changes: object) -> Case:
    truth = problem(name, dim)
    return Case(lambda seed: truth.observe(n, seed), replace(truth.model, **changes), truth.parameters(truth.model))


def simulated(drift, noise, start, spread, times, n=1000, length=1.0, duration=1.0, blur=0.0):
    """Fresh snapshots by Heun's scheme, which shares no code with the kernel; then in other units."""

    def data(seed: int) -> Snapshots:
        rng, clouds = np.random.default_rng(seed), []
        for t in times:
            x, h = rng.normal(start, spread, (n, np.size(start))), t / 400
            for _ in range(400):
                guess = x + h * drift(x) + noise * h**0.5 * rng.normal(size=x.shape)
                x = guess + h / 2 * (drift(guess) - drift(x))
            clouds.append(length * rng.normal(x, blur))
        return Snapshots(duration * np.array(times), clouds, "xy"[: np.size(start)])

    return data


def relaxing(times, **options):
    return simulated(lambda x: 1.5 * (1 - x), 0.6, 3, 0.2, times, **options)


def hill(**units):
    return simulated(lambda x: 10 + 100 * x**4 / (50**4 + x**4) - x, 6, 45, 9, (0, 0.5, 1, 2, 4), 2000, **units)


def followed(drift, noise, start, spread, n=40, gaps=25, gap=0.04):
    """The same particles, with their labels."""

    def data(seed: int) -> Snapshots:
        rng, h = np.random.default_rng(seed), gap / 50
        path = [rng.normal(start, spread, (n, np.size(start)))]
        for _ in range(50 * gaps):
            path.append(path[-1] + h * drift(path[-1]) + noise * h**0.5 * rng.normal(size=path[-1].shape))
        return Snapshots(gap * np.arange(gaps + 1), path[::50], "xy"[: np.size(start)], labelled=True)

    return data


def skewed(seed: int) -> Snapshots:
    rng = np.random.default_rng(seed)
    return Snapshots([0, 1], [rng.normal(2 * t + rng.exponential(1, 10_000), 0.1) for t in (0, 1)])


def earlier(seed: int) -> Snapshots:
    """Exact snapshots of dx = -x dt + 0.42 dB, from a gamma law at t = 0."""
    rng, decays = np.random.default_rng(seed), np.exp(-(times := np.array([0.1, 0.4, 1])))
    return Snapshots(
        times, [rng.normal(e * (1 + rng.gamma(2, 0.5, 20_000)), 0.3 * (1 - e**2) ** 0.5) for e in decays], "x"
    )


def noisy_humps(seed: int) -> Snapshots:
    rng, data = np.random.default_rng([seed, 1]), problem("two-humps").observe(20_000, seed)
    return Snapshots(data.times, [rng.normal(x, 0.2) for x in data.clouds], "x")


def predation(x):
    return x * (x[:, ::-1] * [-0.8, 0.5] + [1.2, -0.9])


RELAXING, HILL = SDE("k*(m - x)", "s"), SDE("v + a*x^n/(K^n + x^n) - d*x", "s")
CASES = {
    "double well": built_in("double-well", 2, 1000),
    "double well, few points": replace(built_in("double-well", 1, 150), optional=True),
    "jumps": built_in("levy-well", 1, 10_000),
    "oscillator": built_in("oscillator", 2, 1000),
    "toggle switch": built_in("toggle-switch", 2, 500),
    "square root": built_in("square-root", 1, 1000),
    "fast well": Case(
        simulated(lambda x: 400 * x - x**3, 200, 0, 4, (0, 0.001, 0.0025, 0.006)),
        SDE("a*x - b*x^3", "s"),
        {"a": 400, "b": 1, "s": 200},
    ),
    "splitting, with little noise": Case(
        simulated(lambda x: 4 * x - x**3, 0.2, 0, 0.1, (0, 0.5, 1.5)),
        SDE("a*x - b*x^3", "s"),
        {"a": 4, "b": 1, "s": 0.2},
    ),
    "Hill": Case(hill(), HILL, {"n": 4, "K": 50}),
    "Hill, in odd units": Case(hill(length=1e-8, duration=86_400), HILL, {"n": 4, "K": 50e-8}),
    "Michaelis-Menten": Case(
        simulated(lambda x: 2 - 3 * x / (1 + x), 0.2, 5, 0.5, (0, 0.5, 1, 2, 4)),
        SDE("a - V*x/(K + x)", "s"),
        {"a": 2, "V": 3, "K": 1, "s": 0.2},
        optional=True,
    ),
    "logistic, in thousands": Case(
        simulated(lambda x: 1.5 * x * (1 - x / 4), 0.1, 0.6, 0.1, (0, 1, 2, 4), length=1e3),
        SDE("r*x*(1 - x/K)", "s"),
        {"r": 1.5, "K": 4000, "s": 100},
    ),
    "fast rotation": Case(
        simulated(lambda x: x @ [[-0.2, -5], [5, -0.2]], 0.3, [2, 0], 0.3, (0, 0.7, 1.2), 300),
        SDE("-g*x + w*y; -w*x - g*y", "s"),
        {"g": 0.2, "w": 5},
    ),
    "Lotka-Volterra": Case(
        simulated(predation, 0.05, [3, 1], 0.1, (0, 1.5, 3, 4.5, 6), 200),
        SDE("a*x - b*x*y; c*x*y - d*y", "s"),
        {"a": 1.2, "b": 0.8, "c": 0.5, "d": 0.9},
    ),
    "slow relaxation": Case(
        simulated(lambda x: 0.1 * (10 - x), 1, 0, 1, (0, 1, 2, 3)), RELAXING, {"k": 0.1, "m": 10, "s": 1}, optional=True
    ),
    "no noise": Case(simulated(lambda x: -0.7 * x, 0, 1, 1, (0, 1), 3000), SDE("-k*x", "s"), {"k": 0.7, "s": 0}),
    "two snapshots": Case(relaxing((0, 0.5), n=3000), RELAXING, {}, ("k", "m")),
    "at rest": Case(relaxing((8, 8.5, 9), n=3000), RELAXING, {"m": 1, "k/s^2": 1.5 / 0.36}, ("k", "s")),
    "measurement noise": Case(
        relaxing((0, 0.4, 1), n=3000, blur=0.3), replace(RELAXING, measurement_noise=0.3), {"k": 1.5, "m": 1, "s": 0.6}
    ),
    "a skewed start, and noise": Case(
        simulated(lambda x: x - x**3, 0.4, 0.2, 0.4, (1.5, 2, 3), 10_000, blur=0.1),
        SDE("a*x - b*x^3", "0.4", measurement_noise=0.1),
        {"a": 1, "b": 1},
        optional=True,
    ),
    "an exponential start": Case(skewed, SDE("v", "0", measurement_noise=0.1), {"v": 2}),
    "an earlier, skewed law": Case(earlier, SDE("-k*x", "s"), {"k": 1, "s": 0.3 * 2**0.5}, t0=0),
    "two humps, and noise": Case(
        noisy_humps, SDE("a*x - b*x^3", "s", measurement_noise=0.2), {"a": 4, "b": 1, "s": 0.4}
    ),
    "jumps, 45 parameters": built_in("levy-well", 9, 3000),
    "coupled, 59 parameters": built_in("coupled-wells", 10, 3000),
    **{
        f"an explosive form, by {method}": Case(
            simulated(lambda x: 4 * x - x**3, 1, 0, 0.5, (0, 0.2, 0.5, 1), 5000),
            SDE("a*x + b*x^3", "1"),
            {"a": 4, "b": -1},
            method=method,
        )
        for method in ("moments", "sliced")
    },
    "Michaelis-Menten, by pairings": Case(
        followed(lambda x: 4 - 6 * x / (1 + x), 0.1, 3, 1),
        SDE("a - V*x/(K + x)", "s"),
        {"a": 4, "V": 6, "K": 1, "s": 0.1},
        optional=True,
        method="pairings",
    ),
    "Lotka-Volterra, by pairings": Case(
        followed(predation, 0.05, [3, 1.5], 0.4),
        SDE("a*x - b*x*y; c*x*y - d*y", "s"),
        {"a": 1.2, "b": 0.8, "c": 0.5, "d": 0.9},
        method="pairings",
    ),
}


@dataclass(frozen=True)
class Layer:
    """`off(real, *arguments)` stands in for the function. If `acts(result, *arguments)` is never true, that is moot."""

    owner: object
    name: str
    off: Callable
    acts: Callable = lambda *given: True


def without_ridge(real, *arguments):
    with patch("snapsde.losses.features.RIDGE", 0):
        return real(*arguments)


LAYERS = {
    "dimensional analysis": Layer(
        Balance, "solved", lambda real, self: dict.fromkeys(self.names, 1.0), lambda found, self: bool(found)
    ),
    "a gentle start": Layer(starting, "_nearest_to_gentle", lambda real, space, theta, free: theta),
    "a second start for a likelihood": Layer(
        Likelihood, "minimise", lambda real, self, first: real(self, first[:1]), lambda _, self, first: first[1:]
    ),
    "a ridge in the search": Layer(FeatureLoss, "regularised", without_ridge),
    "restarts": Layer(Matching, "restarts", lambda real, self, guesses: ()),
    "steps within the curvature": Layer(
        ParameterSpace,
        "basis",
        lambda real, self, theta, **options: real(self, theta),
        lambda found, self, theta: self.curvatures(theta).any(),
    ),
    "a smoothed Jacobian": Layer(
        LowFidelity, "smooth_if_rough", lambda *given: None, lambda _, self, *given: self.reach
    ),
    "the profile likelihood": Layer(
        moments, "profiled", lambda real, found, *rest: found, lambda new, found, *rest: new is not found
    ),
    "faint noise raised": Layer(
        error_bars,
        "_raised",
        lambda real, space, theta, among: theta,
        lambda new, space, theta, _: not new.equal(theta),
    ),
    "a refit at rest": Layer(
        moments.Moments, "_at_a_brisk_pace", lambda real, self, found: found, lambda new, self, found: new is not found
    ),
    "richer initial laws": Layer(moments, "mixtures", lambda real, *given: iter([next(real(*given))])),
}


def outcome(case: Case, data: Snapshots, seed: int) -> dict[str, float]:
    """A fit is right if it converges, passes its test, and is within `MISS` of all that it should find."""
    began = time.process_time()
    try:
        findings = snapsde.fit(data, case.sde, method=case.method, t0=case.t0, seed=seed, device="cpu").findings
    except (snapsde.InputError, torch.linalg.LinAlgError):
        return {"wrong": True, "seconds": time.process_time() - began}
    found, missing = findings.parameters | findings.combinations, math.nan if case.optional else math.inf
    misses = [
        abs(p.value - true) / (p.stderr or NOMINAL * abs(true)) if (p := found.get(name)) and p.identified else missing
        for name, true in case.truth.items()
    ]
    passed = findings.converged and not (findings.test and (findings.test.p_value or 1) < REJECTED)
    right = passed and not any(miss > MISS for miss in misses) and {*case.unknowable} <= {*findings.undetermined}
    return {"wrong": not right, "seconds": time.process_time() - began}


def ablated(name: str, seed: int, layers: list[str]) -> list[dict[str, object]]:
    """One data set: with every layer, and then without each of those that acted."""
    torch.set_num_threads(1)
    case, acted = CASES[name], set()

    def watched(key: str, layer: Layer, real: Callable) -> Callable:
        def call(*arguments, **options):
            result = real(*arguments, **options)
            acted.update([key] if key not in acted and layer.acts(result, *arguments) else [])
            return result

        return call

    with ExitStack() as stack:
        for key, layer in ((key, LAYERS[key]) for key in layers):
            stack.enter_context(
                patch.object(layer.owner, layer.name, watched(key, layer, getattr(layer.owner, layer.name)))
            )
        whole, rows = outcome(case, data := case.data(seed), seed), []
    for key in ("nothing", *acted):
        found = whole
        if layer := LAYERS.get(key):
            real = getattr(layer.owner, layer.name)
            with patch.object(
                layer.owner, layer.name, lambda *a, layer=layer, real=real, **k: layer.off(real, *a, **k)
            ):
                found = outcome(case, data, seed)
        row = {"case": name, "seed": seed, "off": key, "wrong with": whole["wrong"], "wrong without": found["wrong"]}
        rows.append(row | {"seconds with": whole["seconds"], "seconds without": found["seconds"]})
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[200, 202], metavar=("FIRST", "END"))
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    parser.add_argument("--out", help="a CSV file, which gains each fit's row as it ends")
    options, rows = parser.parse_args(), []
    seeds, names = zip(*product(range(*options.seeds), options.cases), strict=True)
    with ProcessPoolExecutor(None, get_context("spawn")) as pool:
        for some in pool.map(ablated, names, seeds, [options.layers] * len(seeds)):
            table = pd.DataFrame(rows := rows + some)
            table.to_csv(options.out, index=False)
    totals = table.assign(fits=1).drop(columns=["case", "seed"]).groupby("off").sum()
    mended = (
        table[table["wrong without"] > table["wrong with"]]
        .groupby("off")
        .case.agg(lambda cases: "; ".join(sorted({*cases})))
    )
    print(totals.assign(mended=mended).fillna("").round().to_string())


if __name__ == "__main__":
    main()
