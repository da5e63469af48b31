"""`fit`: from snapshots, a model and a method to a result; and the choice of method."""

from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from snapsde.errors import InputError, unknown, whole
from snapsde.methods.bounds import Limits
from snapsde.methods.checkpoint import Checkpoint
from snapsde.methods.likelihood.estimate import forgotten
from snapsde.methods.likelihood.neighbours import recognisable
from snapsde.methods.presets import METHODS, Method
from snapsde.methods.starting import starts
from snapsde.methods.stationarity import still
from snapsde.model import window
from snapsde.model.sde import NETWORKS, SDE
from snapsde.reading import Source, read
from snapsde.request import MIN_POINTS, Progress, Request, find_device
from snapsde.result import Fit
from snapsde.snapshots import Snapshots, numbers

ALWAYS_TRIED = 500
"""Points in a snapshot. With more, a quick look at their neighbours decides whether to try pairing them."""
MOST_ENTRIES = 2 * 10**7
"""Points × coordinates², above which `moments` is much the faster."""
FEW_COLUMNS = 3
MISFIT = 0.05
"""χ² beyond chance, for each point of a snapshot. With less, a network is close, however surely it is rejected."""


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
    progress: Callable[[Progress], None] | None = None,
    checkpoint: Checkpoint | None = None,
) -> Fit:
    """Learns `sde` (by default a neural drift with diagonal noise) from snapshots.

    `method` is a name, or a `Method` with every setting. `t0` is the time of a learned initial law, and `init` has
    starting values for named parameters, as `bounds` has (lowest, highest), with None for no limit. With
    `same_particles`, every snapshot shows the same particles, unlabelled.
    A fit that runs out of `steps` returns with `converged` false. One by Adam goes on from its `checkpoint`.
    """
    data, sde = data if isinstance(data, Snapshots) else read(data), sde or SDE()
    if not isinstance(method, Method) and method not in ("auto", *METHODS):
        raise unknown("method", method, ("auto", *METHODS))
    if len(data.times) < 2:
        raise InputError(f"There is one snapshot, at t = {data.times[0]:g}. Learning dynamics needs at least two.")
    if (t0 := data.times[0] if t0 is None else float(numbers(t0, "t0"))) > data.times[0]:
        raise InputError(f"t0 = {t0:g} is after the first snapshot, at t = {data.times[0]:g}.")
    each, given = window.windows(sde.window, data.columns, data.times), sum(data.counts)
    data = window.restrict(data, each, MIN_POINTS) if each else data
    outside = given - sum(data.counts)
    notes = (f"{outside:,} of the {given:,} points lie outside the window, and were left out.",) * bool(outside)
    if lone := [f"{t:.10g}" for t, own in zip(data.times, data.replicates, strict=False) if own.min() == own.max()]:
        notes += (
            f"There is one replicate at t = {', '.join(lone)}, so no variation between replicates is counted there.",
        )
    asked = {"steps": steps, "transition": transition, "weights": snapshot_weights}
    settings = {name: value for name, value in asked.items() if value is not None}
    seed, where = whole("seed", seed, 0), find_device(device)
    request = Request(
        data,
        sde,
        each,
        budget,
        settings,
        seed,
        where,
        same_particles,
        t0,
        init or {},
        progress,
        notes,
        checkpoint,
        bounds or {},
    )
    return _auto(request) if method == "auto" else request.run(method)


def _for_fresh(request: Request) -> Fit:
    """docs/evidence.md has the evidence. Only `moments` learns what `transport` must take from the snapshots."""
    data, sde = request.data, request.sde
    network = not isinstance(sde.drift, str) or sde.drift in NETWORKS
    plain = network and not (sde.distorted or request.unseen_start) and sde.noise == "brownian"
    if plain and data.dim > FEW_COLUMNS:
        return request.run("transport", f"it restrains a network best in more than {FEW_COLUMNS} dimensions")
    found, task = request.solve(request.task("moments"))
    if plain and (test := found.test) and test.rejected and test.chi2 - test.dof > MISFIT * np.mean(data.counts):
        why = f"moments found no one equation that leads from the first snapshot to all the rest: {test}"
        return request.run("transport", why)
    return request.result(found, task, "it is the most accurate, and it tests the model")


def _auto(request: Request) -> Fit:
    """`pairings` where particles can be followed over a short gap, and otherwise `moments`."""
    data, sde = request.data, request.sde
    if not (request.same or data.labelled):
        return _for_fresh(request)
    if sde.distorted or sde.noise != "brownian" or request.unseen_start:
        return request.run("moments", "pairings cannot model jumps, measurement noise, a window or an initial law")
    either = min(data.counts) >= MIN_POINTS and len(set(data.counts)) == 1 and not data.ragged
    if either and data.labelled and sum(data.counts) * data.dim**2 > MOST_ENTRIES:
        return request.run("moments", "it is much faster than pairings on so many particles")

    task = request.task("pairings")
    quick_look = not (data.labelled or request.init) and min(data.counts) > ALWAYS_TRIED
    if quick_look and not recognisable([cloud.T.double() for cloud in task.clouds]):
        found = forgotten(task, starts(task, {})[0], 0)
    else:
        found = request.solve(task)[0]
    # Unlabelled and at rest, a population shows its speed to nothing but a pairing.
    if not (either and (found.refusal or found.strained)) or (not data.labelled and still(task).all()):
        return request.result(found, task, "it learns the most from particles that are seen again")
    if not found.refusal:
        return request.run("moments", "the gaps are too long for the Gaussian transition of pairings")
    why = "the gaps are too long to pair so dense a population. That its particles are the same is taken on trust"
    return request.run("moments", why)
