"""`pairings` and `assignment`: from a first guess to an estimate, or to the finding that no pairing can be seen."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from itertools import compress

import numpy as np
import torch
from torch import Tensor

from snapsde._accel.threads import shared, whole_jobs
from snapsde.data.particles import Particles
from snapsde.data.snapshots import Array
from snapsde.errors import InputError
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.matching import UNRESOLVED
from snapsde.estimators.maximisation import ExpectedLikelihood, Maximisation
from snapsde.inference.bands import likelihood_draws
from snapsde.inference.estimate import Estimate
from snapsde.inference.goodness import GoodnessOfFit
from snapsde.inference.information import Information, lost_at_edges
from snapsde.inference.profile import profiled
from snapsde.losses.pairings import bethe
from snapsde.objectives.block import UnpairableError, lost, turnover_for
from snapsde.objectives.filtering import Filter
from snapsde.objectives.likelihood import Known, Unknown, labelled
from snapsde.objectives.pairing_filter import PairingFilter
from snapsde.objectives.track_filter import Sightings, TrackFilter
from snapsde.objectives.transition_density import MOST_SUBSTEPS, TransitionDensity, Transitions
from snapsde.objectives.weight_prior import WeightPrior
from snapsde.optimize.monitor import Monitor
from snapsde.optimize.stopping import EarlyStopping
from snapsde.rng import Stream
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.gaussian import GaussianMoments
from snapsde.simulation.initial import Empirical, together
from snapsde.simulation.propagator import Grid

FEWEST_TRANSITIONS = 20
FIRST_TURNOVER = math.asin(0.05**0.5)
OPENING_TRANSITIONS, OPENING_STEPS = 1024, 60
ROUGH = 30
"""The slack of a search, which need only tell whether there is anything to refine."""
STAGE, PATIENCE, DECAY = 25, 3, 0.7
"""Adam's steps between sums over the pairings, and its early stopping."""
LAST_STEPS = 50
"""Of a network's steps, these are kept for BFGS. Stopping early leaves its field too weak, which that mends."""
MEMORY = 15
"""The least log likelihood ratio that counts as memory, beside a quarter for each unknown that could feign it."""
TURNOVER = 10
"""Snapshots of one size lose no particle, unless that would gain this much log likelihood, beyond its noise."""
EXACT_DIMENSIONS = 4
"""In more, short loops are rare, and belief propagation's own error is below the Markov chain's noise."""
ROUGH_DRAWS, DRAWS, GAP_DRAWS = 32, 100, 2000
"""For a first step; and for the last, in which the gaps together have at least `GAP_DRAWS`, to measure a variance."""
NEAR = 4
"""In standard errors, along any one direction: the longest step that Newton's method is trusted to end on."""
MOST_ROUNDS = 6
BIASED = 2
"""In squared standard errors."""
FIRST_ERROR = 0.4
"""As a share of a residual's standard deviation, of which it can be from 0 to 0.71. Neither end has a slope."""
FARTHEST_ERROR = 0.5
"""Only its square counts, so Newton's method holds a measurement error that it would change by a larger share."""
DECISIVE = 1e-4
"""A p-value so far below the score test's level that a right model is rejected no more often for a further test."""
BLURRED = (
    "A particle's successive moves go against each other, as they do when its positions are measured with an error. "
    "That makes the diffusion too large. To learn the error, give --measurement-noise e."
)
SMOOTH = (
    "A particle's successive moves go the same way. Either the drift misses something, or particles have a memory, "
    "such as a velocity. With --id, that can be a --hidden coordinate."
)
TOO_NEAR = "The best pairing alone makes the diffusion too small wherever particles can be confused. pairings does not."
FORGOTTEN = (
    "No memory between snapshots was found, so the particles cannot be paired and no parameter is given. Either they "
    "are different particles at each time, or the gaps are too long for so dense a population. If they are different, "
    "leave out --same-particles. Otherwise measure more often, or fewer particles at once."
)


