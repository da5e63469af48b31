"""The prior on noise that coordinates share, for weighing a full G against a diagonal one."""

import math

import torch
from torch import Tensor

from snapsde.model.noise import Triangular
from snapsde.objectives.posterior import FeaturePosterior
from snapsde.optimize.evidence import cholesky

CORRELATION = 0.5
"""The standard deviation of an entry below G's diagonal, as a share of its row's noise, which it cannot exceed."""


def prior_gain(objective: FeaturePosterior) -> float:
    """What the log evidence of a full G gains if its entries below the diagonal have a proper prior, not a vague one.

    In that prior, either all of them differ from zero or any one does. It is exact in the last linear model.
    """
    last, posterior, dynamics = objective.last, objective.posterior, objective.unknowns.space.dynamics
    noise, q = dynamics.diffusion, last.directions.shape[1]
    assert isinstance(noise, Triangular)
    slots, below = dynamics.terms[noise], noise.rows != noise.columns
    unit = noise.levels(last.theta[slots])[noise.rows[below]]
    along, variances = last.directions[slots[below]] / unit[:, None], posterior.variances[:q]
    mean = last.theta[slots[below]] / unit + along @ posterior.mean[:q]
    vague, pulls = along * variances @ along.T, along * variances @ posterior.model.design[:, :q].double().T
    covariance = vague - pulls @ posterior.solved(pulls).T

    def density(prior: Tensor) -> Tensor:
        root = cholesky(covariance + prior.diag())
        return -mean @ torch.cholesky_solve(mean[:, None], root)[:, 0] / 2 - root.diagonal().log().sum()

    every = torch.full_like(mean, CORRELATION**2)
    one = torch.stack([*map(density, every.diag())]).logsumexp(0) - math.log(len(mean))
    return float(one.logaddexp(density(every)) - math.log(2) + cholesky(vague).diagonal().log().sum())
