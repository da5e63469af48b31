"""From Gauss-Newton's minimum to error bars and a test, which count any variation between replicates."""

from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from snapsde.inference.estimate import Estimate
from snapsde.inference.goodness import located, tested
from snapsde.inference.uncertainty import Uncertainty, along_directions, marginalised, signal_to_noise
from snapsde.linalg import colouring
from snapsde.model.term import NOISES
from snapsde.objectives import replicates
from snapsde.objectives.ensemble import Ensemble, Forecast
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.objectives.space import ParameterSpace

Z = 1.96
WRONG = 3.0
"""Above this χ² per degree of freedom, the model is too wrong to supply the data's covariance."""
CLEAR = 10.0
"""Below this signal-to-noise ratio, a Jacobian's own noise scatters the estimate and blurs its error bars."""
FAINT = 0.2
"""In the frame. A fainter noise acts through its square, so the slope at its own level says little about its error."""


@dataclass(frozen=True, eq=False)
class Minimum:
    """An estimate with no error bars yet, and what those are made from. Its test counts no parameters.

    The low-fidelity `model` should give `target` at the true θ. The `forecast` is the high-fidelity `ensemble`'s.
    If the model seemed `wrong` on the way, the data supplied their own covariance.
    """

    estimate: Estimate
    theta: Tensor
    model: LowFidelity
    target: Tensor
    ensemble: Ensemble
    forecast: Forecast
    wrong: bool

    @property
    def residual(self) -> Tensor:
        return self.model(self.theta) - self.target


def _jacobians(model: LowFidelity, theta: Tensor, white: Tensor) -> tuple[Tensor, int, float]:
    """What `marginalised` gives for the model's own directions, and a standard error that would say nothing."""
    slopes, size = model.slopes(theta), model.space.dynamics.size
    named, vague = slopes.halves.shape[2] - (len(theta) - size), 3 * max(1, float(slopes.fields.norm()))
    return *marginalised(white @ slopes.halves, named, vague), vague


def needs_more_paths(model: LowFidelity, theta: Tensor, white: Tensor) -> bool:
    halves, _, vague = _jacobians(model, theta, white)
    return bool((signal_to_noise(halves, vague)[0] < CLEAR).any())


def linearised(model: LowFidelity, theta: Tensor, white: Tensor) -> tuple[Uncertainty, Tensor, int]:
    """At θ; with the whitened residual's change (K, r) for each known error, and the degrees of freedom spent."""
    halves, spent, vague = _jacobians(model, theta, white)
    along = along_directions(halves, vague)
    directions = model.slopes(theta).basis.directions[: model.space.dynamics.size, : halves.shape[2]]
    found = Uncertainty(directions @ along.known, directions @ along.vague)
    return found, halves.mean(0) @ along.known, along.known.shape[1] + spent


def standard_errors(model: LowFidelity, theta: Tensor, white: Tensor) -> tuple[Tensor, Tensor]:
    """The named parameters', and whether each is determined."""
    errors, determined = linearised(model, theta, white)[0].of(model.space.dynamics.report_jacobian(theta))
    return errors, determined & ~model.slopes(theta).basis.redundant


def with_errors(minimum: Minimum) -> Estimate:
    model, white, robust, residual = minimum.model, minimum.forecast.white, minimum.forecast.robust, minimum.residual
    space, dynamics, theta = model.space, model.space.dynamics, model.space.with_positive_signs(minimum.theta)
    errors, determined = standard_errors(model, theta, white)
    raised = _raised(space, theta, ~determined | (errors > dynamics.report(theta).abs()))
    if not raised.equal(theta):
        errors, determined = standard_errors(model, raised, white)
    (uncertainty, effects, rank), rewhiten = linearised(model, raised, white), robust @ colouring(white)
    step = -uncertainty.known @ torch.linalg.pinv(effects) @ white @ residual
    uncertainty = replace(uncertainty, centre=(raised, step))
    deviations = replicates.of_residual(replace(minimum.ensemble, experiment=model.experiment), space.series, theta)
    left = None
    if deviations is not None:
        pulls = torch.linalg.pinv(effects) @ white @ deviations.T
        errors, uncertainty = _with_batches(errors, uncertainty, pulls, dynamics.report_jacobian(raised))
        left = (deviations @ white.T - (effects @ pulls).T) @ rewhiten.T
    # Refitting under the test's weights, as far as that is linear.
    tested_residual, reach = robust @ residual, torch.linalg.qr(rewhiten @ effects).Q
    gain = (tested_residual @ reach).square().sum() * (not space.bounds and not space.pinned)
    test = tested(float(tested_residual @ tested_residual - gain), len(robust) - rank, left)
    shape = model.experiment.matched(space.series), dynamics.frame.measured
    test = located(test, model.loss.features, robust, residual, deviations, *shape)
    errors, uncertainty = errors * test.misfit**0.5, uncertainty.widened(test.misfit**0.5)
    # A level σ near zero has an error in σ², measured at the raised level. Its bar reaches the upper 95% limit.
    level, higher = dynamics.report(theta), dynamics.report(raised)
    upper = (level**2 + Z * 2 * higher * errors).sqrt()
    errors = torch.where((raised == theta)[: dynamics.size], errors, (upper - level) / Z)
    if test.misfit > WRONG:  # Its misfit is the finding, and its widened bars already count the weak directions.
        determined = ~model.slopes(raised).basis.redundant
    found = replace(minimum.estimate, theta=theta[: dynamics.size], test=test, errors=errors, uncertainty=uncertainty)
    return replace(found, undetermined=frozenset(compress(dynamics.names, ~determined)))


def _raised(space: ParameterSpace, theta: Tensor, among: Tensor) -> Tensor:
    """θ, with each faint noise level among those marked raised to `FAINT`."""
    effect, raised = space.effects(theta), theta.clone()
    for i in (i for term, slots in space.dynamics.named.items() if term.role in NOISES for i in slots.tolist()):
        if among[i] and 0 < abs(theta[i]) * effect[i] < FAINT and space.is_even(theta, [i]):
            raised[i] = FAINT / effect[i]
    return raised


def student(replicates: int) -> float:
    """The factor on a variance that so many measure, which makes a Gaussian's 95% interval Student's."""
    from scipy.special import stdtrit  # Slow to import.

    return (float(stdtrit(replicates - 1, 0.975)) / Z) ** 2


def _with_batches(
    errors: Tensor, uncertainty: Uncertainty, pulls: Tensor, to_reported: Tensor
) -> tuple[Tensor, Uncertainty]:
    """`pulls` (r, G) are how far each replicate moves the estimate, in known errors.

    Their scatter is enlarged by Student's t, since few replicates measure it. No error falls below sampling's.
    """
    wider = student(pulls.shape[1])
    shares, axes = torch.linalg.eigh(wider * pulls @ pulls.T)
    between = wider**0.5 * (to_reported @ uncertainty.known @ pulls).norm(dim=1)
    return errors.maximum(between), replace(uncertainty, known=uncertainty.known @ axes * shares.clamp(min=1).sqrt())
