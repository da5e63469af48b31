"""Running a trial: a plain function from its config to scores. It knows nothing of Ray or MLflow."""

import hashlib
import math
import tempfile
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import cached_property, partial
from pathlib import Path

import numpy as np

import snapsde
from snapsde import Fit, Snapshots
from snapsde.problems import Problem, densities
from snapsde.problems.calibration import Forecast
from snapsde.problems.circuits import Circuit, question_scores
from snapsde.problems.experiments import Designed
from snapsde.problems.formless import Formless
from snapsde.problems.matrices import links_found
from snapsde.problems.problem import followed
from snapsde.problems.scores import final_scores, interval_scores, pooled, prediction_scores, scores, selection_scores
from snapsde_sweeps import holdout, outside
from snapsde_sweeps.cache import cached
from snapsde_sweeps.curves import Curves
from snapsde_sweeps.holdout import Split
from snapsde_sweeps.identity import CODE
from snapsde_sweeps.trial import HELD_OUT, Bench, Outcome, Trial

DENSITY_POINTS = 200_000
"""Fewer are used for late times, which take longer to simulate."""
CURVE_SCORES = ("drift_rel_ise", "drift_rel_mse_data", "diffusion_mse")
RUNGS = (1, 3)
"""The ninths of its steps at which a trial can be stopped early."""


def run(trial: Trial, bench: Bench | None = None) -> Outcome:
    """Makes or finds the data, then fits and scores. Only the scoring sees the truth."""
    bench = bench or Bench()
    bench.kit.install(trial.modules)
    data, known = _data(trial, bench)
    split = Split.of(trial, data)
    curves = Curves(bench.report, bench.keeper, long=trial.method.optimiser != "gauss-newton")
    if trial.outside:
        return outside.run(trial, bench.kit, split, curves)
    curves.resume()
    fitter = _Fitter(trial, bench, split, curves)
    if not (trial.table and trial.holdout and trial.refit):
        return fitter.outcome(fitter.fit(), known)
    if not curves.earlier:
        held = split.scores(fitter.fit())
        curves.next_fit(held | {"seconds": curves.seconds})
    fit = snapsde.fit(data, trial.sde, **trial.fitting, checkpoint=curves)
    final = _estimates(fit) | curves.earlier
    seconds = final.pop("seconds")
    return Outcome(final, fit.converged, seconds, _folder(fit) | {"curves.csv": curves.table()})


@dataclass(frozen=True, eq=False)
class _Fitter:
    """Fits what the `split` keeps, and draws the curves."""

    trial: Trial
    bench: Bench
    split: Split
    curves: Curves

    @cached_property
    def truth(self) -> Problem | None:
        """If its drift is scored. That of a designed experiment is not, but only its parameters."""
        return None if isinstance(truth := self.trial.truth, Designed) else truth

    @cached_property
    def parameters(self) -> dict[str, float]:
        return truth.parameters(self.trial.sde) if (truth := self.trial.truth) else {}

    @cached_property
    def points(self) -> np.ndarray:
        return pooled(self.split.kept)

    def fit(self) -> Fit:
        options, split, curves = self.trial.fitting, self.split, self.curves
        if split.fold and (weights := self.trial.method.weights):
            options["settings"] = options.get("settings", {}) | {"weights": split.fold.weights(weights)}
        fit = snapsde.fit(split.kept, split.sde, **options, progress=self._progress, checkpoint=curves)
        self._check(fit, {"loss": curves.rows[-1][3]["loss"] if curves.rows else 0})
        return fit

    def _check(self, fit: Fit, measures: dict[str, float]) -> None:
        if not fit.findings.refusal and (lost := [name for name, x in measures.items() if not math.isfinite(x)]):
            raise FloatingPointError(f"The fit diverged: at step {self.curves.step:,}, its {lost[0]} is not finite.")

    def _progress(self, state: snapsde.Progress) -> None:
        truth, curves, equation, before = self.truth, self.curves, state.equation, self.curves.step
        values, row = equation.values, {"loss": state.loss}
        if truth:
            errors, values = scores(equation, truth, self.points[::10]), truth.relabel(values)
            row |= {score: errors[score] for score in CURVE_SCORES}
        row |= {f"param/{name}": value for name, value in values.items()}
        row |= {f"error/{name}": abs(values[name] - x) for name, x in self.parameters.items() if name in values}
        curves.add(state.step, state.steps, row, occasional=partial(self.split.glance, equation))
        for ninths in RUNGS if self.trial.stop and self.split.held else ():
            if 9 * before < ninths * state.steps <= 9 * state.step:
                found = {HELD_OUT: self.split.energy(equation), "stopped_at": state.step}
                found |= scores(equation, truth, self.points) if truth else {f"param/{k}": x for k, x in values.items()}
                found |= self.split.glance(equation)
                self.bench.judge(ninths, Outcome(found, False, curves.seconds, {"curves.csv": curves.table()}))

    def outcome(self, fit: Fit, known: Snapshots | None) -> Outcome:
        """`known` are the data with their true labels."""
        trial, truth, true, data = self.trial, self.truth, self.parameters, self.split.kept
        seconds, final = self.curves.seconds, final_scores(fit, truth, self.points) if truth else _estimates(fit)
        self._check(fit, {name: final.get(name, 0) for name in CURVE_SCORES})
        final |= self.split.scores(fit)
        final |= {} if truth else interval_scores(fit, true)
        final |= selection_scores(fit, true) if true and fit.inclusion and not truth else {}
        final |= prediction_scores(fit, own) if isinstance(own := trial.truth, Forecast) else {}
        final |= question_scores(fit, truth, data) if isinstance(truth, Circuit) else {}
        if known and not self.split.held and trial.particles != "fresh" and fit.tracks is not None:
            final["links_found"] = links_found(fit, known)
        files = _folder(fit) | {"curves.csv": self.curves.table()}
        if truth and truth.dim == 1 and truth.density_times:
            count = min(100 * trial.n, round(DENSITY_POINTS / (1 + 2 * truth.density_times[-1])))
            later = _stored(trial, self.bench, f"truth{count}", partial(_later, truth, count))
            final |= densities.density_scores(table := densities.compare(fit, later, data))
            files["densities.csv"] = table.round(6).to_csv(index=False).encode()
        return Outcome(final, fit.converged, seconds, files)


def _folder(fit: Fit) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as folder:
        fit.save(folder, figures=False)
        return {f"model/{path.name}": path.read_bytes() for path in Path(folder).iterdir()}


def _data(trial: Trial, bench: Bench) -> tuple[Snapshots, Snapshots | None]:
    """And the same with their true labels, if there are any."""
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
    return data, known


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
