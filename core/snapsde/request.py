"""One call of `fit`, checked, and run by a given method."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from snapsde.equation import Equation
from snapsde.errors import InputError, unknown
from snapsde.methods import rows
from snapsde.methods.bounds import Bounds, Limits
from snapsde.methods.checkpoint import Checkpoint
from snapsde.methods.presets import Method, preset
from snapsde.methods.solving import solved
from snapsde.methods.task import Estimate, Task
from snapsde.model.frame import Frame
from snapsde.model.network import Architecture
from snapsde.model.sde import SDE
from snapsde.model.transitions import CARRIED
from snapsde.model.window import Window
from snapsde.result import Fit, Run
from snapsde.snapshots import FRESH_ONLY, Snapshots

MIN_POINTS = 10
MOST_LOSSES = 500
"""That a fit keeps, for its report."""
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
    bounds: Limits
    losses: list[tuple[int, float]] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)

    @property
    def unseen_start(self) -> bool:
        """Whether the initial law is what is sought, or lies before the snapshots."""
        return self.t0 < self.data.times[0] or not self.sde.unknowns(self.data.columns, Architecture())

    def task(self, method: str | Method) -> Task:
        data, sde, method = self.data, self.sde, replace(self._method(method), **self.settings)
        either = method.transition == "flow" or method.loss == "transport"
        same = self.same or method.pairs or (method.start == "previous" and not either)
        self._check(method, same)
        where = torch.device("cpu") if method.likelihood else self.device  # Searches for neighbours run there.
        frame = Frame.identity(data.columns, where) if method.published else Frame.around(data, where)
        if method.likelihood and sde.drift != "neural-time":
            frame = replace(frame, span=min(frame.span, PACE * float(np.median(np.diff(data.times)))))
        dynamics = sde.build(frame, method.architecture)
        if not dynamics.size and method.start != "learned":
            raise InputError("The equation has no unknowns. Name a parameter in it, or use start=learned.")

        self.losses.clear()

        def report(step: int, loss: float, theta: Tensor) -> None:
            self.losses.extend([(step, loss)] * math.isfinite(loss))
            if self.progress:
                equation = Equation(dynamics, theta[: dynamics.size])
                self.progress(Progress(step, method.steps + method.polish, loss, equation))

        clouds, ids, sample_weights, replicates = [], [], [], []
        for k, order in enumerate(rows.orders(data, frame, self.seed, together=method.pairs and not data.ragged)):
            if data.weights:
                order, heft = rows.repeated(order, data.weights[k], self.seed)
                sample_weights.append(torch.tensor(heft, device=where))
                if (worth := 1 / heft.mean()) < MIN_POINTS - 1e-6:
                    raise InputError(
                        f"At t = {data.times[k]:g}, the weights leave {worth:.1f} points of the {MIN_POINTS} needed."
                    )
            clouds.append(rows.shuffled(data.clouds[k], order, frame))
            ids += [torch.from_numpy(data.ids[k][order])] if method.pairs and method.likelihood else []
            replicates += [data.replicates[k][order]] if data.replicates else []
        fades = tuple(region.fading(cloud, frame) for region, cloud in zip(self.windows, data.clouds, strict=False))
        task = Task(dynamics, tuple(map(frame.time, data.times)), tuple(clouds), method, self.seed, report, same, fades)
        groups = tuple(torch.tensor(own, device=where) for own in rows.groups(replicates)) if replicates else ()
        bounds = Bounds.of(dynamics, self.bounds) if self.bounds else None
        return replace(task, ids=tuple(ids), sample_weights=tuple(sample_weights), groups=groups, bounds=bounds)

    def solve(self, task: Task) -> tuple[Estimate, Task]:
        """With the task as it was completed on the way."""
        return solved(task, self.init, task.dynamics.frame.time(self.t0), self.checkpoint)

    def result(self, found: Estimate, task: Task, why: str) -> Fit:
        found, seconds = replace(found, warnings=(*found.warnings, *self.notes)), time.perf_counter() - self.began
        run = Run(
            why,
            self.budget,
            seconds,
            found.losses or tuple(self.losses[:: 1 + len(self.losses) // MOST_LOSSES]),
            dict(self.bounds),
        )
        return Fit.of(found, task, self.sde, self.data, run)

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
        if same and (data.weights or data.replicates):
            raise InputError(FRESH_ONLY)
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
