"""The posterior of a model with Gaussian processes, given the features. It is linearised about θ, for Gauss-Newton."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain

import torch
from torch import Tensor

from snapsde._accel.kernels import product
from snapsde.objectives.priors import ERRORS, FLAT, NoisePrior, Unknowns
from snapsde.objectives.shooting import Shooting, Shot
from snapsde.optimize.evidence import LinearModel, Posterior, denoised, gram, inverse_root
from snapsde.optimize.line_search import Proposal
from snapsde.optimize.optimizer import State, nested, part

TEMPERING = 0.15
"""While the features are far off, each gains this share of their mean squared excess as variance. That mutes the fine
ones, which mislead from afar."""
UPDATES, STILL = 6, 2.0
"""The most updates of the prior's variances for one Jacobian, and a move that ends them, in squared standard errors."""
FORGETTING = 0.25
"""The least share that the newest Jacobian has in their mean."""
OCCAM_POWER = 0.5
"""With less noise, more of the field's detail shows, and must be just so. The evidence counts that, and a posterior's
maximum does not, so it would make the noise too small, or nothing where snapshots are few. Each number that the data
determine costs about this power of the noise, as the evidence at fixed noise levels shows."""
MOST_POWER, MOST_RAISED = 20.0, 0.7
"""Of them all; and the most that it may raise the log noise. Where the data say little of that, it would run away."""
ABSENT = -40.0
"""A log variance."""
COOLING = 0.5
"""While that falls to less than this share in a step, the search goes on."""


