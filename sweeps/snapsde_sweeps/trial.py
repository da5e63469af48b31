"""A trial: a plain function from a frozen config to scores. It knows nothing of Ray or MLflow."""

import hashlib
import json
import math
import tempfile
from collections.abc import Callable
from dataclasses import asdict, astuple, dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np

import snapsde
from snapsde import Fit, Snapshots
from snapsde.optimize.monitor import Checkpoint
from snapsde.problems import Problem, densities, problem
from snapsde.problems.calibration import Forecast
from snapsde.problems.circuits import Circuit, question_scores
from snapsde.problems.experiments import Designed
from snapsde.problems.formless import Formless
from snapsde.problems.matrices import links_found
from snapsde.problems.problem import followed
from snapsde.problems.scores import final_scores, interval_scores, pooled, prediction_scores, scores, selection_scores
from snapsde.results.equation import Equation
from snapsde_sweeps import holdout
from snapsde_sweeps.cache import cached
from snapsde_sweeps.curves import Curves, Point
from snapsde_sweeps.identity import CODE
from snapsde_sweeps.inputs import Kit, Module, Table

DENSITY_POINTS = 200_000
"""Fewer are used for late times, which take longer to simulate."""
CURVE_SCORES = ("drift_rel_ise", "drift_rel_mse_data", "diffusion_mse")
HELD_OUT = "held_out_energy"
RUNGS = (1, 3)
"""The ninths of its steps at which a trial can be stopped early."""


@dataclass(frozen=True)
class Trial:
    """What decides a trial's numbers. It has a `problem` or a `table`. Neither model nor method changes the data.

    If `auto` chooses, it holds the settings that the study gave, and `method` is only the first that will be tried.
    """

    problem: str | None
    dim: int
    n: int
    drift: str
    diffusion: str
    seed: int
    budget: str
    device: str
    method: snapsde.Method
    particles: str = "fresh"
    noise: str = "brownian"
    measurement_noise: str | float | None = None
    window: str | None = None
    init: tuple[tuple[str, float], ...] = ()
    t0: float | None = None
    arm: str | None = None
    missing: float = 0.0
    snapshots: int | None = None
    gap: float | None = None
    speed: float | None = None
    holdout: float = 0.0
    stop: str | None = None
    threads: int = 1
    table: Table | None = None
    modules: tuple[Module, ...] = ()
    observation: str | None = None
    auto: tuple[tuple[str, Any], ...] | None = None
    growth: str | None = None
    sizes: tuple[float, ...] | str | None = None
    vary: str | None = None
    hidden: str | None = None
    walls: str | None = None
    periodic: str | None = None
    pair_potential: str | None = None
    counts: str | None = None
    sparse: bool = False

    @property
    def truth(self) -> Problem | None:
        return problem(self.problem, self.dim, vars(self)) if self.problem else None

    @property
    def times(self) -> int:
        """How many snapshots its data have."""
        return len(truth.times) if (truth := self.truth) else self.snapshots or 0

    @property
    def sde(self) -> snapsde.SDE:
        return snapsde.SDE(**{name: getattr(self, name) for name in snapsde.SDE.__dataclass_fields__})

    @property
    def cpu_only(self) -> bool:
        return self.method.likelihood and self.auto is None

    @cached_property
    def config(self) -> dict[str, object]:
        """Every field as text or a number, with the method's settings spelled out."""
        optional: tuple[str, ...] = (
            "observation",
            "growth",
            "sizes",
            "vary",
            "hidden",
            "walls",
            "periodic",
            "pair_potential",
            "counts",
        )
        optional += ("sparse",)
        apart = "table", "modules", "auto", *optional
        own = {name: getattr(self, name) for name in self.__dataclass_fields__ if name not in apart}
        settings = dict(vars(self.method))
        if self.auto is not None:
            settings = dict.fromkeys(settings) | {"name": "auto", **dict(self.auto)}
        own |= {"method": settings.pop("name"), **settings}
        own |= {name: value for name in optional if (value := getattr(self, name))}  # Else a key is as it always was.
        own["init"] = ",".join(f"{name}={value!r}" for name, value in self.init) or None
        if table := self.table:
            own |= {"data": Path(table.path).name, "data_sha256": table.sha256, "time": table.time, "id": table.id}
            own |= {"columns": table.columns, **({"condition": table.condition} if table.condition else {})}
        if self.modules:
            own["modules"] = tuple(f"{Path(module.path).name}@{module.sha256[:16]}" for module in self.modules)
        return {name: ",".join(map(str, value)) if isinstance(value, tuple) else value for name, value in own.items()}

    @cached_property
    def key(self) -> str:
        """A data file counts by its content, and not by its name."""
        content = {name: value for name, value in self.config.items() if name != "data"}
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def cost(self) -> float:
        """Rough seconds on one core. It orders the trials, and the time remaining rescales it by those that finish."""
        method, points = self.method, self.n * self.dim
        if method.likelihood:
            return 1 + 2e-4 * points * self.times / (5 if method.pairs else 1)
        if method.start == "previous" and method.loss != "features":
            return 1e-5 * method.steps * method.batch * self.times
        if method.optimiser == "gauss-newton" and self.sde.processes:
            return self.times * (0.3 + 0.3 * self.dim)
        if method.optimiser == "gauss-newton":
            shared = self.drift == "cubic" and method.start != "learned"  # Its coordinates share their simulations.
            sketches = self.dim / 2 if shared else self.dim**2 / 4
            return (1 + sketches + 4e-7 * points * method.paths) * (8 if method.start == "learned" else 1)
        network = 2e-3 * method.depth * method.width * (1 + method.width / 64) * self.drift.startswith("neural")
        per_point = 0.8 / (method.step or 0.1) * (0.3 + 0.1 * self.dim + 7.5 * network)
        if method.loss.startswith("wgan"):
            per_point += method.critic_steps * (per_point / 3 + 1.5e-3 * method.depth * method.critic_width**2)
        elif method.loss != "features":
            per_point += 0.03 * method.projections if method.loss == "sliced" else 0.12 * method.batch
        return 1e-6 * (points + method.steps * (2000 + method.batch * per_point))

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        own = json.loads(text)
        table = own["table"] and {name: tuple(x) if isinstance(x, list) else x for name, x in own["table"].items()}
        own |= {"method": snapsde.Method(**own["method"]), "table": table and Table(**table)}
        own |= {"init": tuple(map(tuple, own["init"])), "modules": tuple(Module(**each) for each in own["modules"])}
        own["sizes"] = tuple(sizes) if isinstance(sizes := own.get("sizes"), list) else sizes
        if own.get("auto") is not None:
            own["auto"] = tuple((name, getattr(own["method"], name)) for name, _ in own["auto"])
        return cls(**own)


