"""Which snapshot to measure next, and the errors to expect after it."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import combinations, compress, product
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from snapsde.analysis.fit import Fit
from snapsde.data.conditions import Value, shown
from snapsde.data.particles import Particles
from snapsde.data.snapshots import MAX_SNAPSHOTS, Array, Snapshots, numbers
from snapsde.errors import InputError, whole
from snapsde.estimators.assembly import MIN_POINTS
from snapsde.estimators.matching import JACOBIAN_PATHS
from snapsde.estimators.method import Method
from snapsde.estimators.scoring import resumed
from snapsde.inference.error_bars import linearised
from snapsde.inference.stationarity import speeds, stationary
from snapsde.linalg import whitener
from snapsde.losses.features import FeatureLoss, means
from snapsde.model import window
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.results import folders
from snapsde.results.tables import Table
from snapsde.rng import Seed, Stream, generator

MOST_CANDIDATES = 200
MOST_POINTS = 50_000
"""Of a simulated snapshot. With more, all are scaled down alike, and the errors with them."""
PATHS = 2**16
DRAWS, DRAW_PATHS, DRIFT_POINTS = 192, 2048, 300
TANGLED = 0.995
"""The correlation above which two parameters are not separated."""
MOST_SHOWN = 8
DRIFT = "(drift)"


@dataclass(frozen=True)
class Plan:
    """One more snapshot. Its `gain` is the information that it adds, in bits: each halves one independent error.

    `errors` are the standard errors to expect, or None where a parameter stays undetermined. `tangled` pairs of
    parameters still trade off.
    """

    time: float
    condition: dict[str, Value]
    gain: float
    errors: dict[str, float | None]
    tangled: tuple[tuple[str, str], ...] = ()

    @property
    def name(self) -> str:
        return ", ".join([f"t = {self.time:.10g}", *(f"{name} = {shown(x)}" for name, x in self.condition.items())])


@dataclass(frozen=True, repr=False)
class Design(Table):
    """The `plans`, the best first, for n more points. `now` has the present errors. No time determines the `never`."""

    plans: tuple[Plan, ...]
    now: dict[str, float | None]
    n: int
    never: tuple[str, ...]
    notes: tuple[str, ...]
    title, file = "snapsde design", folders.DESIGN

    @property
    def best(self) -> Plan:
        return self.plans[0]

    @property
    def verdicts(self) -> list[str]:
        found = [f"Measure next at {self.best.name}."]
        if self.never:
            verb = "separate" if self.never[1:] else "determine"
            found.append(f"No time will {verb} {', '.join(self.never)}. {' '.join(self.notes[:1])}")
        lost = [name for name in self.now if all(plan.errors[name] is None for plan in self.plans)]
        if lost := [name for name in lost if name not in self.never]:
            found.append(f"None of these times determines {', '.join(lost)}. Try others, or another start.")
        if pairs := [pair for pair in self.best.tangled if all(pair in plan.tangled for plan in self.plans)]:
            listed = "; ".join(f"{a} from {b}" for a, b in pairs[:MOST_SHOWN])
            found.append(f"None of these times separates {listed}: their errors stay correlated above {TANGLED}.")
        return found

    @property
    def names(self) -> list[str]:
        """Those that are shown."""
        return [*self.now][:MOST_SHOWN]

    @property
    def rows(self) -> list[list[str]]:
        def row(name: str, gain: str, errors: Mapping[str, float | None]) -> list[str]:
            return [name, gain, *("not determined" if errors[k] is None else f"{errors[k]:.2g}" for k in self.names)]

        each = [row(plan.name, f"{plan.gain:.2f}", plan.errors) for plan in self.plans]
        return [
            ["next snapshot", "gain, bits", *(f"± {name}" for name in self.names)],
            row("none", "", self.now),
            *each,
        ]

    @property
    def facts(self) -> list[str]:
        return [
            f"These are the standard errors to expect with {self.n:,} more points, if this fit is right. Each bit of "
            "gain halves one independent error.",
            *self.notes[bool(self.never) :],
            *[f"design.json has all {len(self.now)} parameters."] * (len(self.now) > MOST_SHOWN),
        ]

    def record(self) -> dict[str, Any]:
        return {"n": self.n, "now": self.now, "never": self.never, "candidates": [*map(asdict, self.plans)]}


Candidate = tuple[float, dict[str, Value]]


@torch.no_grad()
def design(
    fit: Fit, times: ArrayLike, n: int = 1000, conditions: Sequence[Mapping[str, object]] = (), seed: int = 0
) -> Design:
    """Ranks a snapshot of n new particles at each of the `times`, in each of the `conditions`.

    By default, those are the conditions that were measured.
    """
    n, seed, layout = whole("n", n, MIN_POINTS), whole("seed", seed, 0), fit.findings.conditions
    when, asked = (
        np.unique(numbers(times, "The times")).tolist(),
        [conditions] if isinstance(conditions, Mapping) else conditions,
    )
    each = [*map(layout.checked, asked)] or [*map(layout.covariates, layout.followed)]
    if fit.findings.refusal or not 0 < len(when) * len(each) <= MOST_CANDIDATES:
        raise InputError(fit.findings.refusal or f"Give from 1 to {MOST_CANDIDATES} times, counting each condition's.")
    if when[0] < min(fit.findings.times):
        raise InputError(f"t = {when[0]:g} is before the first snapshot, at t = {min(fit.findings.times):g}.")
    if fit.sde.window and len(window.conditions(fit.sde.window)) > 1:
        raise InputError(
            "Each snapshot has a window of its own, so the next one's is not known. Write one with t in it."
        )
    method, findings = fit.findings.method, fit.findings
    fresh = method.start != "previous" and not method.pairs and len(findings.times) < MAX_SNAPSHOTS
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        how = _by_simulation if fresh and fit.sde.parametric and not (findings.sizes or findings.dropped) else _by_draws
        found = how(fit, [*product(when, each)], n, seed)
    return replace(found, plans=tuple(sorted(found.plans, key=lambda plan: -plan.gain)))


def _observed(fit: Fit, t: float, n: int, seed: int) -> Array:
    """n points that are seen, though a window may hide most."""
    seen = fit.population([t], n, seed, observed=True)[0]
    if MIN_POINTS <= len(seen) < n:
        seen = fit.population([t], n * n // len(seen), seed, observed=True)[0]
    if len(seen := seen[np.isfinite(seen).all(1)]) < min(MIN_POINTS, n):
        raise InputError(f"At t = {t:g}, this fit has hardly a particle that could be seen. Leave that time out.")
    return seen


def _by_simulation(fit: Fit, candidates: list[Candidate], n: int, seed: int) -> Design:
    """The error bars that `moments` would give on simulated data: the fit's own snapshots, with one more or without."""
    findings, layout, names = fit.findings, fit.findings.conditions, fit.dynamics.names
    scale, measured = min(MOST_POINTS / max(*findings.counts, n), 1), fit.dynamics.frame.visible.columns
    method = Method("moments", "learned" if fit.sde.distorted else "first", order=findings.method.order)
    levels = [layout.levels[c] for c in layout.members]
    known = {
        (t, level): _observed(fit.at_snapshot(k), t, max(round(scale * count), MIN_POINTS), seed + k)
        for k, (t, level, count) in enumerate(zip(findings.times, levels, findings.counts, strict=True))
    }
    metrics: list[Tensor] = []
    never, shared = {*names} - {*findings.nuisances}, layout.shared and (len(layout.starts) == 1 or None)

    def errors(
        clouds: Mapping[tuple[float, tuple[Value, ...]], Array],
    ) -> tuple[dict[str, float | None], Tensor, float]:
        """By name; all the independent ones (p, r); and the logarithm of their volume."""
        covariates = [dict(zip(layout.names, level, strict=True)) for _, level in clouds]
        data = Snapshots(
            [t for t, _ in clouds], [*clouds.values()], measured, conditions=covariates, shared_start=shared
        )
        space, experiment, theta = resumed(fit, method, data, seed, False)
        experiment = experiment.on(experiment.grid.halved())
        loss = feature_loss(experiment, space.series, method.order)
        omega = Ensemble.of(experiment, loss, PATHS, Seed(seed).of(Stream.FORECAST)).covariances(theta)[0]
        model = LowFidelity(experiment, loss, space, theta, JACOBIAN_PATHS[1], Seed(seed))
        model.smooth_if_rough(theta, white := whitener(omega))
        uncertainty, to_values = (
            linearised(model, theta, white)[0].widened(scale**0.5),
            fit.dynamics.report_jacobian(theta),
        )
        exact = model.slopes(theta).basis.redundant | speeds(space, stationary(space.series), theta).any(0)
        never.intersection_update(compress(names, exact))
        sizes, determined = uncertainty.of(to_values)
        found = {
            name: float(size) if ok else None for name, size, ok in zip(names, sizes, determined & ~exact, strict=True)
        }
        every = torch.cat([uncertainty.known, uncertainty.vague], 1)
        metrics.append(space.metric(theta))  # Volumes are compared at the present data.
        return found, to_values @ every, float(torch.logdet(every.T @ metrics[0] @ every)) / 2

    (now, _, before), plans = errors(known), []
    for t, condition in candidates:
        level = tuple(condition.values())
        if level not in layout.levels and (fit.sde.vary or not layout.shared):
            raise InputError(
                "A new condition needs a start that is shared, and no --vary. Choose one that was measured."
            )
        cloud = _observed(fit.under(condition), t, max(round(scale * n), MIN_POINTS), seed + len(known))
        first = [key for key in known if key[0] == t == min(findings.times)]
        key = first[0] if len(first) == 1 else (t, level)  # One start serves every condition.
        after, parts, volume = errors(known | {key: np.concatenate([known.get(key, cloud[:0]), cloud])})
        unit = torch.nn.functional.normalize(parts, dim=1, eps=1e-300)
        pairs = [(a, b) for a, b in combinations(range(len(names)), 2) if abs(unit[a] @ unit[b]) > TANGLED]
        tangled = tuple((names[a], names[b]) for a, b in pairs if not {names[a], names[b]} & never)
        plans.append(Plan(t, condition, max(before - volume, 0) / math.log(2), after, tangled))
    notes = [" ".join(findings.advice[:1])] * bool(never)
    if (
        findings.replicates or findings.weighted or (findings.test and findings.test.rejected)
    ) and fit.errors is not None:
        own = (fit.dynamics.report_jacobian(fit.theta) @ fit.errors).norm(dim=1).tolist()
        factor = {name: max(size / (now[name] or math.inf), 1) for name, size in zip(names, own, strict=True)}
        now, plans = _scaled(now, factor), [replace(plan, errors=_scaled(plan.errors, factor)) for plan in plans]
        notes.append("They are widened as the fit's own were, by its misfit, weights or replicates.")
    return Design((*plans,), now, n, tuple(name for name in names if name in never), (*notes,))


