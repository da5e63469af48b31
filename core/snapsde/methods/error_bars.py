"""From Gauss-Newton's minimum to error bars and a test, which count any variation between replicates."""

from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from snapsde.losses.features import FeatureLoss
from snapsde.methods import replicates
from snapsde.methods.goodness import located, tested
from snapsde.methods.low_fidelity import LowFidelity
from snapsde.methods.signs import lifted, with_positive_signs
from snapsde.methods.task import Estimate, Task
from snapsde.methods.uncertainty import Spread

Z = 1.96
WRONG = 3.0
"""Above this χ² per degree of freedom, the model is too wrong to supply the data's covariance."""


@dataclass(frozen=True, eq=False)
class Minimum:
    """An estimate with no error bars yet, and what those are made from. Its test counts no parameters."""

    estimate: Estimate
    theta: Tensor
    residual: Tensor
    sketch: LowFidelity
    white: Tensor
    wary: Tensor


def with_errors(task: Task, loss: FeatureLoss, minimum: Minimum) -> Estimate:
    dynamics, sketch, white = task.dynamics, minimum.sketch, minimum.white
    theta = with_positive_signs(sketch.geometry, minimum.theta)
    errors, determined = sketch.errors(theta, white)
    raised = lifted(sketch.geometry, theta, ~determined | (errors > dynamics.report(theta).abs()))
    (errors, determined), (spread, effects, rank) = sketch.errors(raised, white), sketch.spread(raised, white)
    deviations, left = replicates.of_residual(task, loss, theta, sketch.grid), None
    rewhiten = minimum.wary @ white.T / white.square().sum(1)
    if deviations is not None:
        pulls = torch.linalg.pinv(effects) @ white @ deviations.T
        errors, spread = _with_batches(errors, spread, pulls, dynamics.report_jacobian(raised))
        left = (deviations @ white.T - (effects @ pulls).T) @ rewhiten.T
    # Refitting under the wary weights, as far as that is linear.
    residual, reach = minimum.wary @ minimum.residual, torch.linalg.qr(rewhiten @ effects).Q
    gain = (residual @ reach).square().sum() * (not task.bounds and not task.pinned)
    test = tested(float(residual @ residual - gain), len(residual) - rank, left)
    test = located(test, loss, minimum.wary, minimum.residual, deviations, (len(task.times), dynamics.frame.dim))
    errors, spread = errors * test.misfit**0.5, spread.widened(test.misfit**0.5)
    # A level σ near zero has an error in σ², measured at the raised level. Its bar reaches the upper 95% limit.
    level, higher = dynamics.report(theta), dynamics.report(raised)
    upper = (level**2 + Z * 2 * higher * errors).sqrt()
    errors = torch.where((raised == theta)[: dynamics.size], errors, (upper - level) / Z)
    if test.misfit > WRONG:  # Its misfit is the finding, and its widened bars already count the weak directions.
        determined = ~sketch.slopes(raised).basis.redundant
    undetermined = frozenset(compress(dynamics.names, ~determined))
    return replace(
        minimum.estimate,
        theta=theta[: dynamics.size],
        test=test,
        errors=errors,
        undetermined=undetermined,
        spread=spread,
    )


def _with_batches(errors: Tensor, spread: Spread, pulls: Tensor, to_reported: Tensor) -> tuple[Tensor, Spread]:
    """`pulls` (r, G) are how far each replicate moves the estimate, in known errors.

    Their scatter is enlarged by Student's t, since few replicates measure it. No error falls below sampling's.
    """
    from scipy.special import stdtrit  # Slow to import.

    student = (float(stdtrit(pulls.shape[1] - 1, 0.975)) / Z) ** 2
    shares, axes = torch.linalg.eigh(student * pulls @ pulls.T)
    between = student**0.5 * (to_reported @ spread.known @ pulls).norm(dim=1)
    return errors.maximum(between), replace(spread, known=spread.known @ axes * shares.clamp(min=1).sqrt())
