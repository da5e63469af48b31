"""Empirical Bayes for a model with a Gaussian process: where to start, and which reading of the data to believe."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from snapsde._accel.threads import whole_jobs
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.mixtures import mixtures
from snapsde.estimators.starting import along_transport, at_rest
from snapsde.inference import bands
from snapsde.inference.estimate import Estimate
from snapsde.inference.identifiability import explained
from snapsde.inference.sharing import prior_gain
from snapsde.model.dynamics import Dynamics
from snapsde.model.noise import Triangular
from snapsde.model.process import Process
from snapsde.model.term import Term
from snapsde.objectives.posterior import FeaturePosterior
from snapsde.objectives.priors import Unknowns
from snapsde.objectives.shooting import Fidelity, Shooting
from snapsde.objectives.space import ParameterSpace
from snapsde.optimize.line_search import LineSearch, Searched
from snapsde.simulation.experiment import Experiment

ROUGH, FINE = Fidelity(2**10, 2**11, 2**10, 0.03, 2), Fidelity(2**15, 12_000, 3000, 0.02, 4)
SEARCH, REFINEMENT = (LineSearch(0.3), 12), (LineSearch(0.04), 6, 18)
"""Each with its most steps, and how many more it may take while those gain much."""
EXTENSION = (LineSearch(0.04), 4, 18)
"""Likewise, for growth added to a refined fit."""
RELEASED = 3.5
"""The log variance with which a search for deviations begins, over their first guess."""
SETTLED = 0.3
"""A last step may gain this much χ² for each unknown. A draw from the posterior differs by 1."""
POOR = 1.5
"""Above this χ² per degree of freedom, a search tries what one fixed field without growth leaves out."""
DECISIVE = 100.0
"""A difference in log evidence that a rough search can be trusted with."""
LASTING: tuple[Hashable, ...] = ("discrepancy", ("drift", "deviation"), ("drift", "shift"))
"""What refinement keeps of a search's prior."""
OCCAM = 2.0
"""What growth must gain in log evidence to be as likely as none, since its variances were chosen to gain."""
SHARED = 3.0
"""What a full diffusion must gain in log evidence: odds of 20, since the Jacobians' noise counts in that too."""
NEGLIGIBLE = 0.02
"""A reading that is less probable than this is dropped."""
LEAST_SHARE = 1 / 3
"""Of the draws, for one that is kept. With less, a 95% band about the other would not reach it."""
FEW_DIMENSIONS = 3
"""In no more, an operation is too small to split among threads."""
UNCHANGED = (
    "The snapshots differ by no more than chance, so they show the population's shape and not its speed, and no drift "
    "is given. Measure more particles; or disturb the population and measure while it relaxes; or follow the same "
    "particles (--same-particles or --id); or give the noise level in numbers."
)

Start = Callable[[ParameterSpace, Tensor, bool], Tensor]


@dataclass(frozen=True, eq=False)
class Reading:
    """Where a search ended, with growth or without."""

    objective: FeaturePosterior
    theta: Tensor
    settled: bool

    @property
    def dynamics(self) -> Dynamics:
        return self.objective.unknowns.space.dynamics

    @cached_property
    def poor(self) -> bool:
        return bands.goodness(self.objective, self.theta, places=False).misfit > POOR


@dataclass(frozen=True, eq=False)
class Weighed:
    """One reading, or one without growth and one with it; and growth's log `odds`, if it was tested."""

    readings: list[Reading]
    odds: float | None

    @property
    def chances(self) -> list[float]:
        return torch.tensor([0, self.odds]).softmax(0).tolist() if self.readings[1:] else [1]

    @property
    def best(self) -> Reading:
        return self.readings[self.chances.index(max(self.chances))]