def _scaled(errors: Mapping[str, float | None], factors: Mapping[str, float]) -> dict[str, float | None]:
    return {name: error and error * factors[name] for name, error in errors.items()}


def _by_draws(fit: Fit, candidates: list[Candidate], n: int, seed: int) -> Design:
    """A Kalman update of the posterior's draws, by what each predicts of the new snapshot's features."""
    if len(draws := fit.drawn(DRAWS, seed)) < 2:
        raise InputError("This fit has no error bars to improve. Fit it by moments, or with --bootstrap.")
    frame, names, rng = fit.dynamics.frame, fit.dynamics.names, generator(seed, draws.device)
    values = torch.stack([*map(fit.dynamics.report, draws)])
    targets = {
        name: own[:, None] for name, own in zip(names, values.T, strict=True) if name not in fit.findings.dropped
    }
    if fit.sde.flexible:
        targets = {DRIFT: torch.cat([*_drifts(fit, draws)], 1)} | targets

    def errors(covariance: Tensor) -> dict[str, float | None]:
        """From that of the draws' own weights."""
        centred = {name: own - own.mean(0) for name, own in targets.items()}
        found = {name: float(((covariance @ own) * own).mean().sqrt()) for name, own in centred.items()}
        return {name: None if name in fit.findings.undetermined else error for name, error in found.items()}

    eye, plans = torch.eye(len(draws)).to(draws), []
    for t, condition in candidates:
        own = fit.under(condition)
        loss = FeatureLoss([Particles(frame.inward(_observed(own, t, min(n, MOST_POINTS), seed)).float())], 6)
        experiment = replace(own.experiment(*own.setting_out([t], DRAW_PATHS, rng))[0], observed=True)
        *_, cloud = experiment.simulate(draws, experiment.pool(0).map(Tensor.float), rng)
        ahead = (means(loss.sums([cloud])) @ loss.white.T).nan_to_num() * (n / loss.unit / len(draws)) ** 0.5
        precision = eye + (ahead := ahead - ahead.mean(0)) @ ahead.T
        plans.append(Plan(t, condition, float(precision.logdet()) / math.log(4), errors(precision.inverse())))
    notes = ["They come from the fit's draws, and are rougher than for formulas fitted to independent snapshots."]
    notes += [
        f"{DRIFT} is the root mean square over the data, in standard deviations moved during the experiment."
    ] * fit.sde.flexible
    return Design((*plans,), errors(eye), n, (), (*notes,))


def _drifts(fit: Fit, draws: Tensor) -> Iterator[Tensor]:
    """Each draw's at some of the data, (R, values) for each snapshot, in the frame."""
    count = len(fit.findings.times)
    for k in range(0, count, 1 + count // 12):
        own, z = fit.at_snapshot(k).dynamics, fit.dynamics.frame.inward(fit.places(k)[: DRIFT_POINTS // min(count, 12)])
        field = own.bind(own.during(draws, math.inf), draws.dtype)[0]
        yield field(z.expand(len(draws), -1, -1), z.new_tensor(own.frame.time(fit.findings.times[k]))).flatten(1)
