"""`fit`: from snapshots, a model and a method to a result."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import pandas as pd
import torch
from torch import Tensor

from snapsde.equation import Equation
from snapsde.errors import InputError, unknown, whole
from snapsde.methods import adam, moments
from snapsde.methods.laws import with_laws
from snapsde.methods.polish import polished
from snapsde.methods.presets import METHODS, Method, preset
from snapsde.methods.starting import starts
from snapsde.methods.stationarity import needs_speed
from snapsde.methods.task import Task, shuffled
from snapsde.model import window
from snapsde.model.frame import Frame
from snapsde.model.sde import SDE
from snapsde.reading import read
from snapsde.result import Fit
from snapsde.snapshots import Snapshots, numbers

MIN_POINTS = 10
DEVICES = ("auto", "cpu", "cuda")


@dataclass(frozen=True)
class Progress:
    """The state after `step` of at most `steps` steps of the optimiser."""

    step: int
    steps: int
    loss: float
    equation: Equation


def fit(
    data: Snapshots | pd.DataFrame,
    sde: SDE | None = None,
    *,
    method: str | Method = "auto",
    budget: str = "standard",
    steps: int | None = None,
    seed: int = 0,
    device: str = "auto",
    same_particles: bool = False,
    t0: float | None = None,
    init: Mapping[str, float] | None = None,
    progress: Callable[[Progress], None] | None = None,
) -> Fit:
    """Learns `sde` (by default a neural drift with diagonal noise) from snapshots.

    `method` is a name, or a `Method` with every setting. `t0` is the time of a learned initial law, and `init` has
    starting values for named parameters. With `same_particles`, every snapshot shows the same particles, unlabelled.
    A fit that runs out of `steps` returns with `converged` false.
    """
    data = data if isinstance(data, Snapshots) else read(data)
    began, sde, seed = time.perf_counter(), sde or SDE(), whole("seed", seed, 0)
    t0 = data.times[0] if t0 is None else float(numbers(t0, "t0"))
    each, given = window.windows(sde.window, data.columns, data.times), sum(data.counts)
    data = window.restrict(data, each, MIN_POINTS) if each else data
    chosen, why = _choose(method, sde, budget, data, same_particles, t0)
    chosen = chosen if steps is None else replace(chosen, steps=steps)
    same = same_particles or chosen.pairs or chosen.start == "previous"
    _check(data, sde, chosen, t0, same)

    where = find_device(device)
    frame = Frame.identity(data.columns, where) if chosen.published else Frame.around(data, where)
    dynamics = sde.build(frame, chosen.architecture)
    if not dynamics.size and chosen.start != "learned":
        raise InputError("The equation has no unknowns. Name a parameter in it, or use start=learned.")

    def report(step: int, loss: float, theta: Tensor) -> None:
        if progress:
            progress(Progress(step, chosen.steps + chosen.polish, loss, Equation(dynamics, theta[: dynamics.size])))

    clouds = tuple(shuffled(data, frame, seed, together=chosen.pairs))
    fades = tuple(region.fading(cloud, frame) for region, cloud in zip(each, data.clouds, strict=False))
    task = Task(dynamics, tuple(map(frame.time, data.times)), clouds, chosen, seed, report, same, fades)
    first, tasks = starts(task, init or {}), with_laws(task, frame.time(t0))
    with torch.no_grad():
        if chosen.optimiser == "adam":
            task = next(tasks)
            found = polished(task, adam.estimate(task, first[0]))
        else:
            found = moments.estimate(tasks, first)
    found = replace(found, undetermined=found.undetermined | needs_speed(task, found.theta))
    if outside := given - sum(data.counts):
        note = f"{outside:,} of the {given:,} points lie outside the window, and were left out."
        found = replace(found, warnings=(*found.warnings, note))
    return Fit.of(found, task, sde, data, budget, why, time.perf_counter() - began)


def find_device(name: str) -> torch.device:
    """`auto` is CUDA where there is a GPU, and otherwise the CPU."""
    if name not in DEVICES:
        raise unknown("device", name, DEVICES)
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("The device cuda was asked for, and PyTorch finds no GPU here. Use auto or cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


def _choose(method: str | Method, sde: SDE, budget: str, data: Snapshots, same: bool, t0: float) -> tuple[Method, str]:
    """The method, and the reason if the choice was ours."""
    if isinstance(method, Method):
        return replace(method, start="previous") if same and method.start == "first" else method, ""
    if method not in ("auto", *METHODS):
        raise unknown("method", method, ("auto", *METHODS))
    name, why = ("moments", "it is fast and accurate, and it tests the model") if method == "auto" else (method, "")
    chosen = preset(name, sde.parametric, budget, sum(data.counts) / len(data.counts), data.dim)
    forward = not sde.unknowns(data.columns, chosen.architecture)
    return chosen.suited(sde, same, data.labelled, unseen_start=forward or t0 < data.times[0]), why


def _check(data: Snapshots, sde: SDE, method: Method, t0: float, same: bool) -> None:
    if len(data.times) < 2:
        raise InputError(f"There is one snapshot, at t = {data.times[0]:g}. Learning dynamics needs at least two.")
    for t, count in zip(data.times, data.counts, strict=True):
        if count < MIN_POINTS:
            raise InputError(f"The snapshot at t = {t:g} has {count} point(s), and each needs at least {MIN_POINTS}.")
    if t0 > data.times[0]:
        raise InputError(f"t0 = {t0:g} is after the first snapshot, at t = {data.times[0]:g}.")
    if t0 < data.times[0] and method.start != "learned":
        raise InputError("These settings start from the snapshots. For an earlier t0, use start=learned.")
    if same and sde.window is None and len(set(data.counts)) > 1:
        raise InputError(f"These cannot be the same particles: the snapshots' sizes differ, {list(data.counts)}.")
    if method.pairs and not data.labelled:
        raise InputError("Matching pairs needs labelled particles. Name their column with --id (in Python, id=).")
    method.check(sde)