@dataclass(frozen=True, eq=False)
class Lead:
    """All that refinement needs of a rough reading, whose matrices are large."""

    theta: Tensor
    shooting: Shooting
    space: ParameterSpace
    eta: dict[Hashable, float]
    whites: list[Tensor]

    @classmethod
    def of(cls, rough: Reading) -> Self:
        """The prior is learned afresh, since the search has shaped it to the noise of its Jacobian."""
        own = rough.objective
        eta = {name: value for name, value in own.eta.items() if name in LASTING}
        return cls(rough.theta, own.shooting, own.unknowns.space, eta, own.last.whites)

    def under(self, diffusion: Term) -> Self:
        other = (own := self.space.dynamics).with_diffusion(diffusion)
        space, shooting = replace(self.space, dynamics=other), self.shooting.of_model(other)
        return replace(self, theta=_resized(self.theta, own, other), shooting=shooting, space=space)


@dataclass(frozen=True, eq=False)
class Bayes(Estimator):
    """Growth is `optional` if the evidence is to decide on it. With `sharing`, it may also prefer a full diffusion."""

    optional: bool = False
    sharing: bool = False

    def minimise(self, first: Sequence[Tensor]) -> Estimate:
        dynamics, series = self.space.dynamics, self.space.series
        experiment = self.experiment(next(mixtures(series, self.t0)) if self.method.start == "learned" else None)
        if dynamics.drift in dynamics.processes and dynamics.diffusion.size and self.resting.all():
            return replace(Estimate.at(experiment, experiment.start.after(first[0])), refusal=UNCHANGED)
        if self.pilot and not self.space.pinned:
            first = [torch.cat([(named := self.pilot().theta), first[0][len(named) :]])]
        with whole_jobs() if dynamics.frame.dim <= FEW_DIMENSIONS else nullcontext():
            lead, shared, rival, odds = self._leads(experiment, first[0])
            own = self._refined(lead)
            full = shared and self._refined(shared, own.objective.shooting.of_model(shared.space.dynamics))
            if not full or (gain := _odds_of_sharing(own, full)) <= SHARED:
                return self._averaged(experiment, self._weighed(own, rival, odds))
            found = self._weighed(full, None, odds)
            if found.readings[1:] and gain < DECISIVE:
                # Shared noise can stand in for growth. So growth alone gets a search too, from the same drift.
                theta = _resized(found.readings[1].theta, found.readings[1].dynamics, dynamics)
                rival = Lead.of(self._searched(lead.shooting.of_model(dynamics), theta))
                if _odds_of_sharing((diagonal := self._weighed(own, rival, odds)).best, found.best) <= SHARED:
                    found = diagonal
            return self._averaged(experiment, found)

    def _leads(self, experiment: Experiment, first: Tensor) -> tuple[Lead, Lead | None, Lead | None, float | None]:
        """The one to refine; rivals with shared noise and with growth, if likelier; and growth's decisive log odds."""
        whole, series = experiment.dynamics, self.space.series
        plain = whole.without_growth() if self.optional else whole
        shooting = Shooting.of(replace(experiment, dynamics=plain), series, self.method.order, self.seed, ROUGH)

        def searched(dynamics: Dynamics, start: Start, deviating: bool = False) -> Reading:
            theta = start(replace(self.space, dynamics=dynamics), first[: dynamics.size], bool(self.init))
            return self._searched(shooting.of_model(dynamics), experiment.start.after(theta), deviating)

        # First for one field, since deviations would let each gap settle on a field of its own. But where no one field
        # will do, the search for it has bent the paths, so that for deviations begins afresh.
        starts = (
            (at_rest, along_transport) if isinstance(whole.drift, Process) and not whole.frame.hidden else (at_rest,)
        )
        rivals = [searched(plain, start) for start in starts]
        better = starts[rivals.index(best := (fixed := _likeliest(rivals)))]
        if (poor := best.poor) and whole.breaks:
            best = _likeliest([best, searched(plain, starts[-1], deviating=True)])
        # Growth and drift can stand in for each other, so a poor fit with no growth may not lead to the one with it.
        # Nor may a search with growth win only because it has gone further.
        if self.optional and poor and _odds(best, rival := searched(whole, better)) > 0:
            best = _likeliest([best, self._searched(shooting, _resized(rival.theta, whole, plain))])
            if (odds := _odds(best, rival)) > DECISIVE and best.poor:
                return Lead.of(rival), self._shared(rival, rival), None, odds
            return Lead.of(best), self._shared(fixed, best), Lead.of(rival) if odds > 0 else None, None
        return Lead.of(best), self._shared(fixed, best), None, None

    def _shared(self, begun: Reading, best: Reading) -> Lead | None:
        """A search that has `begun` goes on with a full diffusion. It leads if it gains, and the `best` is in reach.

        A score test would not do: once the drift has stood in for shared noise, it leaves almost no slope towards that.
        """
        if not self.sharing:
            return None
        lead = Lead.of(begun).under(Triangular(frame := begun.dynamics.frame, frame.dim, softplus=False))
        full = self._searched(lead.shooting, lead.theta, afresh=False)
        hopeful = _odds_of_sharing(begun, full) > 0 and (best is begun or _odds_of_sharing(best, full) > -DECISIVE)
        return Lead.of(full) if hopeful else None

    def _weighed(self, none: Reading, rival: Lead | None, odds: float | None) -> Weighed:
        """Unless growth is decided, a refined fit with `none` is set beside one with growth on the same steps."""
        if not self.optional or odds is not None:
            return Weighed([none], odds)
        own, whole = none.objective, self.space.dynamics.with_diffusion(none.dynamics.diffusion)
        theta, shooting = _resized(none.theta, none.dynamics, whole), own.shooting.of_model(whole)
        if rival:
            grown = self._refined(rival, shooting)
        else:
            objective = FeaturePosterior(shooting, Unknowns(replace(self.space, dynamics=whole)), own.eta)
            grown = self._run(objective, theta, *EXTENSION)
        return Weighed([none, grown], grown.objective.gain(grown.theta, own, theta) - OCCAM)

    def _searched(self, shooting: Shooting, theta: Tensor, deviating: bool = False, afresh: bool = True) -> Reading:
        """One leg through all the snapshots is less linear than one gap, so it may take longer."""
        unknowns = Unknowns(replace(self.space, dynamics=shooting.dynamics), deviating, dispersion=False)
        eta: dict[Hashable, float] = {("drift", "deviation"): RELEASED} if deviating else {}
        objective = FeaturePosterior(
            shooting.resolved(theta, afresh=True) if afresh else shooting, unknowns, eta, rough=True
        )
        return self._run(objective, theta, SEARCH[0], SEARCH[1] * (2 if self.method.start == "learned" else 1))

    def _refined(self, lead: Lead, like: Shooting | None = None) -> Reading:
        """On the steps of a rival, if there is one to be `like`. Their error is measured before and after two steps."""
        shooting = like or replace(lead.shooting, fidelity=FINE).resolved(lead.theta, afresh=True)
        objective = FeaturePosterior(shooting.corrected(lead.theta, lead.whites), Unknowns(lead.space), lead.eta)
        theta = self._run(objective, lead.theta, REFINEMENT[0], 2).theta
        objective.shooting = objective.shooting.corrected(theta, objective.last.whites)
        return self._run(objective, theta, *REFINEMENT)

    def _run(
        self, objective: FeaturePosterior, theta: Tensor, optimizer: LineSearch, most: int, more: int = 0
    ) -> Reading:
        report, dynamics, whole = self.monitor.report, objective.unknowns.space.dynamics, self.space.dynamics
        self.monitor.report = report and (lambda k, end, loss, at: report(k, end, loss, _resized(at, dynamics, whole)))
        until = self.monitor.steps + most

        def ended(now: Searched) -> bool:
            return now.settled or (self.monitor.steps >= until and now.gain < SETTLED)

        end = self.monitor.run(optimizer, objective, theta, most + more, ended, objective)
        self.monitor.report = report
        if not objective.begun:  # The steps had run out.
            objective.propose(theta)
        return Reading(objective, end.theta, end.gain < SETTLED)

    def _averaged(self, experiment: Experiment, weighed: Weighed) -> Estimate:
        """The likeliest one's estimate, with draws from each by its probability."""
        kept = [pair for pair in zip(weighed.readings, weighed.chances, strict=True) if pair[1] > NEGLIGIBLE]
        best, dynamics = weighed.best, kept[-1][0].dynamics
        shares = [min(max(chance, LEAST_SHARE), 1 - LEAST_SHARE) for _, chance in kept] if kept[1:] else [1]
        each = [
            _resized(bands.draws(own.objective, own.theta, share, self.seed), own.dynamics, dynamics)
            for (own, _), share in zip(kept, shares, strict=True)
        ]
        step = max(leg.experiment.grid.longest for leg in best.objective.shooting.legs)
        found = Estimate.at(replace(experiment, dynamics=dynamics), _resized(best.theta, best.dynamics, dynamics))
        test = bands.goodness(best.objective, best.theta)
        found = replace(found, converged=best.settled, step=step, test=test, growth_evidence=weighed.odds)
        found = replace(found, complexity=best.objective.complexity(best.theta))
        return bands.with_draws(found, replace(self.space, dynamics=dynamics), torch.cat(each)[:, : dynamics.size])

    def explained(self, found: Estimate) -> Estimate:
        """A field with no formula can carry one snapshot to one other under any noise."""
        dynamics, space = found.experiment.dynamics, self.space
        if found.refusal or dynamics.drift not in dynamics.processes:
            return explained(found, replace(space, dynamics=dynamics), self.resting, lambda weak: None)
        one_gap = len(space.series.gaps) == len(space.series.design.followed) and not self.method.pairs
        lost = found.undetermined | {*(dynamics.diffusion.names if one_gap else ())}
        return replace(found, undetermined=lost, advice=("Measure at more times.",) * bool(lost))


