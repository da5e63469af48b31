"""The choice of method. docs/evidence.md has the evidence."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from snapsde.data.snapshots import MAX_SNAPSHOTS, Snapshots
from snapsde.errors import InputError
from snapsde.estimators.assembly import FEW_COLUMNS, LIKELIHOOD_DIMENSIONS, MIN_POINTS, Options, assembled
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.likelihood import BLURRED, Likelihood
from snapsde.estimators.method import BY_MOMENTS, unfiltered
from snapsde.inference.estimate import Estimate
from snapsde.inference.stationarity import stationary
from snapsde.model.dynamics import Dynamics
from snapsde.model.sde import SDE
from snapsde.objectives.neighbours import recognisable
from snapsde.optimize.monitor import Monitor

ALWAYS_TRIED = 500
"""Points in a snapshot. With more, a quick look at their neighbours decides whether to try pairing them."""
MOST_ENTRIES = 2 * 10**7
"""Points × coordinates², above which `moments` is much the faster."""
MOST_PRODUCTS = 5 * 10**6
"""Likewise, points × coordinates³, where the drift is not affine and so each point has a covariance of its own."""
FEW_TIMES, MANY_POINTS = 12, 200
"""For a Gaussian process, so few snapshots of so many points are taken to lie far apart."""
SHORT = 0.35
"""The longest median move in a film, as a share of the population's spread."""
TRIED_MOVES = 3000
"""So many show an error that adds a tenth to the diffusion's level."""
MISFIT = 0.05
"""χ² beyond chance, for each point of a snapshot. With less, a network is close, however surely it is rejected."""

TRUSTED = "That its particles are the same is taken on trust"
REJECTED = (
    "moments was tried first, and rejected this model ({}): no one equation leads from the first snapshot to all the "
    "rest. transport only carries each snapshot to the next."
)

Choice = tuple[Estimator, Estimate, str]
"""With the reason for it."""


def first(sde: SDE, model: Dynamics, seen_again: bool, unseen_start: bool, labelled: bool = True) -> tuple[str, str]:
    """The method to try first, and why. Only `moments` learns what the others must take from the snapshots."""
    plain = not (sde.distorted or sde.jumps or unseen_start or (sde.neural and model.growth))
    if not seen_again and plain and sde.neural and model.frame.dim > FEW_COLUMNS:
        return "transport", f"it restrains a network best in more than {FEW_COLUMNS} dimensions"
    if not seen_again:
        return "moments", "it is the most accurate, and it tests the model"
    if (
        beyond := unfiltered(sde, labelled)
        or "an initial distribution" * unseen_start
        or "growth" * bool(model.growth and sde.neural)
    ):
        return "moments", f"pairings cannot model {beyond}"
    if model.interacts:
        return "moments", "pairings cannot model particles that interact"
    return "pairings", "it learns the most from particles that are seen again"


def chosen(data: Snapshots, sde: SDE, options: Options, assemble: Callable[[str], Estimator]) -> Choice:
    def run(name: str, why: str) -> Choice:
        return (estimator := assemble(name)), estimator.estimate(), why

    design, again, film = data.conditions, options.same or data.labelled, len(data.times) > MAX_SNAPSHOTS
    name, why = first(sde, sde.outline(data.columns, data.times, design), again, options.unseen_start, data.labelled)
    if name != "pairings":
        if data.ragged or (again and film):
            raise InputError(
                f"Only pairings takes {'so long a film' if film else 'tracks with gaps'}, and {why}. {BY_MOMENTS}"
            )
        choice = estimator, found, _ = run(name, why)
        network = sde.neural and not sde.jumps and sde.grows == "none" and estimator.method.start == "first"
        if network and (test := found.test) and test.rejected and test.chi2 - test.dof > MISFIT * np.mean(data.counts):
            estimator, other, why = run("transport", "moments found no one equation for all the snapshots")
            return estimator, other.warned(REJECTED.format(test)), why
        return choice

    counts, learned = data.counts, sde.distorted or sde.hidden
    steady = min(counts) >= MIN_POINTS and all(counts[a] == counts[b] for a, b in design.gaps) and not data.ragged
    either = steady and not (film or (data.labelled and learned and design.names))
    apart = sde.flexible and len(data.times) <= FEW_TIMES and min(data.counts) >= MANY_POINTS
    wide = sde.flexible and data.dim > LIKELIHOOD_DIMENSIONS
    many = data.labelled and (apart or sum(counts) * data.dim**2 > MOST_ENTRIES)
    if either and (wide or (many and not _needs_filter(data, sde, options))):
        return run("moments", "it is much faster than pairings on so many particles")
    if either and learned and len(design.gaps) == len(design.starts):
        return run("moments", "a filter needs a third snapshot")
    pairings = assemble("pairings")
    series = pairings.space.series
    costly = not pairings.space.dynamics.drift.affine and sum(counts) * data.dim**3 > MOST_PRODUCTS
    if either and costly and not (data.labelled or learned or len(counts) > FEW_TIMES or stationary(series).any()):
        choice = run("moments", f"it is much faster than pairings in so many dimensions. {TRUSTED}")
        if not choice[1].refusal:
            return choice
    quick_look = not (data.labelled or options.init) and (apart or min(data.counts) > ALWAYS_TRIED)
    if quick_look and isinstance(pairings, Likelihood) and not recognisable(series):
        found = pairings.forgotten(pairings.starts[0])
    else:
        found = pairings.estimate()
    # Unlabelled and at rest, a population shows its speed to nothing but a pairing.
    failed = found.refusal or (found.biased and BLURRED not in found.hints)
    if not (either and failed) or (not data.labelled and stationary(series).all()):
        return pairings, found, why
    if not found.refusal:
        rejected = f", whose test rejected the model: {found.test}" * bool(found.test and found.test.rejected)
        return run("moments", f"the gaps are too long for the Gaussian transition of pairings{rejected}")
    return run("moments", f"the gaps are too long to pair so dense a population. {TRUSTED}")


def _needs_filter(data: Snapshots, sde: SDE, options: Options) -> bool:
    """Whether whole tracks are a film with an error or hidden coordinates, which `moments` sees less of, or nothing."""
    gaps = data.conditions.gaps
    size = max(TRIED_MOVES // len(gaps), 2 * MIN_POINTS)
    some = data.rows([np.arange(count) % (1 + count // size) == 0 for count in data.counts])
    moves = np.concatenate([some.clouds[b] - some.clouds[a] for a, b in gaps])
    if (np.median(abs(moves), 0) > SHORT * np.concatenate(some.clouds).std(0)).any():
        return False
    if sde.distorted or sde.hidden:
        return True
    if sde.networks or (sde.flexible and data.dim > FEW_COLUMNS):  # A trial would be slow.
        return False
    return BLURRED in assembled(some, sde, "pairings", replace(options, settings={}), Monitor()).estimate().hints
