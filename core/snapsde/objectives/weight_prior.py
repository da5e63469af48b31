"""A Gaussian process's prior beside a likelihood of transitions, with its variances chosen by the evidence."""

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.objectives.transition_density import TransitionDensity, Transitions
from snapsde.optimize.evidence import Hyperprior, LinearModel, inverse_root

WORK = 1e10
"""Multiplications for the information of the weights. More transitions than that allows are sampled."""
FEWEST = 1000
VALUES = 2**22
FAINTEST = 1e-2
"""Against the first guess at the prior. Directions with less information are left out."""
LARGEST_RESIDUAL = 2.0
"""In standard errors. A larger one comes from what the information leaves out: the drift's effect on a variance."""
UPDATES = 6


class WeightPrior:
    """For the drift's weights, in its `slots` of θ. `posterior` is that of the last update."""

    def __init__(self, dynamics: Dynamics) -> None:
        ((self.term, self.slots),) = dynamics.processes.items()
        self.hyperprior = Hyperprior.of(self.term.variances, [weight.groups for weight in self.term.prior])
        self.eta = self.hyperprior.vector({})
        self.variances, self.determined = self.hyperprior.variances(self.eta), 0.0

    def __call__(self, x: Tensor) -> tuple[float, Tensor]:
        """Its log density, less a constant, and the gradient."""
        pull = x[self.slots] / self.variances
        return -float(pull @ x[self.slots]) / 2, torch.zeros_like(x).index_copy(0, self.slots, -pull)

    def complexity(self, x: Tensor) -> float:
        """Twice the logarithm of Occam's factor."""
        return 2 * (float(self.posterior.root.diagonal().log().sum()) - self(x)[0] + self.hyperprior.surprise(self.eta))

    def update(self, density: TransitionDensity, transitions: Transitions, x: Tensor) -> Tensor:
        """Chooses the variances for the likelihood as it is near x. Returns directions of one standard error each.

        x is taken to be the posterior's maximum so far, where the likelihood's slope is the opposite of the prior's.
        """
        information, scale = self._information(density, transitions, x), self.term.variances.sqrt()
        strengths, axes = torch.linalg.eigh(information * scale.outer(scale))
        roots, axes = strengths[kept := strengths > FAINTEST].sqrt()[:, None], axes.T[kept]
        score = x[self.slots] / self.variances
        design, eye = roots * axes / scale, torch.eye(len(roots)).to(x)
        left = ((axes * scale / roots) @ score).clamp(-LARGEST_RESIDUAL, LARGEST_RESIDUAL)
        model = LinearModel(design.float(), design @ x[self.slots] + left, eye)
        for _ in range(UPDATES if score.any() else 0):
            self.eta = self.hyperprior.updated(self.eta, *model.at(self.variances).statistics)
            self.variances = self.hyperprior.variances(self.eta)
        self.posterior, scale = model.at(self.variances), self.variances.sqrt()
        self.determined = float(self.posterior.statistics[1].sum())
        return scale[:, None] * inverse_root(information * scale.outer(scale) + torch.eye(len(scale)).to(x)).T

    def _information(self, density: TransitionDensity, transitions: Transitions, x: Tensor) -> Tensor:
        """Fisher's, through each transition's mean by the midpoint rule. An unsure pairing gives less (Louis, 1982)."""
        term, p, d = self.term, len(self.slots), density.dynamics.frame.dim
        some, total = transitions.thinned(max(int(WORK / (d * p * p)), FEWEST)), x.new_zeros(p, p)
        white = density.at(x, some).white
        lost = some.weight @ (white @ some.scatter * white).sum((1, 2)) / some.weight.sum() / white.shape[1]
        for part in (some[rows] for rows in some.cuts(VALUES // (p * d) + 1)):
            (middle, whitened), gap = density.response(x, part), part.gap[:, None, None]
            z = term.inputs(middle.nan_to_num().T, density.model(part).covariates)
            slopes = term.slopes(term.at(x[None, self.slots]))(z[None]).permute(2, 0, 1)
            shifts = torch.linalg.matrix_exp((gap / 2 * slopes).contiguous()) * gap @ term.at_points(z).permute(2, 1, 0)
            design = (whitened(shifts) * part.weight.sqrt()[:, None, None]).nan_to_num(0, 0, 0).flatten(0, 1)
            total.addmm_(design.T, design)
        return total * (1 - lost.nan_to_num()).clamp(min=0.1) * len(transitions) / len(some)
