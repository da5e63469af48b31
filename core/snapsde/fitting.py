"""`fit`: from snapshots, a model and a method to a result."""

import time
from collections.abc import Callable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from numpy.typing import ArrayLike

from snapsde.analysis.fit import Fit
from snapsde.data.readers import Source, read
from snapsde.data.snapshots import Snapshots, numbers
from snapsde.devices import find_device
from snapsde.errors import InputError, unknown, whole
from snapsde.estimators import auto
from snapsde.estimators.assembly import MIN_POINTS, Options, assembled
from snapsde.estimators.bootstrap import FEWEST, MOST, bootstrapped
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.method import METHODS, SETTINGS, Method
from snapsde.model import window
from snapsde.model.dynamics import Dynamics
from snapsde.model.sde import SDE
from snapsde.objectives.bounds import Limits
from snapsde.optimize.monitor import Checkpoint, Monitor
from snapsde.results.edges import with_edges
from snapsde.results.equation import Equation

RIVAL_STEPS = 20
"""For a model that is fitted only to check the user's."""


@dataclass(frozen=True)
class Progress:
    """The state after `step` of at most `steps` steps of the optimiser."""

    step: int
    steps: int
    loss: float
    equation: Equation


def fit(
    data: Snapshots | Source,
    sde: SDE | None = None,
    *,
    method: str | Method = "auto",
    budget: str = "standard",
    steps: int | None = None,
    seed: int = 0,
    device: str = "auto",
    same_particles: bool = False,
    transition: str | None = None,
    snapshot_weights: ArrayLike | None = None,
    t0: float | None = None,
    init: Mapping[str, float] | None = None,
    bounds: Limits | None = None,
    bootstrap: int = 0,
    settings: Mapping[str, Any] | None = None,
    progress: Callable[[Progress], None] | None = None,
    checkpoint: Checkpoint | None = None,
    executor: Executor | None = None,
) -> Fit:
    """Learns `sde` (by default a Gaussian process with diagonal noise) from snapshots.

    `method` is a name, or a `Method` with every setting; `settings` replace some of whichever runs. `t0` is the time of
    a learned initial distribution, and `init` has starting values for named parameters, as `bounds` has
    (lowest, highest), with None for no limit.
    With `same_particles`, every snapshot shows the same particles, unlabelled.
    A fit that runs out of `steps` returns with `converged` false. An interrupted one goes on from its `checkpoint`.
    With `bootstrap`, the error bars come from so many refits to resampled data, which an `executor` can share out.
    """
    data, sde = data if isinstance(data, Snapshots) else read(data), sde or SDE()
    began, monitor = time.perf_counter(), Monitor(checkpoint=checkpoint)
    if not isinstance(method, Method) and method not in ("auto", *METHODS) and ":" not in str(method):
        raise unknown("method", method, ("auto", *METHODS))
    if len(data.times) < 2:
        raise InputError(f"There is one snapshot, at t = {data.times[0]:g}. Learning dynamics needs at least two.")
    if not data.conditions.gaps:
        raise InputError(
            "No condition has a snapshot that follows another. Learning dynamics needs at least two times."
        )
    if (t0 := data.times[0] if t0 is None else float(numbers(t0, "t0"))) > data.times[0]:
        raise InputError(f"t0 = {t0:g} is after the first snapshot, at t = {data.times[0]:g}.")
    asked = {
        "steps": None if steps is None else whole("steps", steps, 1),
        "transition": transition,
        "weights": snapshot_weights,
    }
    settings = {**(settings or {}), **{name: value for name, value in asked.items() if value is not None}}
    for name in settings.keys() - {*SETTINGS}:
        raise unknown("setting", name, SETTINGS)
    data, notes = usable(data if same_particles else data.with_one_start(), sde)
    _check_names(model := sde.outline(data.columns, data.times, data.conditions), data)
    unseen_start = t0 < data.times[0] or not model.size
    refits = whole("bootstrap", bootstrap, FEWEST, MOST) if bootstrap else 0
    seed, where = whole("seed", seed, 0), find_device(device)
    options = Options(budget, settings, seed, where, same_particles, t0, unseen_start, init or {}, bounds or {})

    def assemble(method: str | Method, sde: SDE = sde) -> Estimator:
        estimator = assembled(data, sde, method, options, monitor)
        dynamics = estimator.space.dynamics
        if tell := progress:
            monitor.report = lambda k, most, loss, x: tell(
                Progress(k, most, loss, Equation(dynamics, x[: dynamics.size]))
            )
        return estimator

    if method == "auto":
        estimator, found, why = auto.chosen(data, sde, options, assemble)
    else:
        found, why = (estimator := assemble(method)).estimate(), ""
    settled = sde.settled(found.experiment.dynamics)
    if refits:
        method = estimator.method.name if method == "auto" else method
        if settled is not sde:  # Each refit keeps the diffusion that was chosen.
            estimator = assemble(method, settled)
        remade = partial(assembled, data.light(), settled, method, options, Monitor())
        found = bootstrapped(estimator, found, refits, executor, remade)
    result = Fit.of(found.warned(*notes), estimator, settled, data, options, why, time.perf_counter() - began)

    def refit(rival: SDE) -> Fit:
        begun = {name: value for name, value in result.params.items() if value is not None}
        own = replace(options, init=begun, settings={**options.settings, "steps": RIVAL_STEPS})
        other = assembled(data, rival, "moments", own, Monitor())
        return Fit.of(other.estimate(), other, rival, data, own, "", 0)

    return replace(result, findings=with_edges(result, data, estimator.space.series.same, refit))


def _check_names(model: Dynamics, data: Snapshots) -> None:
    """A column that was left out must not be fitted as a parameter, and each start must lead somewhere."""
    others, design = data.preparation.others, data.conditions
    columns = {name.casefold(): name for name in others if len(name) > 2} | {name: name for name in others}
    for name in (name for name in model.copies if name in columns or (len(name) > 2 and name.casefold() in columns)):
        column = columns.get(name) or columns[name.casefold()]
        advice = f"If it is constant within a population, give --condition {column}. "
        advice += "If it is a coordinate, add it to --columns."
        advice = "In a formula, time is t." if column.casefold() == data.preparation.time.casefold() else advice
        raise InputError(
            f"{name} is a column of the table, so it cannot be a parameter. {advice} Otherwise rename the parameter."
        )
    for k in design.starts:
        if all(parent != k for parent in design.parents):
            raise InputError(
                f"The condition {design.title(design.members[k])} has one snapshot, and no start to share. Give it a "
                "second time, or leave it out."
            )


def usable(data: Snapshots, sde: SDE) -> tuple[Snapshots, list[str]]:
    """The points inside any window, and what the user should know of them."""
    if data.conditions.names and sde.window and len(window.conditions(sde.window)) > 1:
        raise InputError("With conditions, all snapshots have one window. It may depend on t.")
    each, given, notes = window.regions(sde.window, data.columns, data.times), sum(data.counts), []
    data = window.restrict(data, each, MIN_POINTS) if each else data
    if outside := given - sum(data.counts):
        notes.append(f"{outside:,} of the {given:,} points lie outside the window, and were left out.")
    if lone := [f"{t:.10g}" for t, own in zip(data.times, data.replicates, strict=False) if own.min() == own.max()]:
        notes.append(
            f"There is one replicate at t = {', '.join(lone)}, so no variation between replicates is counted there."
        )
    if data.sizes and sde.grows == "none":
        notes.append("The sizes are not used, because the model has no growth. Give --growth.")
    return data, notes
