import gc
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings

import snapsde
from snapsde._accel.kernels import keep_freed_memory
from snapsde.data.frame import Frame
from snapsde.estimators.assembly import Options, assembled
from snapsde.model.network import Architecture
from snapsde.optimize.monitor import Monitor
from snapsde.results.equation import Equation
from snapsde_dashboards.tracking import store  # It silences MLflow before any test imports that.

gc.set_threshold(20_000)  # As the command does, and likewise the next.
keep_freed_memory()
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")

ROOT = Path(__file__).parents[1]
CPU = torch.device("cpu")
FIRST = ("device", "released", "cluster", "sweep", "process", "study", "faults", "trust", "likelihood", "adam")
"""The longest files go first, so that the workers end together."""


def pytest_collection_modifyitems(items):
    places = {f"test_{name}.py": place for place, name in enumerate(FIRST)}
    items.sort(key=lambda item: places.get(item.path.name, len(FIRST)))


def equation(drift, diffusion, columns=("x",), theta=(), noise="brownian"):
    """A known equation, in its own units."""
    dynamics = snapsde.SDE(drift, diffusion, noise).build(Frame.identity(tuple(columns), CPU), Architecture())
    return Equation(dynamics, torch.tensor(theta, dtype=torch.float64))


def estimator(data, sde, method="moments", same=False):
    """What `fit` would run, before it has run."""
    return assembled(data, sde, method, Options("standard", {}, 0, CPU, same, data.times[0], False, {}, {}), Monitor())


def ornstein_uhlenbeck(n, seed, times=(0, 0.4, 1), k=1.5, m=1.0, s=0.6):
    """Exact, independent snapshots of dx = k (m - x) dt + s dB, from N(3, 0.2²)."""
    rng, decay = np.random.default_rng(seed), np.exp(-k * np.array(times))
    means, variances = m + (3 - m) * decay, 0.04 * decay**2 + s**2 / (2 * k) * (1 - decay**2)
    return snapsde.Snapshots(times, [rng.normal(a, b**0.5, n) for a, b in zip(means, variances, strict=True)], ["x"])


def assert_recovers(fit, **truth):
    assert fit.converged
    for name, value in truth.items():
        assert abs(fit.params[name] - value) < 3.5 * fit.stderr[name] < 0.5 * max(abs(value), 1), fit.summary()


def user_environment(**extra):
    """Without the variables by which MLflow silences itself in tests, and those that snapsde must set itself.

    Ray lowers its workers' priority, so beside the other tests they would hardly run.
    """
    extra = {"RAY_worker_niceness": "0"} | extra
    hidden = ("PYTEST", "CI", "GITHUB", "GITLAB", "MLFLOW", "RAY", "DO_NOT_TRACK")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)} | extra


def command(*arguments, cwd, before=(), **extra):
    return subprocess.run(
        [*before, sys.executable, "-m", "snapsde_cli", *map(str, arguments)],
        cwd=cwd,
        env=user_environment(**extra),
        capture_output=True,
        text=True,
        timeout=400,
        check=False,
    )


def shared_data(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"the public data set {name} is not beside this checkout")
    return path


@pytest.fixture
def few_paths(monkeypatch):
    """For tests of what runs, and not of how accurate it is."""
    for name, value in {
        "estimators.matching.SEARCH_PATHS": 256,
        "estimators.matching.SCREEN_PATHS": 32,
        "estimators.matching.JACOBIAN_PATHS": (256, 256),
        "estimators.matching.FEWEST_PATHS": 512,
        "estimators.matching.RESTARTS": 1,
        "estimators.starting.GUESSES": 4,
        "inference.identifiability.PATHS": 256,
        "objectives.ensemble.LEVEL_PILOT": 256,
        "objectives.ensemble.SHAPE_PILOT": 256,
        "objectives.ensemble.MOST_LEVELS": 1,
        "objectives.regression.TEST_PATHS": 256,
    }.items():
        monkeypatch.setattr(f"snapsde.{name}", value)


@pytest.fixture(scope="session")
def with_store(tmp_path_factory):
    """Gives a folder a copy of an empty MLflow store, which takes seconds to make."""
    store.client(empty := tmp_path_factory.mktemp("empty"), create=True)
    return lambda out: shutil.copytree(empty, out, dirs_exist_ok=True)


@pytest.fixture(scope="session")
def relaxing():
    return ornstein_uhlenbeck(4000, seed=0)


@pytest.fixture(scope="session")
def relaxing_fit(relaxing):
    return snapsde.fit(relaxing, snapsde.SDE("k*(m - x)", "s"))