@dataclass(frozen=True, eq=False)
class Linearisation:
    """About θ. The linear model's weights are steps along the `directions`, and then the processes' shared weights.

    Its rows are each leg's features, through that leg's whitener, and then the prior on the noise. `omega` is the
    features' own covariance, and `heat` is what tempering added to its diagonal.
    """

    unknowns: Unknowns
    shooting: Shooting
    shots: list[Shot]
    theta: Tensor
    directions: Tensor
    omega: Tensor
    heat: Tensor
    whites: list[Tensor]
    design: Tensor
    noise: NoisePrior

    def whitened(self, rows: Tensor) -> Tensor:
        return torch.cat([white @ rows[own] for white, own in zip(self.whites, self.shooting.blocks, strict=True)])

    def whitened_covariance(self, covariance: Tensor) -> Tensor:
        return self.whitened(self.whitened(covariance).T)

    def residual(self, theta: Tensor, shots: list[Shot]) -> Tensor:
        return torch.cat([self.whitened(self.shooting.residual(shots)), self.noise.residual(theta[None])[0]])

    @cached_property
    def deviations(self) -> list[list[tuple[int, Tensor, slice, Tensor]]]:
        """For each process that deviates: each epoch, its slots in θ, and the rows and the design that it has."""
        found = []
        for term in self.unknowns.deviating:
            epochs: dict[int, slice] = {}
            for leg, rows in zip(self.shooting.legs, self.shooting.blocks, strict=True):
                epoch = term.epoch(sum(leg.experiment.grid.times[:2]) / 2)
                epochs[epoch] = slice(epochs.get(epoch, rows).start, rows.stop)
            own = self.design[:, self.directions.shape[1] :][:, self.unknowns.columns[term]]
            found.append([(k, self.unknowns.slots[term][1 + k], rows, own[rows]) for k, rows in epochs.items()])
        return found

    @cached_property
    def model(self) -> LinearModel:
        """Its components are as `Unknowns` orders them."""
        unknowns, theta, rows = self.unknowns, self.theta, len(self.noise.covariance)
        y = -self.residual(theta, self.shots).nan_to_num()
        y[: len(self.design)] += self.design[:, self.directions.shape[1] :].double() @ theta[unknowns.weights]
        misfit, none = self._diagonal(self.shooting.plain), theta.new_zeros(rows, rows)
        components = [
            torch.block_diag(*misfit, none),
            torch.block_diag(self._sampling, none),
            torch.block_diag(0 * self.omega, self.noise.spread),
        ]
        for term, epochs in zip(unknowns.deviating, self.deviations, strict=True):
            for _, slots, own, design in epochs:
                y[own] += design.double() @ theta[slots]
            for scale in term.deviations.sqrt().float():
                components.append(torch.block_diag(*(gram(design * scale[k]) for k, _, _, design in epochs), none))
        slopes = torch.nn.functional.pad(self.noise.slopes, (0, len(unknowns.weights))).float()
        return LinearModel(
            torch.cat([self.design, slopes]), y, self._floored(self._sampling, self.omega, self.heat), components
        )

    def tilted(self, tilt: float) -> "Linearisation":
        """With that tilt in the prior on the noise. Only the linear model's last row changes, so the rest is kept."""
        new, model = replace(self, noise=replace(self.noise, tilt=tilt)), self.model
        last = model.y[-1:] - FLAT * (tilt - self.noise.tilt)
        vars(new).update(model=replace(model, y=torch.cat([model.y[:-1], last])))
        return new

    def expected(self, theta: Tensor) -> Tensor:
        """The `residual` there, to first order."""
        steps = torch.linalg.pinv(self.directions[self._moved]) @ (theta - self.theta)[self._moved]
        found = self.model.design.double() @ torch.cat([steps, theta[self.unknowns.weights]]) - self.model.y
        for _, slots, rows, design in chain(*self.deviations):
            found[rows] += design.double() @ theta[slots]
        return found

    @cached_property
    def _moved(self) -> Tensor:
        return self.directions.any(1)

    @cached_property
    def _sampling(self) -> Tensor:
        return self.whitened_covariance(self.omega)

    def _diagonal(self, variances: Tensor) -> list[Tensor]:
        """Independent errors of the features, as the blocks of the rows' covariance."""
        each = zip(self.whites, self.shooting.blocks, strict=True)
        return [(white * variances[own]) @ white.T for white, own in each]

    def _floored(self, sampling: Tensor, omega: Tensor, heat: Tensor) -> Tensor:
        features = sampling + torch.block_diag(*self._diagonal(self.shooting.floor(omega) + heat))
        return torch.block_diag(features, self.noise.covariance)

    def covariance(self, omega: Tensor, heat: Tensor) -> Tensor:
        """Of the rows, if the features had these."""
        return self._floored(self.whitened_covariance(omega), omega, heat)

    def placed(self, posterior: Posterior, duals: Tensor) -> Tensor:
        """The changes of θ (R, size) that some `duals` (R, K) imply, with the processes' weights taken from zero."""
        q, weights = self.directions.shape[1], posterior.weights(duals)
        found = weights[:, :q] @ self.directions.T
        found[:, self.unknowns.weights] = weights[:, q:]
        for epochs, variances in zip(self.deviations, self.unknowns.of_deviations(posterior.variances), strict=True):
            for k, slots, rows, design in epochs:
                found[:, slots] = duals[:, rows] @ design.double() * variances[k]
        return found

    def surprise(self, posterior: Posterior, theta: Tensor, residual: Tensor) -> float:
        """Twice the negative log posterior, less a constant."""
        white = torch.linalg.solve_triangular(posterior.partial_root(ERRORS), residual[:, None], upper=False)
        return float((white.square().sum() + self.unknowns.penalty(theta, posterior.variances)).nan_to_num(math.inf))