def _resized(theta: Tensor, own: Dynamics, other: Dynamics) -> Tensor:
    """For the other model: with zeros for a growth rate that `own` lacks, or without one that only it has.

    Between a diagonal and a full diffusion, each coordinate keeps its level of noise.
    """
    if (noise := own.diffusion) is not (wanted := other.diffusion):
        before, levels, after = theta.tensor_split([first := int(own.slots[1][0]), first + noise.size], -1)
        levels = noise.levels(levels) if isinstance(noise, Triangular) else levels
        if isinstance(wanted, Triangular):
            levels = levels[..., wanted.rows] * (wanted.rows == wanted.columns)
        theta, own = torch.cat([before, levels, after], -1), own.with_diffusion(wanted)
    model, law = theta.tensor_split([own.size], -1)
    return torch.cat([torch.nn.functional.pad(model, (0, other.size - own.size)), law], -1)


def _likeliest(readings: Sequence[Reading]) -> Reading:
    return readings[int(_evidences(readings).argmax())] if readings[1:] else readings[0]


def _odds(first: Reading, second: Reading) -> float:
    """Their logarithm, for the second."""
    return float(_evidences([first, second]).diff())


def _odds_of_sharing(diagonal: Reading, full: Reading) -> float:
    return _odds(diagonal, full) + prior_gain(full.objective)


def _evidences(readings: Sequence[Reading]) -> Tensor:
    """Their logarithms, under one covariance of the features. Rough ones also share the finest one's steps."""
    objectives = [reading.objective for reading in readings]
    omega = torch.stack([own.last.omega for own in objectives]).mean(0)
    heat = torch.stack([own.last.heat for own in objectives]).amin(0)
    finest, found = max((own.shooting for own in objectives), key=lambda shooting: shooting.steps), []
    for reading, own in zip(readings, objectives, strict=True):
        shooting = finest.of_model(reading.dynamics) if own.rough and own.shooting is not finest else own.shooting
        found.append(own.evidence(reading.theta, shooting, omega, heat))
    return torch.tensor(found, dtype=torch.float64)
