"""Draws from the posterior of a model with Gaussian processes, and the test of its fit."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from snapsde.inference.error_bars import student
from snapsde.inference.estimate import Estimate
from snapsde.inference.goodness import GoodnessOfFit, located, tested
from snapsde.objectives.posterior import FeaturePosterior, Linearisation
from snapsde.objectives.priors import ERRORS, VAGUE
from snapsde.objectives.space import ParameterSpace
from snapsde.objectives.weight_prior import WeightPrior
from snapsde.optimize.evidence import Hyperprior, Posterior, inverse_root
from snapsde.rng import Seed, Stream

CPU = torch.device("cpu")
DRAWS = 192
PRIORS = 8
"""Draws of the prior's variances, among which the draws of θ are shared."""


def _posteriors(
    prior: Hyperprior, eta: Tensor, best: Posterior, count: int, seed: Seed
) -> Iterator[tuple[Posterior, int, torch.Generator]]:
    """At opposite pairs of draws of the variances. Each has its share of the `count`, and random numbers for those."""
    for turn in range(min(PRIORS, count)):
        posterior = prior.perturbed(eta, best, (-1) ** turn, seed.of(Stream.VARIANCES, turn // 2).on(CPU))
        yield posterior, len(range(turn, count, PRIORS)), seed.of(Stream.POSTERIOR, turn).on(CPU)


def draws(objective: FeaturePosterior, theta: Tensor, share: float, seed: Seed) -> Tensor:
    """That share of them, about θ. They count the uncertainty of the prior's variances, and any replicates' scatter."""
    last, prior, best = objective.last, objective.unknowns.hyperprior, objective.posterior
    each = _posteriors(prior, prior.vector(objective.eta), best, round(DRAWS * share), seed)
    found = torch.cat([_conditioned(last, *own) for own in each]) - last.placed(best, best.dual[None])
    if (deviations := last.shooting.deviations(last.shots)) is not None:
        rows = torch.nn.functional.pad(last.whitened(deviations.T).T, (0, len(last.noise.slopes)))
        normal = torch.randn(len(found), len(rows), generator=seed.of(Stream.REPLICATES).on(CPU)).to(rows)
        found += normal @ last.placed(best, best.solved(rows)) * (student(len(rows)) - 1) ** 0.5
    return theta + found


def _conditioned(last: Linearisation, posterior: Posterior, count: int, rng: torch.Generator) -> Tensor:
    """Draws from the prior, each moved by the difference between the data and its own (Matheron's rule)."""
    unknowns, q, (weights, y) = last.unknowns, last.directions.shape[1], posterior.simulated(count, ERRORS, rng)
    found, variances = weights[:, :q] @ last.directions.T, unknowns.of_deviations(posterior.variances)
    found[:, unknowns.weights] = weights[:, q:]
    for term, epochs, own in zip(unknowns.deviating, last.deviations, variances, strict=True):
        found[:, unknowns.slots[term][1:]] = torch.randn(count, *own.shape, generator=rng).to(own) * own.sqrt()
        for _, slots, rows, design in epochs:
            y[:, rows] += found[:, slots] @ design.double().T
    return found + last.placed(posterior, posterior.solved(last.model.y - y))


def likelihood_draws(prior: WeightPrior, theta: Tensor, errors: Tensor, seed: Seed) -> Tensor:
    """Likewise. The named parameters have their own independent `errors` (p, r)."""
    best, parts = prior.posterior, []
    for posterior, count, rng in _posteriors(prior.hyperprior, prior.eta, best, DRAWS, seed):
        weights, y = posterior.simulated(count, 0, rng)
        named = torch.randn(count, errors.shape[1], generator=rng).to(errors) @ errors.T
        parts.append(torch.cat([named, weights + posterior.weights(posterior.solved(best.model.y - y)) - best.mean], 1))
    return theta + torch.cat(parts)


def with_draws(found: Estimate, space: ParameterSpace, draws: Tensor) -> Estimate:
    """And the named parameters' errors. One whose draws are half as wide as its prior is undetermined."""
    dynamics, theta, count = space.dynamics, space.with_positive_signs(found.theta), len(space.dynamics.names)
    draws = draws * torch.where(theta == found.theta, 1, -1)
    changes, slopes = (draws - theta)[:, :count] / len(draws) ** 0.5, dynamics.report_jacobian(theta)
    basis, errors = space.basis(theta, within_curvature=True), (changes @ slopes.T).norm(dim=0)
    vague = basis.redundant | (errors > VAGUE / 2 * (slopes @ basis.shortened).norm(dim=1))
    undetermined = frozenset(compress(dynamics.names, vague))
    return replace(found, theta=theta, errors=errors, draws=draws, undetermined=undetermined)


def goodness(objective: FeaturePosterior, theta: Tensor, places: bool = True) -> GoodnessOfFit:
    """Of the features under their sampling covariance alone, less a degree of freedom for each number determined."""
    shooting, shots, series = objective.shooting, objective.shots(theta), objective.shooting.series
    omega, residual, deviations = (
        shooting.covariance(shots, False),
        shooting.residual(shots),
        shooting.deviations(shots),
    )
    floor = shooting.floor(omega)
    white = inverse_root(omega + floor.diag())
    dof = max(round(len(white) - _floored(objective, omega, floor) - objective.determined), 1)
    white = white * shooting.unbiased**0.5
    test = tested(float((white @ residual).square().sum()), dof, None if deviations is None else deviations @ white.T)
    shape = shooting.matched, len(series.clouds[0].x)
    return located(test, shooting.features, white, residual, deviations, *shape) if places else test


def _floored(objective: FeaturePosterior, omega: Tensor, floor: Tensor) -> float:
    """The χ² that errors with the `floor`'s variances would leave after the fit. The data have no such errors."""
    last, posterior = objective.last, objective.posterior
    errors = torch.nn.functional.pad(last.whitened(floor.sqrt().diag()).T, (0, len(last.noise.slopes)))
    root = posterior.partial_root(ERRORS)
    left = (root[: len(omega)] @ root.T) @ posterior.solved(errors).T
    return float((inverse_root(last.whitened_covariance(omega + floor.diag())) @ left).square().sum())
