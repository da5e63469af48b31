"""Draws from the posterior of a model with Gaussian processes, and the test of its fit."""

import torch
from torch import Tensor

from snapsde._accel.threads import shared
from snapsde.inference.goodness import GoodnessOfFit, located, tested
from snapsde.linalg import whitener
from snapsde.objectives.posterior import FeaturePosterior, Linearisation
from snapsde.optimize.evidence import Posterior
from snapsde.rng import Seed, Stream

PRIORS = 8
"""Draws of the prior's variances, among which the draws of θ are shared."""


def draws(objective: FeaturePosterior, theta: Tensor, count: int, seed: Seed) -> Tensor:
    """About the estimate θ, (count, size). They count the uncertainty of the prior's variances, and any replicates'."""
    last, unknowns, best = objective.last, objective.unknowns, objective.posterior
    prior, centre = unknowns.hyperprior, last.placed(best, best.dual[None])

    def some(turn: int) -> Tensor:
        rng, sign = seed.of(Stream.VARIANCES, turn // 2).on(torch.device("cpu")), (-1) ** turn
        posterior = prior.perturbed(prior.vector(objective.eta), best, sign, rng)
        own = len(range(turn, count, PRIORS))
        return _conditioned(last, posterior, own, seed.of(Stream.POSTERIOR, turn).on(torch.device("cpu"))) - centre

    found = torch.cat([*shared(some, range(min(PRIORS, count)))])
    if (deviations := last.shooting.deviations(last.shots)) is not None:
        from scipy.special import stdtrit  # Slow to import.

        rows = torch.nn.functional.pad(last.whitened(deviations.T), (0, 0, 0, len(last.noise.slopes)))
        pulls = last.placed(best, torch.cholesky_solve(rows, best.root).T)
        normal = torch.randn(count, len(pulls), generator=seed.of(Stream.REPLICATES).on(torch.device("cpu")))
        found += normal.to(pulls) @ pulls * ((float(stdtrit(len(pulls) - 1, 0.975)) / 1.96) ** 2 - 1) ** 0.5
    return theta + found


def _conditioned(last: Linearisation, posterior: Posterior, count: int, rng: torch.Generator) -> Tensor:
    """Draws from the prior, each moved by the difference between the data and its own (Matheron's rule)."""
    unknowns, model, variances, q = last.unknowns, last.model, posterior.variances, last.directions.shape[1]

    def normal(scale: Tensor) -> Tensor:
        return torch.randn(count, len(scale), generator=rng).to(scale) * scale

    weights = normal(variances[: model.design.shape[1]].sqrt())
    found, y = weights[:, :q] @ last.directions.T, (weights.float() @ model.design.T).double()
    found[:, unknowns.weights] = weights[:, q:]
    for term, epochs, own in zip(unknowns.deviating, last.deviations, unknowns.of_deviations(variances), strict=True):
        for slots in unknowns.slots[term][1:]:
            found[:, slots] = normal(own.sqrt())
        for slots, rows, design in epochs:
            y[:, rows] += found[:, slots] @ design.double().T
    y += normal(torch.ones_like(model.y)) @ posterior.partial_root(3).T
    return found + last.placed(posterior, torch.cholesky_solve((model.y - y).T, posterior.root).T)


def goodness(objective: FeaturePosterior, theta: Tensor) -> GoodnessOfFit:
    """Of the features under their sampling covariance alone, less a degree of freedom for each number determined."""
    shooting, shots = objective.shooting, objective.shots(theta)
    omega, residual = shooting.covariance(shots, batches=False), shooting.residual(shots)
    white = whitener(omega + (floor := shooting.floor(omega)).diag(), scaled=True)
    white = whitener(omega + floor.diag(), 0)
    dof = len(white) - float(white.square().sum(0) @ floor) - objective.determined
    deviations, series = shooting.deviations(shots), shooting.series
    white = white * shooting.unbiased**0.5
    test = tested(float((white @ residual).square().sum()), round(dof), None if deviations is None else deviations @ white.T)
    return located(test, shooting.features, white, residual, deviations, (len(series.times), len(series.clouds[0].x)))
