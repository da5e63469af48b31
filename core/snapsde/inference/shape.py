"""Whether a learned mixture is too simple: Rao's score test for the skewness and the kurtosis of its Gaussians.

To lowest order, that is all that splitting a Gaussian in two can change. It has far fewer degrees of freedom than the
test of the whole model, which can pass while the mixture biases the equation.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde.inference.error_bars import Minimum
from snapsde.inference.goodness import GoodnessOfFit
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.rng import Seed
from snapsde.simulation.initial import Mixture, Several, together

PATHS = 2**14
"""As few as a Jacobian for error bars has. Its noise costs the test power, and leaves its level as it is."""
LEVEL = 0.157
"""As in Akaike's rule for one parameter. That rule then decides, so a false alarm costs little but time."""


@dataclass(frozen=True, eq=False)
class Bent(Mixture):
    """Its last weights add Hermite's polynomials of orders 2 and 3 to each Gaussian's noise (Cornish and Fisher)."""

    @classmethod
    def around(cls, law: Mixture) -> "Bent":
        count = len(law.weights) // law.width(law.dim)
        return cls(law.time, torch.nn.functional.pad(law.weights, (0, 2 * law.dim * count)), law.dim)

    def _split(self, weights: Tensor) -> list[Tensor]:
        count = weights.shape[-1] // (self.width(self.dim) + 2 * self.dim)
        return [*weights.tensor_split([count * self.width(self.dim)], -1)]

    def parts(self, weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return super().parts(self._split(weights)[0])

    def _standard(self, weights: Tensor, u: Tensor) -> Tensor:
        skew, tail = self._split(weights)[1].unflatten(-1, (2, -1, self.dim, 1)).unbind(-4)
        return u + skew * (u * u - 1) + tail * u * (u * u - 3)


def too_simple(minimum: Minimum, seed: Seed) -> bool:
    """By the χ² that bending would gain to first order, beyond what the fit's own parameters can."""
    model, theta, white = minimum.model, minimum.theta, minimum.forecast.white
    law = model.experiment.start.at(theta[(size := model.space.dynamics.size) :])
    laws = [own for own in (law.parts if isinstance(law, Several) else [law]) if isinstance(own, Mixture)]
    each = [*map(Bent.around, laws)]
    experiment, wider = replace(model.experiment, start=(bent := together(each))), bent.after(theta[:size])
    jacobian = white @ LowFidelity(experiment, model.loss, model.space, wider, PATHS, seed).slopes(wider).halves.mean(0)
    added = torch.cat([torch.arange(len(a.weights)) >= len(b.weights) for a, b in zip(each, laws, strict=True)])
    added = torch.nn.functional.pad(added, (jacobian.shape[1] - len(added), 0)).to(theta.device)
    known = jacobian[:, ~added]
    reach = torch.linalg.qr(torch.cat([known, jacobian[:, added]], 1)).Q[:, known.shape[1] :]
    chance = GoodnessOfFit(float((white @ minimum.residual @ reach).square().sum()), reach.shape[1]).p_value
    return chance is not None and chance < LEVEL