@dataclass(eq=False)
class FeaturePosterior:
    """`eta` has the prior's learned numbers by name. Each proposal changes those, `last` and `posterior`.

    A `rough` one is tempered. Its Jacobian keeps its noise, since a distant fit needs every direction.
    """

    shooting: Shooting
    unknowns: Unknowns
    eta: dict[Hashable, float] = field(default_factory=dict)
    rough: bool = False
    determined: float = field(init=False, default=0.0)
    last: Linearisation = field(init=False)
    posterior: Posterior = field(init=False)
    _shots: tuple[Tensor, Shooting, list[Shot]] | None = None
    _mean: tuple[int, Tensor, list[Tensor]] | None = None
    _before: State = field(default_factory=dict)
    """What the last proposal set out from."""
    _resolved: list[Tensor] = field(default_factory=list)
    """Where the steps have been shortened."""

    @property
    def begun(self) -> bool:
        return self._shots is not None

    def shots(self, theta: Tensor) -> list[Shot]:
        if self._shots is None or self._shots[0] is not theta or self._shots[1] is not self.shooting:
            self._shots = theta, self.shooting, self.shooting.shoot(theta)
        return self._shots[2]

    def _jacobians(self, theta: Tensor, directions: Tensor) -> list[Tensor]:
        """Near the answer they hardly change, so each is averaged with those before, which lessens its noise."""
        if self.rough:
            return self.shooting.jacobians(theta, directions, groups=1)
        turn, before, earlier = self._mean or (0, directions, [])
        found, q = self.shooting.jacobians(theta, directions, turn=turn), before.shape[1]
        if earlier and before.shape == directions.shape:
            turned, share = (torch.linalg.pinv(before) @ directions).float(), max(1 / (1 + turn), FORGETTING)
            for new, old in zip(found, earlier, strict=True):
                new[..., :q].lerp_(old[..., :q] @ turned, 1 - share)
                new[..., q:].lerp_(old[..., q:], 1 - share)
        self._mean = turn + 1, directions, found
        return found

    def state(self) -> State:
        turn, _, means = self._mean or (0, None, [])
        lists = {"resolved": self._resolved, "means": means}
        parts = {name: {str(k): x for k, x in enumerate(own)} for name, own in lists.items()}
        return self._before | {"turn": torch.tensor(turn)} | nested(**parts)

    def restore(self, state: State) -> None:
        """It makes the last proposal again."""
        resolved, means = (
            [own[str(k)] for k in range(len(own))] for own in (part(state, "resolved"), part(state, "means"))
        )
        for theta in resolved[len(self._resolved) :]:
            self.shooting = self.shooting.resolved(theta)
        self._resolved, self.determined = resolved, float(state["determined"])
        self.eta = self.eta | dict(zip(self.unknowns.hyperprior.names, state["eta"].tolist(), strict=True))
        self._proposal(self.linearised(state["theta"], means), 0)
        self._mean = (int(state["turn"]), self.last.directions, means) if means else None

    def linearised(self, theta: Tensor, jacobians: Sequence[Tensor] = ()) -> Linearisation:
        shooting, unknowns, shots = self.shooting, self.unknowns, self.shots(theta)
        directions, omega, plain = unknowns.directions(theta), shooting.covariance(shots), shooting.plain
        variances = unknowns.variances(unknowns.hyperprior.vector(self.eta), directions)
        excess = shooting.residual(shots).nan_to_num().square() - omega.diag()
        heat = TEMPERING * self.rough * torch.where(plain > 0, excess @ plain / plain.sum(), excess).clamp(min=0)
        seen = omega + (shooting.floor(omega) + heat + unknowns.discrepancy(variances) * plain).diag()
        whites = [inverse_root(seen[rows, rows]) for rows in shooting.blocks]
        parts = zip(whites, jacobians or self._jacobians(theta, directions), strict=True)
        groups = torch.cat([product(white.float().expand(len(own), -1, -1), own) for white, own in parts], 1)
        design = groups[0] if self.rough else denoised(groups, unknowns.reach(variances))
        noise = NoisePrior.at(unknowns.space, theta, directions)
        return Linearisation(unknowns, shooting, shots, theta, directions, omega, heat, whites, design, noise)

    def propose(self, theta: Tensor) -> Proposal:
        heat = float(self.last.heat.sum()) if self.begun else 0
        if heat and (finer := self.shooting.resolved(theta)) is not self.shooting:  # The field is still changing fast.
            self.shooting, self._resolved = finer, [*self._resolved, theta]
        return self._proposal(self.linearised(theta), heat)

    def _proposal(self, last: Linearisation, heat: float) -> Proposal:
        unknowns, prior, q = self.unknowns, self.unknowns.hyperprior, last.directions.shape[1]
        theta, eta = last.theta, prior.vector(self.eta)
        self._before = {"theta": theta, "eta": eta, "determined": eta.new_tensor(self.determined)}

        def solved(eta: Tensor, near: Linearisation) -> tuple[Posterior, Linearisation]:
            posterior = near.model.at(unknowns.variances(eta, near.directions))
            if self.rough or not len(near.noise.learned):
                return posterior, near
            near = near.tilted(-min(OCCAM_POWER * self.determined, MOST_POWER, MOST_RAISED / posterior.variance(-1)))
            return replace(posterior, model=near.model), near

        posterior, last = solved(eta, last)
        for _ in range(UPDATES):
            (squares, seen), before = posterior.statistics, eta
            eta, self.determined = prior.updated(eta, squares[q:], seen[q:]), unknowns.determined(seen)
            posterior, last = solved(eta, last)
            if last.heat.any() or seen[q:] @ (prior.variances(eta) / prior.variances(before)).log().square() < STILL:
                break
        self.last, self.posterior = last, posterior
        self.eta = self.eta | dict(zip(prior.names, eta.tolist(), strict=True))
        goal = unknowns.space.clipped(unknowns.cleared(theta) + last.placed(posterior, posterior.dual[None])[0])
        constant = FLAT * last.noise.tilt**2

        def merit(at: Tensor) -> float:
            return last.surprise(posterior, at, last.residual(at, self.shots(at))) - constant

        def corrected(trial: Tensor, at: Tensor) -> Tensor:
            """The trial, less what the same Jacobian can mend of the linearisation's error `at` a point near it."""
            error = (last.residual(at, self.shots(at)) - last.expected(at)).nan_to_num()
            return unknowns.space.clipped(trial - last.placed(posterior, posterior.solved(error)[None])[0])

        cooling = float(last.heat.sum()) < COOLING * heat
        return Proposal(
            goal, merit, corrected, float(last.model.y @ posterior.dual) - constant, self.determined, cooling
        )

    def evidence(self, theta: Tensor, shooting: Shooting, omega: Tensor, heat: Tensor) -> float:
        """Its logarithm, by Laplace's method at θ, on these steps and with this covariance of the features.

        Rivals must share those, or chance in their simulations would decide between them. θ was fitted on other steps,
        so it is first moved by what a linear model can mend of the difference.
        """
        last, prior = self.last, self.unknowns.hyperprior
        posterior = replace(last.model, noise=last.covariance(omega, heat)).at(self.posterior.variances)
        residual = self._residual(theta, self.shooting)
        if shooting is not self.shooting:
            dual, root = posterior.solved(self._residual(theta, shooting) - residual), posterior.partial_root(ERRORS)
            theta, residual = theta - last.placed(posterior, dual[None])[0], residual + root @ (root.T @ dual)
        return self._laplace(posterior, theta, residual) - prior.surprise(prior.vector(self.eta))

    def gain(self, theta: Tensor, simpler: "FeaturePosterior", without: Tensor) -> float:
        """In log evidence, over the best fit `without` growth of a `simpler` model. Both use this one's Jacobian."""
        prior, last, eta = self.unknowns.hyperprior, self.last, simpler.eta
        model = replace(last.model, noise=last.covariance((last.omega + simpler.last.omega) / 2, last.heat))
        muted = prior.vector(eta | {"growth": ABSENT, ("growth", "deviation"): ABSENT})
        plain, shooting = model.at(self.unknowns.variances(muted, last.directions)), simpler.shooting
        none = self._laplace(plain, without, self._residual(without, shooting.of_model(self.shooting.dynamics)))
        grown = self._laplace(model.at(self.posterior.variances), theta, self._residual(theta, self.shooting))
        return grown - prior.surprise(prior.vector(self.eta)) - (none - prior.surprise(prior.vector(eta)))

    def complexity(self, theta: Tensor) -> float:
        """Twice the logarithm of Occam's factor: what the evidence lacks of the best likelihood."""
        posterior, prior = self.posterior, self.unknowns.hyperprior
        volume = posterior.root.diagonal().log().sum() - posterior.partial_root(ERRORS).diagonal().log().sum()
        return float(2 * volume + self.unknowns.penalty(theta, posterior.variances)) + 2 * prior.surprise(
            prior.vector(self.eta)
        )

    def _residual(self, theta: Tensor, shooting: Shooting) -> Tensor:
        """With no tilt."""
        last = replace(self.last, shooting=shooting, noise=replace(self.last.noise, tilt=0))
        return last.residual(theta, self.shots(theta) if shooting is self.shooting else shooting.shoot(theta))

    def _laplace(self, posterior: Posterior, theta: Tensor, residual: Tensor) -> float:
        last = self.last
        volume = posterior.root.diagonal().log().sum() - sum(white.diagonal().log().sum() for white in last.whites)
        return -last.surprise(posterior, theta, residual) / 2 - float(volume)