@dataclass(frozen=True)
class Outcome:
    """`files` are the fit's folder and the curves, so that they reach the driver without a shared disk."""

    scores: dict[str, float]
    converged: bool
    seconds: float
    files: dict[str, bytes]


@dataclass(frozen=True)
class Bench:
    """What a trial is lent. None of it changes its numbers.

    `cache` is a folder for generated data. `judge(ninths, so_far)` is called at each of the `RUNGS` of a trial that
    may be stopped early, and raises to stop it.
    """

    cache: Path | None = None
    kit: Kit = field(default_factory=Kit)
    report: Callable[[Point], None] = lambda point: None
    judge: Callable[[int, Outcome], None] = lambda ninths, so_far: None
    keeper: Checkpoint | None = None


def run(trial: Trial, bench: Bench | None = None) -> Outcome:
    """Makes or finds the data, then fits and scores. Only the scoring sees the truth."""
    bench = bench or Bench()
    bench.kit.install(trial.modules)
    truth, sde, same = trial.truth, trial.sde, trial.particles != "fresh"
    data, held, known = _data(trial, bench)
    points, true = pooled(data), truth.parameters(sde) if truth else {}
    truth = None if isinstance(truth, Designed) else truth  # Its parameters alone are scored.
    curves = Curves(bench.report, bench.keeper, long=trial.method.optimiser != "gauss-newton")

    def forecast(equation: Equation) -> dict[str, float]:
        return {HELD_OUT: holdout.carried(equation, held)} if held else {}

    def progress(state: snapsde.Progress) -> None:
        values, row = state.equation.values, {"loss": state.loss}
        if truth:
            errors, values = scores(state.equation, truth, points[::10]), truth.relabel(values)
            row |= {score: errors[score] for score in CURVE_SCORES}
        row |= {f"param/{name}": value for name, value in values.items()}
        row |= {f"error/{name}": abs(values[name] - value) for name, value in true.items() if name in values}
        before = curves.rows[-1][0] if curves.rows else 0
        curves.add(state.step, state.steps, row)
        for ninths in RUNGS if trial.stop else ():
            if 9 * before < ninths * state.steps <= 9 * state.step:
                found = forecast(state.equation) | (scores(state.equation, truth, points) if truth else {})
                files = {"curves.csv": curves.table()}
                bench.judge(ninths, Outcome(found | {"stopped_at": state.step}, False, curves.seconds, files))

    fit = snapsde.fit(
        data,
        sde,
        method=trial.method if trial.auto is None else "auto",
        settings=dict(trial.auto or ()),
        budget=trial.budget,
        seed=trial.seed,
        device=trial.device,
        same_particles=same,
        t0=trial.t0,
        init=dict(trial.init),
        progress=progress,
        checkpoint=curves,
    )
    seconds, final = curves.seconds, final_scores(fit, truth, points) if truth else _estimates(fit)
    step, _, _, last = curves.rows[-1] if curves.rows else (0, 0, 0, {})
    measures = {"loss": last.get("loss", 0), **{name: final.get(name, 0) for name in CURVE_SCORES}}
    if not fit.findings.refusal and (lost := [name for name, value in measures.items() if not math.isfinite(value)]):
        raise FloatingPointError(f"The fit diverged: at step {step:,}, its {lost[0]} is not finite.")
    final |= {HELD_OUT: holdout.observed(fit, held)} if held and (sde.distorted or sde.hidden) else forecast(fit)
    final |= {} if truth else interval_scores(fit, true)
    final |= selection_scores(fit, true) if true and fit.inclusion and not truth else {}
    final |= prediction_scores(fit, own) if isinstance(own := trial.truth, Forecast) else {}
    final |= question_scores(fit, truth, data) if isinstance(truth, Circuit) else {}
    if known and same and fit.tracks is not None:
        final["links_found"] = links_found(fit, known)
    with tempfile.TemporaryDirectory() as folder:
        fit.save(folder, figures=False)
        files = {f"model/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}
    if truth and truth.dim == 1 and truth.density_times:
        count = min(100 * trial.n, round(DENSITY_POINTS / (1 + 2 * truth.density_times[-1])))
        table = densities.compare(fit, _stored(trial, bench, f"truth{count}", partial(_later, truth, count)), data)
        final |= densities.density_scores(table)
        files["densities.csv"] = table.round(6).to_csv(index=False).encode()
    return Outcome(final, fit.converged, seconds, files | {"curves.csv": curves.table()})


def _data(trial: Trial, bench: Bench) -> tuple[Snapshots, Snapshots | None, Snapshots | None]:
    """Those to fit; those held out; and the first with their true labels, if there are any."""
    same, known = trial.particles != "fresh", None
    if isinstance(truth := trial.truth, Designed):
        data = truth.observe(trial.n, trial.seed)
    elif truth:
        name = f"n{trial.n}-{same}-seed{trial.seed}"  # Labels change no point.
        data = _stored(trial, bench, name, partial(truth.observe, trial.n, trial.seed, same))
        if trial.particles == "labelled" or trial.missing or trial.method.likelihood:
            known = followed(data, trial.missing, trial.seed)
            data = known if trial.particles == "labelled" else Snapshots(known.times, known.clouds, known.columns)
    else:
        assert trial.table
        data = bench.kit.data(trial.table)
        data = holdout.thinned(data, trial.n, trial.seed) if trial.n < max(data.counts) else data
    if trial.sizes:
        sizes = truth.sizes() if trial.sizes == "known" and isinstance(truth, Formless) else trial.sizes
        design = [*map(data.conditions.covariates, data.conditions.members)], data.shared_start
        data = Snapshots(
            data.times,
            data.clouds,
            data.columns,
            ids=data.ids or None,
            preparation=data.preparation,
            sizes=sizes,
            conditions=design[0],
            shared_start=design[1],
        )
    return (*holdout.split(data, trial.holdout, same, trial.seed), None) if trial.holdout else (data, None, known)


def _stored(trial: Trial, bench: Bench, name: str, make: Callable[[], Snapshots]) -> Snapshots:
    truth = trial.truth
    assert truth
    maker = repr((CODE, [module.sha256 for module in trial.modules], trial.problem, astuple(truth), name))
    return cached(bench.cache, hashlib.sha256(maker.encode()).hexdigest()[:24], make) if bench.cache else make()


def _later(truth: Problem, n: int) -> Snapshots:
    return Snapshots(truth.density_times, truth.follow(n, truth.density_times, np.random.default_rng(n)))


def _estimates(fit: Fit) -> dict[str, float]:
    """With no truth, they are the result. One that the data cannot determine is NaN."""
    found = {f"param/{name}": math.nan if value is None else value for name, value in fit.params.items()}
    found |= {f"stderr/{name}": value for name, value in fit.stderr.items() if value is not None}
    return found | ({} if fit.p_value is None else {"p_value": fit.p_value})
