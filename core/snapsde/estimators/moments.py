"""The method of simulated moments for named parameters: where to search, and which minimum to refine."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

from torch import Tensor

from snapsde._accel.threads import whole_jobs
from snapsde.estimators import coarse
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.matching import GOOD, Matching
from snapsde.estimators.mixtures import mixtures
from snapsde.estimators.starting import MOST_GUESSED, guesses
from snapsde.inference.error_bars import WRONG, with_errors
from snapsde.inference.estimate import Estimate
from snapsde.inference.freshness import FRESH, looks_fresh
from snapsde.inference.identifiability import explained, helpful_snapshot
from snapsde.inference.profile import profiled
from snapsde.inference.shape import too_simple
from snapsde.inference.stationarity import speeds
from snapsde.objectives.ensemble import feature_loss
from snapsde.simulation.experiment import Experiment

POOR = 1e-3
"""Below this p-value, a minimum may be only a local one."""
ALIKE, CONFIRMED = 0.05, 2
"""Restarts end once so many more have come within this share of the best misfit."""
DOUBT = 1.2
"""Above this χ² per degree of freedom, the particles may not be the same ones as was said."""
BRISK = 3.0
"""Times its start: a noise level at which a population at rest forgets its first snapshot within the record."""


class Moments(Estimator):
    slack = math.inf
    """Gauss-Newton steps along a bound, and never leaves it."""
    enough = GOOD

    def threads(self) -> AbstractContextManager[None]:
        return whole_jobs() if self.space.dynamics.frame.device.type == "cpu" else nullcontext()

    def minimise(self, first: Sequence[Tensor]) -> Estimate:
        """While a test rejects it or the model, a learned law gains a Gaussian, and keeps it if Akaike's rule does."""
        if self.method.start != "learned":
            return self._solved(self.experiment(), first[0])
        laws = mixtures(self.space.series, self.t0)
        best = self._solved(self.experiment(law := next(laws)), first[0])
        while best.test and (richer := next(laws, None)):
            if not (best.test.rejected or (best.too_simple and best.too_simple())):
                break
            found, added = (
                self._solved(self.experiment(richer), best.theta, False),
                len(richer.after(first[0])) - len(law.after(first[0])),
            )
            if not (found.test and best.test.chi2 - found.test.chi2 > 2 * added * found.test.misfit):
                break
            law, best = richer, found
        return best

    def _solved(self, experiment: Experiment, first: Tensor, restart: bool = True) -> Estimate:
        """Searches from the `first`, and from many more starts if that fits poorly. Then it refines the best."""
        dynamics, loss = self.space.dynamics, feature_loss(experiment, self.space.series, self.method.order)
        whole = self.method.start == "first" and not (dynamics.frame.hidden or dynamics.growth)
        gaps = replace(self, method=replace(self.method, start="previous")).experiment() if whole else None
        matching = Matching(experiment, loss, self.space, self.monitor, self.seed, self.method.paths, gaps, self.enough)
        begin = experiment.start.after(first)
        if dynamics.size > len(loss.target):
            reason = (
                f"The model has {dynamics.size} parameters, and these data support only {len(loss.target)} features."
            )
            return replace(Estimate.at(experiment, begin), undetermined=frozenset(dynamics.names)).warned(reason)

        def others() -> Tensor:
            return (
                guesses(self.space, first, self.init, self.seed) if dynamics.size <= MOST_GUESSED else first[None][:0]
            )

        if (
            restart
            and not (self.init or self.space.pinned)
            and (width := coarse.spread(experiment, loss)) < coarse.TIGHT
        ):
            begin = coarse.near_the_means(experiment, self.space, width, begin, others, self.seed)
        nearer = self._gap_by_gap(begin[: dynamics.size]) if restart and not self.init else None
        misfit, theta = matching.search(begin if nearer is None else experiment.start.after(nearer))
        if nearer is not None and misfit > GOOD:
            misfit, theta = min((misfit, theta), matching.search(begin), key=lambda own: own[0])
        found = None if misfit > WRONG else self._finished(matching, theta, misfit)
        # A simple initial distribution is often rejected, and is enriched instead.
        doubtful = restart and (not found or (not (experiment.start.learned or found.refusal) and _poor(found)))
        if doubtful and dynamics.size > MOST_GUESSED:
            found = found or self._finished(matching, theta, misfit)
            return found.without(f"other starting values, because there are over {MOST_GUESSED} parameters")
        repeats = 0
        for other, at in matching.restarts(others()) if doubtful else ():
            if other < misfit - 0.1 * min(misfit, 1) - 0.01 * misfit:
                misfit, theta, found, repeats = other, at, None, 0
            elif other < (1 + ALIKE) * misfit:
                repeats += 1
            if (found is None and misfit < GOOD) or repeats == CONFIRMED:
                break
        return found or self._finished(matching, theta, misfit)

    def _gap_by_gap(self, first: Tensor) -> Tensor | None:
        """A start for a fit with measurement noise: the search that takes each noisy snapshot as it stands."""
        dynamics, series = self.space.dynamics, self.space.series
        if not dynamics.observations or series.tapers or dynamics.frame.hidden or dynamics.growth:
            return None
        levels = (k for each in dynamics.observations for k in dynamics.terms[each].tolist())
        own = replace(self.pinning([*{*self.space.pinned, *levels}]), method=replace(self.method, start="previous"))
        loss = feature_loss(gaps := own.experiment(), series, self.method.order)
        return Matching(gaps, loss, own.space, self.monitor, self.seed, self.method.paths).search(first)[1]

    def _finished(self, matching: Matching, theta: Tensor, misfit: float) -> Estimate:
        minimum = matching.refine(self.space.with_positive_signs(theta), misfit)
        found, test = with_errors(minimum), minimum.estimate.test
        unpaired = self.method.start == "previous" and not self.method.pairs
        if (
            unpaired
            and test
            and (minimum.wrong or test.chi2 > DOUBT * (test.dof - len(theta)))
            and looks_fresh(minimum)
        ):
            return replace(found, converged=False, refusal=FRESH)
        if matching.experiment.start.learned:
            found = replace(found, too_simple=partial(too_simple, minimum, self.seed))
        return profiled(found, self.space, self.seed, minimum)

    def explained(self, found: Estimate) -> Estimate:
        found = self._at_a_brisk_pace(found)

        def helpful(weak: list[str]) -> str | None:
            if self.method.start != "first" or self.space.series.design.names:
                return None
            return helpful_snapshot(self.experiment(), self.space, found.theta, weak, self.method.order, self.seed)

        return explained(found, self.space, self.resting, helpful)

    def _at_a_brisk_pace(self, found: Estimate) -> Estimate:
        """At rest, the search may end where nothing moves at all, and that shows no ratio of drift to noise either.

        So it is run again, with one parameter held for each way of speeding up. The last of each is a noise level.
        """
        pins: list[int] = []
        for way in () if found.refusal else speeds(self.space, self.resting, found.theta):
            pins += [] if way[pins].any() else [int(way.nonzero().max())]
        brisk = self.starts[0].clone()
        brisk[pins] *= BRISK
        if not pins or (self.space.bounds and self.space.bounds.outside(brisk).any()):
            return found
        again = self.pinning(pins).attempt([brisk])
        return found if not again.test or _poor(again) else again


def _poor(found: Estimate) -> bool:
    return not found.converged or bool(found.test and found.test.p_value is not None and found.test.p_value < POOR)