class Likelihood(Estimator):
    @property
    def summed(self) -> bool:
        """Whether the likelihood is of all pairings, or of the best."""
        return self.method.loss == "pairings"

    @property
    def filtered(self) -> bool:
        """Whether a sighting leaves a particle's state in doubt."""
        return bool(self.space.dynamics.observations or self.space.dynamics.frame.hidden)

    @property
    def closed(self) -> bool:
        """Whether each snapshot has as many points as the one before."""
        series = self.space.series
        return all(series.clouds[a].count == series.clouds[b].count for a, b in series.gaps)

    def threads(self) -> AbstractContextManager[None]:
        """Where there are pairings to sum, they share the gaps."""
        return nullcontext() if self.space.series.ids or self.space.dynamics.networks else whole_jobs()

    def minimise(self, first: Sequence[Tensor]) -> Estimate:
        pairing = self._pairing(first[0])
        networks = self.space.dynamics.networks and self.method.optimiser == "adam"
        opening = max((self._opening(pairing, theta) for theta in first), key=lambda found: found[0])[1]
        turnover, trained = self.summed and isinstance(pairing, Unknown), True
        opening.x[-1] = FIRST_TURNOVER * turnover
        density = self._density(pairing, type(opening.density))
        fit = Maximisation(pairing, density, self.space, self.monitor, opening.x, opening.prior)
        if isinstance(density, TrackFilter):
            pairing.link(density, fit.x)
        try:
            if networks:
                adam, setting = self.training(max(self.method.steps - LAST_STEPS, 1), STAGE)
                best = self.monitor.run(
                    EarlyStopping(adam, PATIENCE, DECAY), ExpectedLikelihood(fit, setting, turnover), fit.x[:-1]
                )
                fit.x, trained = torch.cat([best.theta, fit.x[-1:]]), best.since == PATIENCE
            fit.ascend(turnover, ROUGH)
            if isinstance(pairing, Unknown) and not _remembers(fit, pairing):
                return self.forgotten(fit.x)
            if turnover and self.closed:
                turnover = _needs_turnover(fit)
            if isinstance(pairing, Unknown) and turnover and not networks:
                pairing.await_missed(fit.density, fit.x)
                fit.ascend(turnover, ROUGH)
            if isinstance(pairing, Unknown) and self.filtered:
                pairing.expect(fit.density, fit.x)
                pairing.recall(fit.density.domain)
                fit.x, fit.density = self._with_error(fit.x, _scatter(fit)), self._density(pairing, PairingFilter)
                fit.ascend(turnover, ROUGH)
            fit.ascend(turnover, 1 + ROUGH / 3 * bool(networks))
        except UnpairableError:
            return self.forgotten(fit.x)
        return (
            self.forgotten(fit.x)
            if isinstance(pairing, Unknown) and pairing.crowded
            else self._finished(fit, turnover, trained)
        )

    def _prior(self) -> WeightPrior | None:
        return (
            WeightPrior(self.space.dynamics)
            if self.space.dynamics.processes and self.method.optimiser == "bfgs"
            else None
        )

    def forgotten(self, x: Tensor) -> Estimate:
        return replace(Estimate.at(self.experiment(), x), refusal=FORGOTTEN)

    def _pairing(self, theta: Tensor) -> Known:
        """If θ comes from the user, its drift says where to look for partners."""
        series, informed = self.space.series, self.init or self.space.pinned
        if series.ids:
            pairing = labelled(series, self.space.dynamics.frame if self.filtered else None)
        else:
            ahead = (lambda some: self._density(Known(some)).at(theta, some).mean) if informed else None
            pairing = Unknown(series, self.summed, ahead)
        if (count := len(pairing.transitions)) < FEWEST_TRANSITIONS:
            raise InputError(
                f"These data hold {count} move(s) from one snapshot to a later one. A fit needs {FEWEST_TRANSITIONS}."
            )
        dynamics, gaps = self.space.dynamics, pairing.transitions.gap
        again = (pairing.previous >= 0).any() if series.ids else len(series.gaps) > len(series.design.starts)
        learned = dynamics.diffusion.size and any(each.size for each in dynamics.observations)
        if learned and not again and gaps.allclose(gaps[0]):
            raise InputError(
                "No particle is seen three times, so its diffusion cannot be told from its measurement error. Give "
                "one of the two in numbers, or add a snapshot."
            )
        return pairing

    def _density(self, pairing: Known, kind: type[TransitionDensity] = TransitionDensity) -> TransitionDensity:
        """Before step control."""
        dynamics, step, gaussian = self.space.dynamics, self.method.step, self.propagator
        assert isinstance(gaussian, GaussianMoments)
        gap, fixed = float(pairing.transitions.gap.max()), bool(step) or not gaussian.refined
        step = max(step / dynamics.frame.span, gap / MOST_SUBSTEPS) if step and gaussian.refined else gap
        return kind(dynamics, gaussian, Grid.over([0, gap], step, fixed))

    def _opening(self, pairing: Known, theta: Tensor) -> tuple[float, Maximisation]:
        """The parameters that suit a sample of the first transitions, after their likelihood."""

        def fitted(density: TransitionDensity, x: Tensor, prior: WeightPrior | None) -> Maximisation:
            some = Known(density.prepared(x, pairing.transitions).thinned(OPENING_TRANSITIONS))
            fit = Maximisation(some, density, self.space, Monitor(OPENING_STEPS), x, prior, wary=True)
            fit.ascend(slack=ROUGH)
            return fit

        x, prior, seen = torch.nn.functional.pad(theta, (0, 1)), self._prior(), pairing.transitions
        if (frame := self.space.dynamics.frame).hidden:
            x = self._with_error(x, frame.domain.nearest((seen.end - seen.z).T).square().mean(1).sqrt())
            fit = fitted(self._density(pairing, TrackFilter), x, prior)
        else:
            fit = fitted(self._density(pairing), x, prior)
            if isinstance(seen, Sightings):
                fit = fitted(self._density(pairing, TrackFilter), self._with_error(fit.x, _scatter(fit)), prior)
        return fit.value if math.isfinite(fit.value) else -math.inf, fit

    def _with_error(self, x: Tensor, scatter: Tensor) -> Tensor:
        """With a share of each coordinate's `scatter` as its measurement error, as far as that is to be learned."""
        from scipy.optimize import least_squares  # Slow to import.

        dynamics, held = self.space.dynamics, [*map(self.space.dynamics.names.index, self.init), *self.space.pinned]
        others = [slots for term, slots in dynamics.terms.items() if term not in dynamics.observations]
        if not (free := sorted({*range(len(dynamics.names))} - {*held, *torch.cat(others).tolist()})):
            return x
        (term,) = dynamics.observations

        def at(multiples: Array) -> Tensor:
            return x.index_copy(0, torch.tensor(free), x[free] * x.new_tensor(multiples))

        def missed(multiples: Array) -> Array:
            levels = self.space.field(term, at(multiples)[dynamics.terms[term]]).abs() / scatter
            return (levels - FIRST_ERROR).nan_to_num(-1, -1, -1).flatten().numpy()

        return self.space.clipped(at(least_squares(missed, np.ones(len(free)), ftol=1e-3, x_scale="jac").x))

    def _experiment(self, fit: Maximisation) -> Experiment:
        """Predictions start from the true positions, which scatter less than the first snapshot does."""
        experiment, series = self.experiment(), self.space.series
        if not (isinstance(density := fit.density, Filter) and self.space.dynamics.observations):
            return experiment
        rng, starts = self.seed.of(Stream.START).on(fit.x.device), []
        for k in series.design.starts:
            z = series.clouds[k].x.T.double()
            t, condition = z.new_full((len(z),), series.times[k]), torch.full((len(z),), series.conditions[k])
            true = density.positions(fit.x, Transitions.certain(z, t, 0 * t, z, condition), rng)
            starts.append(Empirical(series.times[k], Particles(true.T.float())))
        return replace(experiment, start=together(starts))

    def _finished(self, fit: Maximisation, turnover: bool, trained: bool) -> Estimate:
        pairing, density, dynamics, n = fit.pairing, fit.density, self.space.dynamics, len(fit.pairing.transitions)
        warnings = (UNRESOLVED,) * (not fit.settled and not self.monitor.exhausted)
        warnings += (TOO_NEAR,) * (not self.summed and isinstance(pairing, Unknown) and bool(dynamics.diffusion.size))
        fit.x, summed = self.space.with_positive_signs(fit.x), self.summed and math.isfinite(fit.value)
        basis, information, tracks = self.space.basis(fit.x), None, None
        directions = fit.directions(True) if dynamics.networks else basis.directions
        if isinstance(pairing, Unknown):
            if summed and fit.settled and dynamics.frame.dim <= EXACT_DIMENSIONS:
                information = self._exactly(fit, pairing, directions, turnover)
            else:
                pairing.expect(density, fit.x)
            tracks = pairing.tracks()
        found = Estimate.at(self._experiment(fit), fit.x, fit.settled and trained, density.grid.longest)
        redundant = frozenset(compress(dynamics.names, basis.redundant))
        found = replace(found, undetermined=redundant, tracks=tracks).warned(*warnings)
        if not math.isfinite(fit.value):
            return found.without("the goodness of fit, because the likelihood is not finite")
        if not summed or (dynamics.networks and not fit.prior):  # These moves are tested as if they were known.
            along, moves = basis.directions[:, : 0 if dynamics.networks else None], Known(pairing.transitions)
            information = Information.of(moves, density, fit.x, along, False, self.seed)
            # The probes stand in for a network's weights, whose own error hides a small bias.
            biased = summed and information.bias_size(len(information.bias)) > BIASED + len(information.bias)
            return replace(found, test=information.test(along.shape[1], n), biased=biased)
        information = information or Information.of(pairing, density, fit.x, directions, turnover, self.seed)
        test, hints = self._tested(fit, information, q := directions.shape[1])
        biased = information.bias_size(q) > BIASED
        uncertainty = information.uncertainty(directions[: len(dynamics.names)], n).widened(test.misfit**0.5)
        errors, determined = uncertainty.of(dynamics.report_jacobian(fit.x))
        undetermined = found.undetermined | {*compress(dynamics.names, ~determined)}
        draws = likelihood_draws(fit.prior, found.theta, uncertainty.known, self.seed) if fit.prior else None
        found = replace(found, errors=errors, test=test, hints=hints, undetermined=undetermined, biased=biased)
        found = replace(found, uncertainty=uncertainty, draws=draws, deviance=-2 * fit.value)
        found = replace(found, complexity=fit.prior.complexity(fit.x) if fit.prior else None)
        return found if fit.prior else profiled(found, self.space, self.seed)

    def _tested(self, fit: Maximisation, information: Information, q: int) -> tuple[GoodnessOfFit, tuple[str, ...]]:
        """The score test, unless one of a known fault is decisive. With the hints that go with it."""
        pairing = fit.pairing
        serial = information.serial(q, n := len(pairing.transitions))
        if _decisive(test := GoodnessOfFit(serial**2, 1)):
            return test, (SMOOTH,) if serial > 0 else (BLURRED,) * (not self.space.dynamics.observations)
        # Where counts change, particles may well leave the field of view.
        edges = lost_at_edges(pairing, fit.density, fit.x) if isinstance(pairing, Unknown) and self.closed else None
        return edges if edges and _decisive(edges) else information.test(q, n), ()

    def _exactly(self, fit: Maximisation, pairing: Unknown, basis: Tensor, turnover: bool) -> Information:
        """From the maximum of Bethe's sum to that of the exact one: Newton's method, on pairings from a Markov chain.

        It moves x along `basis`, and returns the information from just before its last step.
        """
        rng, q, count = np.random.default_rng(int(self.seed.of(Stream.PAIRINGS))), basis.shape[1], ROUGH_DRAWS
        dynamics = self.space.dynamics
        error = torch.cat([dynamics.slots[0][:0], *(dynamics.terms[each] for each in dynamics.observations)])
        for turn in range(MOST_ROUNDS):
            pairing.draw(fit.density, fit.x, count, rng)
            information = Information.of(pairing, fit.density, fit.x, basis, turnover, self.seed)
            step, length = information.newton(torch.zeros(q, dtype=torch.bool))
            if (far := error[(basis[error] @ step[:q]).abs() > FARTHEST_ERROR * fit.x[error].abs()]).numel():
                step, length = information.newton(basis[far].any(0))
            share = lost(fit.x[-1]) * step[q].clamp(-1, 1).exp()
            fit.x = fit.x + torch.nn.functional.pad(basis @ step[:q], (0, len(fit.x) - len(basis)))
            fit.x[-1] = turnover_for(share) * turnover
            if count > ROUGH_DRAWS and length < NEAR**2 + q:
                return information
            if length < (3 * NEAR) ** 2 + q or turn > 1:
                count = max(DRAWS, math.ceil(GAP_DRAWS / max(len(self.space.series.gaps), 4)))
        fit.settled = False
        return information


