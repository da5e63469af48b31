"""A trial: a plain function from a frozen config to scores. It knows nothing of Ray or MLflow."""

import hashlib
import json
import tempfile
import time
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np
import pandas as pd

import snapsde
from snapsde.methods.adam import REPORTS
from snapsde.problems import Problem, densities, problem
from snapsde.problems.matrices import links_found
from snapsde.problems.problem import followed
from snapsde.problems.scores import final_scores, pooled, scores
from snapsde_sweeps.cache import cached

MOST_VALUES = 10_000
"""In the curves that one trial reports as it runs. Its curves.csv has every point."""
DENSITY_POINTS = 200_000
"""Fewer are used for late times, which take longer to simulate."""
CURVE_SCORES = ("drift_rel_ise", "drift_rel_mse_data", "diffusion_mse")


@dataclass(frozen=True)
class Trial:
    """What decides a trial's numbers. Of the model and the method, none changes the data."""

    problem: str
    dim: int
    n: int
    drift: str
    diffusion: str
    seed: int
    budget: str
    device: str
    method: snapsde.Method
    particles: str = "fresh"
    measurement_noise: str | float | None = None
    window: str | None = None
    arm: str | None = None
    missing: float = 0.0
    snapshots: int | None = None
    gap: float | None = None
    speed: float | None = None

    @property
    def truth(self) -> Problem:
        return problem(self.problem, self.dim, vars(self))

    @property
    def sde(self) -> snapsde.SDE:
        return snapsde.SDE(self.drift, self.diffusion, self.truth.model.noise, self.measurement_noise, self.window)

    @cached_property
    def config(self) -> dict[str, object]:
        """Every field, with the method's settings spelled out."""
        own = asdict(self)
        settings = own.pop("method")
        return {**own, "method": settings.pop("name"), **settings}

    @cached_property
    def key(self) -> str:
        return hashlib.sha256(json.dumps(self.config, sort_keys=True).encode()).hexdigest()[:16]

    @property
    def cost(self) -> float:
        """Rough seconds on one core. It orders the trials, and the time remaining rescales it by those that finish."""
        method, points = self.method, self.n * self.dim
        if method.likelihood:
            return 1 + 2e-4 * points * (self.snapshots or 1) / (5 if method.pairs else 1)
        if method.start == "previous" and method.loss != "features":
            return 1e-5 * method.steps * method.batch * len(self.truth.times)
        if method.optimiser == "gauss-newton":
            return (1 + self.dim**2 / 4 + 6e-7 * points * method.paths) * (8 if method.start == "learned" else 1)
        network = 2e-3 * method.depth * method.width * (1 + method.width / 64) * self.drift.startswith("neural")
        per_point = 0.8 / (method.step or 0.1) * (0.3 + 0.1 * self.dim + 7.5 * network)
        if method.loss.startswith("wgan"):
            per_point += method.critic_steps * (per_point / 3 + 1.5e-3 * method.depth * method.critic_width**2)
        elif method.loss != "features":
            per_point += 0.12 * (method.projections if method.loss == "sliced" else method.batch)
        return 1e-6 * (points + method.steps * (2000 + method.batch * per_point))


@dataclass(frozen=True)
class Point:
    """The convergence curves at one step."""

    step: int
    steps: int
    timestamp: float
    values: dict[str, float]


@dataclass(frozen=True)
class Outcome:
    """`files` are the fit's folder and the curves, so that they reach the driver without a shared disk."""

    scores: dict[str, float]
    converged: bool
    seconds: float
    files: dict[str, bytes]


def run(trial: Trial, cache: Path | None = None, report: Callable[[Point], None] = lambda point: None) -> Outcome:
    """Makes the data, or finds them in the folder `cache`, then fits and scores. Only the scoring sees the truth."""
    truth, sde, same = trial.truth, trial.sde, trial.particles != "fresh"

    def stored(name: str, make: Callable[[], snapsde.Snapshots]) -> snapsde.Snapshots:
        name = "-".join([trial.problem, *map(str, astuple(truth)), name])
        return cached(cache, f"{name}-v{snapsde.__version__}", make) if cache else make()

    name = f"n{trial.n}-{'same' if same else 'fresh'}-seed{trial.seed}"  # Labels change no point.
    data = stored(name, partial(truth.observe, trial.n, trial.seed, same))
    if trial.particles == "labelled" or trial.missing or trial.method.likelihood:
        known = followed(data, trial.missing, trial.seed)
        data = known if trial.particles == "labelled" else snapsde.Snapshots(known.times, known.clouds)
    points, true, began = pooled(data), truth.parameters(sde), time.perf_counter()
    rows: list[dict[str, float]] = []

    def progress(state: snapsde.Progress) -> None:
        errors, values = scores(state.equation, truth, points[::10]), truth.relabel(state.equation.values)
        curves = {"loss": state.loss, **{f"curve/{score}": errors[score] for score in CURVE_SCORES}}
        curves |= {f"param/{name}": value for name, value in values.items()}
        curves |= {f"error/{name}": abs(values[name] - value) for name, value in true.items()}
        rows.append({"step": state.step, "seconds": time.perf_counter() - began, **curves})
        stride = 1 + len(curves) * REPORTS // MOST_VALUES if trial.method.optimiser != "gauss-newton" else 1
        if len(rows) % stride == 0 or state.step == state.steps:
            report(Point(state.step, state.steps, time.time(), curves))

    t0 = truth.t0 if trial.method.start == "learned" else None
    fit = snapsde.fit(
        data,
        sde,
        method=trial.method,
        budget=trial.budget,
        seed=trial.seed,
        device=trial.device,
        same_particles=same,
        t0=t0,
        progress=progress,
    )
    final = final_scores(fit, truth, points)
    if same and fit.tracks is not None:
        final["links_found"] = links_found(fit, known)
    with tempfile.TemporaryDirectory() as folder:
        fit.save(folder)
        files = {f"model/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}
    files["curves.csv"] = (
        pd.DataFrame(rows or {"step": [], "seconds": [], "curve/drift_rel_ise": []}).to_csv(index=False).encode()
    )
    if truth.dim == 1 and truth.density_times:
        count = min(100 * trial.n, round(DENSITY_POINTS / (1 + 2 * truth.density_times[-1])))
        later = stored(f"truth{count}", partial(_population, truth, count))
        table = densities.compare(fit, later, data)
        final, files["densities.csv"] = (
            final | densities.density_scores(table),
            table.round(6).to_csv(index=False).encode(),
        )
    return Outcome(final, fit.converged, fit.findings.seconds, files)


def _population(truth: Problem, n: int) -> snapsde.Snapshots:
    return snapsde.Snapshots(truth.density_times, truth.follow(n, truth.density_times, np.random.default_rng(n)))
