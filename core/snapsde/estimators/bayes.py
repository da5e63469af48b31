"""Empirical Bayes for a model with a Gaussian process: where to start, and which reading of the data to believe."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde._accel.threads import whole_jobs
from snapsde.data.couplings import straight_lines
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.mixtures import mixtures
from snapsde.inference import bands
from snapsde.inference.estimate import Estimate
from snapsde.model.dynamics import Dynamics
from snapsde.model.process import Process
from snapsde.objectives.posterior import FeaturePosterior
from snapsde.objectives.priors import Unknowns
from snapsde.objectives.shooting import Fidelity, Shooting
from snapsde.optimize.line_search import LineSearch
from snapsde.simulation.experiment import Experiment

ROUGH, FINE = (1024, 2048, 1024, 0.03), (2**15, 12000, 3000, 0.02)
ROUGH_STEPS, FINE_STEPS = 12, 8
ROUGH_GAIN, FINE_GAIN = 0.3, 0.04
ROUGH_DENOISE = False
TEMPERING = 0.15
FREE = (False, True)
LINE_NOISE = 5.0
"""In the frame: the variance of the straight lines' velocities about the field that starts from them."""
DRAWS = 192
NEGLIGIBLE = 0.02
"""A reading that is less probable than this is dropped."""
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


@dataclass(frozen=True, eq=False)
class Bayes(Estimator):
    """Growth is `optional` if the evidence is to decide on it."""

    optional: bool = False

    def minimise(self, first: Sequence[Tensor]) -> Estimate:
        with whole_jobs():
            return self._minimise(first[0])

    def _minimise(self, first: Tensor) -> Estimate:
        series, dynamics = self.space.series, self.space.dynamics
        experiment = self.experiment(next(mixtures(series, self.t0)) if self.method.start == "learned" else None)
        still = replace(experiment, dynamics=dynamics.without_growth()) if self.optional else experiment
        search = self._shooting(still)
        starts = self._starts(still, first[: still.dynamics.size])
        best = _likeliest([self._searched(search, theta, free) for theta, free in zip(starts, FREE)])
        readings = [self._refined(best)]
        if self.optional:
            (none,), unknowns = readings, Unknowns(self.space)
            objective = FeaturePosterior(none.objective.shooting.of_model(dynamics), unknowns, none.objective.eta)
            readings.append(self._run(objective, _padded(none.theta, still.dynamics, dynamics), FINE_GAIN, FINE_STEPS))
        return self._averaged(experiment, readings)

    def _shooting(self, experiment: Experiment) -> Shooting:
        return Shooting.of(experiment, self.space.series, self.method.order, self.seed, Fidelity(*ROUGH))

    def _starts(self, experiment: Experiment, rest: Tensor) -> Iterator[Tensor]:
        """At rest, and along the straight lines of optimal transport. Each fails where the other works."""
        dynamics, series = experiment.dynamics, self.space.series
        rest = rest.clone()
        if isinstance(growth := dynamics.growth, Process):
            rest[dynamics.terms[growth][: growth.shared]] = growth.begun(series)
        yield experiment.start.after(rest)
        if isinstance(drift := dynamics.drift, Process):
            z, velocities = (each.to(rest) for each in straight_lines(series))
            velocities -= dynamics.bind(rest[None], z.dtype)[0](z[None], z.new_tensor(0.5))[0]
            moving = rest.index_copy(0, dynamics.terms[drift][: drift.shared], drift.nearest(z, velocities, LINE_NOISE))
            if dynamics.diffusion.scaled and not (self.init or self.space.bounds):
                moving[dynamics.slots[1]] /= 2
            yield experiment.start.after(moving)

    def _searched(self, shooting: Shooting, theta: Tensor, deviations: bool) -> Reading:
        space = replace(self.space, dynamics=shooting.legs[0].experiment.dynamics)
        objective = FeaturePosterior(shooting.resolved(theta, afresh=True), Unknowns(space, deviations), {}, ROUGH_DENOISE, TEMPERING)
        return self._run(objective, theta, ROUGH_GAIN, ROUGH_STEPS)

    def _refined(self, rough: Reading) -> Reading:
        shooting = replace(rough.objective.shooting, fidelity=Fidelity(*FINE)).resolved(rough.theta, afresh=True)
        objective = FeaturePosterior(shooting.corrected(rough.theta), Unknowns(rough.objective.unknowns.space), rough.objective.eta)
        found = self._run(objective, rough.theta, FINE_GAIN, 2)
        objective.shooting = objective.shooting.resolved(found.theta).corrected(found.theta)
        return self._run(objective, found.theta, FINE_GAIN, FINE_STEPS)

    def _run(self, objective: FeaturePosterior, theta: Tensor, gain: float, most: int) -> Reading:
        objective.trace = lambda *a: TRACE and TRACE(objective, *a)
        end = self.monitor.run(LineSearch(gain), objective, theta, most, lambda now: now.settled)
        if not hasattr(objective, "last"):  # The steps had run out.
            objective.propose(theta)
        return Reading(objective, end.theta, end.gain < 0.3)

    def _averaged(self, experiment: Experiment, readings: list[Reading]) -> Estimate:
        """The likeliest one's estimate, with draws from each by its probability."""
        evidences = _evidences(readings)
        LOG('fine', evidences)
        chances = evidences.softmax(0).tolist()
        best = readings[int(evidences.argmax())]
        kept = [(reading, chance) for reading, chance in zip(readings, chances, strict=True) if chance > NEGLIGIBLE]
        dynamics = kept[-1][0].dynamics
        each = [
            _padded(bands.draws(own.objective, own.theta, round(DRAWS * chance), self.seed), own.dynamics, dynamics)
            for own, chance in kept
        ]
        step = max(leg.experiment.grid.longest for leg in best.objective.shooting.legs)
        theta, draws = _padded(best.theta, best.dynamics, dynamics), torch.cat(each)[:, : dynamics.size]
        found = Estimate.at(replace(experiment, dynamics=dynamics), theta, best.settled, step)
        errors = (torch.stack([*map(dynamics.report, draws)]) - dynamics.report(theta)).square().mean(0).sqrt()
        test, odds = bands.goodness(best.objective, best.theta), float(evidences.diff()) if self.optional else None
        return replace(found, errors=errors, draws=draws, test=test, growth_evidence=odds)


def _padded(theta: Tensor, own: Dynamics, wider: Dynamics) -> Tensor:
    """With zeros for a growth rate that `own` lacks."""
    model, law = theta.tensor_split([own.size], -1)
    return torch.cat([torch.nn.functional.pad(model, (0, wider.size - own.size)), law], -1)


def _evidences(readings: Sequence[Reading]) -> Tensor:
    """Their logarithms, under one covariance of the features."""
    omega = sum(reading.objective.last.omega for reading in readings) / len(readings)
    heat = torch.stack([reading.objective.last.heat for reading in readings]).amin(0)
    finest = max((reading.objective.shooting for reading in readings), key=lambda own: own.steps)
    found = [own.objective.evidence(own.theta, finest.of_model(own.dynamics), omega, heat) for own in readings]
    return torch.tensor(found, dtype=torch.float64)


def _likeliest(readings: Sequence[Reading]) -> Reading:
    LOG('starts', _evidences(readings))
    return readings[int(_evidences(readings).argmax())]
