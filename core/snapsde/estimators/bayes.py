"""Empirical Bayes for a model with a Gaussian process: where to start, and which reading of the data to believe."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde._accel.threads import whole_jobs
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.mixtures import mixtures
from snapsde.estimators.starting import along_transport, at_rest
from snapsde.inference import bands
from snapsde.inference.estimate import Estimate
from snapsde.inference.identifiability import explained
from snapsde.model.dynamics import Dynamics
from snapsde.model.process import Process
from snapsde.objectives.posterior import FeaturePosterior
from snapsde.objectives.priors import Unknowns
from snapsde.objectives.shooting import Fidelity, Shooting
from snapsde.objectives.space import ParameterSpace
from snapsde.optimize.line_search import LineSearch, Searched
from snapsde.simulation.experiment import Experiment

ROUGH, FINE = Fidelity(2**10, 2**11, 2**10, 0.03), Fidelity(2**15, 12_000, 3000, 0.02)
SEARCH, REFINEMENT = (LineSearch(0.3), 12), (LineSearch(0.04), 6, 18)
"""Each with its most steps, and how many more it may take while those gain much."""
SETTLED = 0.3
"""A last step may gain this much χ² for each unknown. A draw from the posterior differs by 1."""
POOR = 1.5
"""Above this χ² per degree of freedom, a search tries what one fixed field without growth leaves out."""
DECISIVE = 30.0
"""A difference in log evidence that a rough search can be trusted with."""
OCCAM = 4.0
"""What growth must gain in log evidence to be as likely as none, since its variances were chosen to gain."""
NEGLIGIBLE = 0.02
"""A reading that is less probable than this is dropped."""
FEW_DIMENSIONS = 3
"""In no more, an operation is too small to split among threads."""
UNCHANGED = (
    "The snapshots differ by no more than chance, so they show the population's shape and not its speed, and no drift is "
    "given. Measure more particles; or disturb the population and measure while it relaxes; or follow the same particles "
    "(--same-particles or --id); or give the noise level in numbers."
)
TRACE = None
LOG = lambda *a: None


@dataclass(frozen=True, eq=False)
class Reading:
    """Where a search ended, with growth or without."""

    objective: FeaturePosterior
    theta: Tensor
    settled: bool

    @property
    def dynamics(self) -> Dynamics:
        return self.objective.unknowns.space.dynamics

    @property
    def poor(self) -> bool:
        return bands.goodness(self.objective, self.theta, places=False).misfit > POOR


@dataclass(frozen=True, eq=False)
class Bayes(Estimator):
    """Growth is `optional` if the evidence is to decide on it."""

    optional: bool = False

    def minimise(self, first: Sequence[Tensor]) -> Estimate:
        dynamics, series = self.space.dynamics, self.space.series
        experiment = self.experiment(next(mixtures(series, self.t0)) if self.method.start == "learned" else None)
        if dynamics.drift in dynamics.processes and dynamics.diffusion.size and self.resting.all():
            return replace(Estimate.at(experiment, experiment.start.after(first[0])), refusal=UNCHANGED)
        if self.pilot and not self.space.pinned:
            first = [torch.cat([(named := self.pilot().theta), first[0][len(named) :]])]
        with whole_jobs() if dynamics.frame.dim <= FEW_DIMENSIONS else nullcontext():
            return self._averaged(experiment, *self._readings(experiment, first[0]))

    def _readings(self, experiment: Experiment, first: Tensor) -> tuple[list[Reading], float | None]:
        """Those that are worth refining, and the log odds of growth if it is optional."""
        whole = experiment.dynamics
        plain = whole.without_growth() if self.optional else whole
        shooting = Shooting.of(
            replace(experiment, dynamics=plain), self.space.series, self.method.order, self.seed, ROUGH
        )

        def searched(dynamics: Dynamics, start: Callable[[ParameterSpace, Tensor, bool], Tensor]) -> Reading:
            theta = start(replace(self.space, dynamics=dynamics), first[: dynamics.size], bool(self.init))
            return self._searched(shooting.of_model(dynamics), experiment.start.after(theta))

        starts = (at_rest, along_transport) if isinstance(whole.drift, Process) else (at_rest,)
        rivals = [searched(plain, start) for start in starts]
        LOG("starts", _evidences(rivals))
        best = rivals[int(_evidences(rivals).argmax())]
        if not self.optional:
            return [self._refined(self._deviating(best))], None
        if best.poor:
            rivals = [self._deviating(best), self._deviating(searched(whole, starts[-1]))]
            LOG("rough", _evidences(rivals))
            if abs(odds := float(_evidences(rivals).diff()) - OCCAM) > DECISIVE:
                return [self._refined(rivals[odds > 0])], odds
            if odds > 0:
                rivals = [*map(self._refined, rivals)]
                return rivals, float(_evidences(rivals).diff()) - OCCAM
            best = rivals[0]
        none = self._refined(best)
        objective = FeaturePosterior(none.objective.shooting.of_model(whole), Unknowns(self.space), none.objective.eta)
        rivals = [none, self._run(objective, _padded(none.theta, plain, whole), *REFINEMENT)]
        return rivals, float(_evidences(rivals).diff()) - OCCAM

    def _searched(self, shooting: Shooting, theta: Tensor) -> Reading:
        """For one field. Deviations would let each gap settle on a field of its own."""
        unknowns = Unknowns(replace(self.space, dynamics=shooting.dynamics), deviations=False, dispersion=False)
        return self._run(FeaturePosterior(shooting.resolved(theta, True), unknowns, rough=True), theta, *SEARCH)

    def _deviating(self, found: Reading) -> Reading:
        if not (found.dynamics.breaks and found.poor):
            return found
        unknowns = Unknowns(found.objective.unknowns.space, dispersion=False)
        objective = FeaturePosterior(found.objective.shooting, unknowns, found.objective.eta, rough=True)
        return self._run(objective, found.theta, *SEARCH)

    def _refined(self, rough: Reading) -> Reading:
        """The time step's error is measured before, and again once the largest moves are over."""
        before, theta = rough.objective, rough.theta
        shooting = replace(before.shooting, fidelity=FINE).resolved(theta, True).corrected(theta, before.last.whites)
        objective = FeaturePosterior(shooting, Unknowns(before.unknowns.space), before.eta)
        theta = self._run(objective, theta, REFINEMENT[0], 2).theta
        objective.shooting = objective.shooting.corrected(theta, objective.last.whites)
        return self._run(objective, theta, *REFINEMENT)

    def _run(
        self, objective: FeaturePosterior, theta: Tensor, optimizer: LineSearch, most: int, more: int = 0
    ) -> Reading:
        objective.trace = lambda *a: TRACE and TRACE(objective, *a)
        report, dynamics, whole = self.monitor.report, objective.unknowns.space.dynamics, self.space.dynamics
        self.monitor.report = report and (lambda k, end, loss, at: report(k, end, loss, _padded(at, dynamics, whole)))
        until = self.monitor.steps + most

        def ended(now: Searched) -> bool:
            return now.settled or (self.monitor.steps >= until and now.gain < SETTLED)

        end = self.monitor.run(optimizer, objective, theta, most + more, ended)
        self.monitor.report = report
        if not objective.begun:  # The steps had run out.
            objective.propose(theta)
        return Reading(objective, end.theta, end.gain < SETTLED)

    def _averaged(self, experiment: Experiment, readings: list[Reading], odds: float | None) -> Estimate:
        """The likeliest one's estimate, with draws from each by its probability."""
        LOG("fine", [0, odds or 0])
        chances = torch.tensor([0, odds]).softmax(0).tolist() if readings[1:] else [1]
        kept = [(reading, chance) for reading, chance in zip(readings, chances, strict=True) if chance > NEGLIGIBLE]
        best, dynamics = max(kept, key=lambda pair: pair[1])[0], kept[-1][0].dynamics
        each = [_padded(bands.draws(own.objective, own.theta, p, self.seed), own.dynamics, dynamics) for own, p in kept]
        step = max(leg.experiment.grid.longest for leg in best.objective.shooting.legs)
        found = Estimate.at(replace(experiment, dynamics=dynamics), _padded(best.theta, best.dynamics, dynamics))
        test = bands.goodness(best.objective, best.theta)
        found = replace(found, converged=best.settled, step=step, test=test, growth_evidence=odds)
        return bands.with_draws(found, replace(self.space, dynamics=dynamics), torch.cat(each)[:, : dynamics.size])

    def explained(self, found: Estimate) -> Estimate:
        """A field with no formula can carry one snapshot to one other under any noise."""
        dynamics, space = found.experiment.dynamics, self.space
        if found.refusal or dynamics.drift not in dynamics.processes:
            return explained(found, replace(space, dynamics=dynamics), self.resting, lambda weak: None)
        one_gap = len(space.series.times) == 2 and not self.method.pairs
        lost = found.undetermined | {*(dynamics.diffusion.names if one_gap else ())}
        return replace(found, undetermined=lost, advice=("Measure at more times.",) * bool(lost))


def _padded(theta: Tensor, own: Dynamics, wider: Dynamics) -> Tensor:
    """With zeros for a growth rate that `own` lacks."""
    model, law = theta.tensor_split([own.size], -1)
    return torch.cat([torch.nn.functional.pad(model, (0, wider.size - own.size)), law], -1)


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
