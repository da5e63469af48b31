"""One call of `fit`, checked, and run by a given method."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snapsde.equation import Equation
from snapsde.errors import InputError, unknown
from snapsde.methods import adam, caveats, moments, score
from snapsde.methods.checkpoint import Checkpoint
from snapsde.methods.laws import with_laws
from snapsde.methods.likelihood import estimate as likelihood
from snapsde.methods.polish import polished
from snapsde.methods.presets import Method, preset
from snapsde.methods.starting import starts
from snapsde.methods.stationarity import needs_speed
from snapsde.methods.task import Estimate, Task, orders, shuffled
from snapsde.model.frame import Frame
from snapsde.model.network import Architecture
from snapsde.model.sde import SDE
from snapsde.model.transitions import CARRIED
from snapsde.model.window import Window
from snapsde.result import Fit
from snapsde.snapshots import Snapshots

MIN_POINTS = 10
DEVICES = ("auto", "cpu", "cuda")
PACE = 20
"""A likelihood's unit of time is at most this many gaps, so that a long record's fields are of about unit size."""


@dataclass(frozen=True)
class Progress:
    """The state after `step` of at most `steps` steps of the optimiser."""

    step: int
    steps: int
    loss: float
    equation: Equation


def find_device(name: str) -> torch.device:
    """`auto` is CUDA where there is a GPU, and otherwise the CPU."""
    if name not in DEVICES:
        raise unknown("device", name, DEVICES)
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("The device cuda was asked for, and PyTorch finds no GPU here. Use auto or cpu.")
    return torch.device("cuda" if name != "cpu" and torch.cuda.is_available() else "cpu")


@dataclass(frozen=True, eq=False)
class Request:
    """`fit`'s arguments. `data` lie within the `windows`, and `settings` replace those of whichever method runs."""

    data: Snapshots
    sde: SDE
    windows: list[Window]
    budget: str
    settings: Mapping[str, Any]
    seed: int
    device: torch.device
    same: bool
    t0: float
    init: Mapping[str, float]
    progress: Callable[[Progress], None] | None
    notes: tuple[str, ...]
    checkpoint: Checkpoint | None
    began: float = field(default_factory=time.perf_counter)

    @property
    def unseen_start(self) -> bool:
        """Whether the initial law is what is sought, or lies before the snapshots."""
        return self.t0 < self.data.times[0] or not self.sde.unknowns(self.data.columns, Architecture())

    def task(self, method: str | Method) -> Task:
        data, sde, method = self.data, self.sde, replace(self._method(method), **self.settings)
        same = self.same or method.pairs or (method.start == "previous" and method.transition != "flow")
        self._check(method, same)
        where = torch.device("cpu") if method.likelihood else self.device  # Searches for neighbours run there.
        frame = Frame.identity(data.columns, where) if method.published else Frame.around(data, where)
        if method.likelihood and sde.drift != "neural-time":
            frame = replace(frame, span=min(frame.span, PACE * float(np.median(np.diff(data.times)))))
        dynamics = sde.build(frame, method.architecture)
        if not dynamics.size and method.start != "learned":
            raise InputError("The equation has no unknowns. Name a parameter in it, or use start=learned.")

        def report(step: int, loss: float, theta: Tensor) -> None:
            if self.progress:
                equation = Equation(dynamics, theta[: dynamics.size])
                self.progress(Progress(step, method.steps + method.polish, loss, equation))

        clouds, ids = [], []
        for k, order in enumerate(orders(data, frame, self.seed, together=method.pairs and not data.ragged)):
            clouds.append(shuffled(data.clouds[k], order, frame))
            ids += [torch.from_numpy(data.ids[k][order])] if method.pairs and method.likelihood else []
        fades = tuple(region.fading(cloud, frame) for region, cloud in zip(self.windows, data.clouds, strict=False))
        times = tuple(map(frame.time, data.times))
        return Task(dynamics, times, tuple(clouds), method, self.seed, report, same, fades, ids=tuple(ids))

    def solve(self, task: Task) -> tuple[Estimate, Task]:
        """With the task as it was completed on the way."""
        method, first = task.method, starts(task, self.init)
        tasks = with_laws(task, task.dynamics.frame.time(self.t0))
        with torch.no_grad():
            if method.likelihood:
                return likelihood.estimate(task, first, informed=bool(self.init)), task
            if method.optimiser == "adam":
                task = replace(task, score=score.matched(task)) if method.transition == "flow" else next(tasks)
                found = polished(task, adam.estimate(replace(task, checkpoint=self.checkpoint), first[0]))
            else:
                found = moments.estimate(tasks, first)
        found = caveats.added(task, found)
        return replace(found, undetermined=found.undetermined | needs_speed(task, found.theta)), task

    def result(self, found: Estimate, task: Task, why: str) -> Fit:
        found = replace(found, warnings=(*found.warnings, *self.notes))
        return Fit.of(found, task, self.sde, self.data, self.budget, why, time.perf_counter() - self.began)

    def run(self, method: str | Method, why: str = "") -> Fit:
        return self.result(*self.solve(self.task(method)), why)

    def _method(self, method: str | Method) -> Method:
        if isinstance(method, Method):
            carried = method.start == "first" or self.settings.get("transition") in CARRIED
            return replace(method, start="previous") if self.same and carried else method
        data, sde = self.data, self.sde
        chosen = preset(method, sde.parametric, self.budget, sum(data.counts) / len(data.counts), data.dim)
        return chosen.suited(sde, self.same, data.labelled, self.unseen_start)

    def _check(self, method: Method, same: bool) -> None:
        data, t0 = self.data, self.t0
        method.check(self.sde, data.columns, len(data.times))
        for t, count in zip(data.times, data.counts, strict=True):
            if count < MIN_POINTS and not method.likelihood:
                raise InputError(
                    f"The snapshot at t = {t:g} has {count} point(s), and each needs at least {MIN_POINTS}."
                )
        if t0 < data.times[0] and method.start != "learned":
            raise InputError("These settings start from the snapshots. For an earlier t0, use start=learned.")
        if method.pairs and not data.labelled:
            raise InputError("Matching pairs needs labelled particles. Name their column with --id (in Python, id=).")
        if method.pairs and data.ragged and not method.likelihood:
            raise InputError(f"With ids, {method.name} needs every particle at every time. pairings does not.")
        if same and method.loss == "features" and self.sde.window is None and len(set(data.counts)) > 1:
            raise InputError(
                f"For moments these cannot be the same particles: the snapshots' sizes differ, {list(data.counts)}."
            )