def _decisive(test: GoodnessOfFit) -> bool:
    return test.p_value is not None and test.p_value < DECISIVE


def _remembers(fit: Maximisation, pairing: Unknown) -> bool:
    """The best pairing alone is no evidence, since any two clouds have one. So this sums over them all."""
    if not math.isfinite(pairing.expect(fit.density, fit.x)):
        return False
    memory, dynamics = (
        sum(shared(lambda block: block.memory(fit.x[-1], bethe(block.links, block.log_odds)), pairing.blocks)),
        fit.space.dynamics,
    )
    affine = dynamics.frame.dim * (dynamics.frame.dim + 1) * bool(dynamics.networks)  # Held-out data restrain the rest.
    return memory > MEMORY + (len(dynamics.names) + affine) / 4


def _needs_turnover(fit: Maximisation) -> bool:
    """If the data do not, it is taken away."""
    closed, enough = replace(fit, x=torch.cat([fit.x[:-1], fit.x.new_zeros(1)])), TURNOVER + 2 * fit.pairing.noise
    loss = fit.value - fit.pairing(fit.density, closed.x)[0]
    if enough < loss < 4 * enough:  # Refitting may win it back.
        closed.ascend(slack=ROUGH)
        loss = fit.value - closed.value
    if loss <= enough:
        fit.x = closed.x
    return not loss <= enough


def _scatter(fit: Maximisation) -> Tensor:
    """Each coordinate's usual standard deviation in one transition."""
    white = fit.density.at(fit.x, fit.pairing.transitions.thinned(OPENING_TRANSITIONS)).white
    return 1 / white.diagonal(dim1=1, dim2=2).median(0).values
