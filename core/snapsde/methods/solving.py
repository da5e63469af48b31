"""Runs a task's optimiser, again where parameters must be held, and says what its estimate leaves open."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from snapsde.methods import adam, caveats, moments, score
from snapsde.methods.checkpoint import Checkpoint
from snapsde.methods.laws import with_laws
from snapsde.methods.likelihood import estimate as likelihood
from snapsde.methods.refinement import last_layer_refined
from snapsde.methods.starting import guesses, starts
from snapsde.methods.stationarity import speeds
from snapsde.methods.task import Estimate, Task
from snapsde.methods.undetermined import explained
from snapsde.methods.visibility import unseen_share

BRISK = 3.0
"""Times its start: a noise level at which a population at rest forgets its first snapshot within the record."""
AT_BOUND = "At a bound: {}. The data would go further, so error bars that ignore the bound are only a guide."


@torch.no_grad()
def solved(task: Task, init: Mapping[str, float], t0: float, checkpoint: Checkpoint | None) -> tuple[Estimate, Task]:
    """With the task as it was completed on the way. `t0` is in the frame."""
    method, first = task.method, starts(task, init)

    def run(task: Task, first: Sequence[Tensor]) -> tuple[Estimate, Task]:
        tasks = with_laws(task, t0)
        if method.likelihood:
            return likelihood.estimate(task, first, informed=bool(init or task.pinned)), task
        if method.optimiser != "adam":
            return moments.estimate(tasks, first, lambda: guesses(task, first[0], init)), task
        task = replace(task, score=score.matched(task)) if method.transition == "flow" else next(tasks)
        found = adam.estimate(replace(task, checkpoint=None if task.pinned else checkpoint), first[0])
        return found if task.bounds else last_layer_refined(task, found), task

    found, done = run(task, first)
    if (bounds := task.bounds) and not found.refusal:
        # Gauss-Newton never leaves the bounds. The other optimisers run again, with what left them held there.
        while method.optimiser != "gauss-newton" and (
            new := {*bounds.outside(found.theta).nonzero()[:, 0].tolist()} - {*done.pinned}
        ):
            found, done = run(replace(task, pinned=(*done.pinned, *new)), [bounds.clipped(found.theta)])
        found = replace(found, theta=bounds.clipped(found.theta))
        if held := [*compress(task.dynamics.names, bounds.outside(found.theta, -1e-6))]:
            found = replace(found, warnings=(*found.warnings, AT_BOUND.format(", ".join(held))))
    if method.likelihood:
        return explained(replace(done, method=replace(method, pairs=True)), found), done
    if method.optimiser == "gauss-newton" and not found.refusal and (pins := _pins(speeds(task, found.theta))):
        # At rest, the search may end where nothing moves at all, and that shows no ratio of drift to noise either.
        brisk = first[0].clone()
        brisk[pins] *= BRISK
        if not (bounds and bounds.outside(brisk).any()):
            again = run(replace(task, pinned=tuple(pins)), [brisk])[0]
            found = again if again.converged and again.test and not moments.fits_poorly(again) else found
    found = explained(done, caveats.added(done, found))
    return replace(found, unseen=None if found.undetermined else unseen_share(done, found.theta)), done


def _pins(ways: Tensor) -> list[int]:
    """One parameter for each independent way of speeding up. The last is a noise level."""
    pins: list[int] = []
    for way in ways:
        if not way[pins].any():
            pins.append(int(way.nonzero().max()))
    return pins
