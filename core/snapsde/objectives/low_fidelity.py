"""The low-fidelity model: a few paths on fixed noise, which stand in for the full one while Gauss-Newton steers."""

import copy
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde._accel.threads import shared
from snapsde.losses.features import FeatureLoss
from snapsde.objectives import affine_slopes
from snapsde.objectives.coefficients import Coefficients
from snapsde.objectives.ensemble import TOGETHER, Ensemble
from snapsde.objectives.finite_differences import perturbed_means
from snapsde.objectives.space import Basis, ParameterSpace
from snapsde.optimize.gauss_newton import DenseJacobian, LeastSquares
from snapsde.optimize.optimizer import State, nested, part
from snapsde.rng import Seed, Stream
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.paths import Paths
from snapsde.simulation.tangent import Tangent

DIFFERENCE = 4e-3
"""The finite difference along a direction: well above single-precision rounding, and well within the linear range."""
STILL_LINEAR = 0.03
"""How far the fields may move before the Jacobian is taken again."""
MANY = 12
"""With more parameters, a backward pass costs less than a simulation for each."""
ROUGH = 0.5
"""The chance in a Jacobian, beside its weakest direction."""
MOST_SMOOTHED = 40
"""Among more parameters, ordinary chance passes that mark, and central differences would only double the cost."""
LONGEST_DIFFERENCE, LARGEST_FIELD = 0.02, 5.0
"""As a share of the fields, up to that size of theirs. More could step across a noise level's zero."""


@dataclass(frozen=True, eq=False)
class Slopes:
    """Derivatives (2, K, q) of the feature means along `basis`, from each half of the starts, taken at `fields`.

    The basis holds at `theta`, which is near.
    """

    theta: Tensor
    fields: Tensor
    basis: Basis
    halves: Tensor


class LowFidelity:
    """The feature means as a cheap, smooth function of θ, near `anchor`."""

    def __init__(
        self, experiment: Experiment, loss: FeatureLoss, space: ParameterSpace, anchor: Tensor, paths: int, seed: Seed
    ) -> None:
        self.experiment = replace(experiment, start=experiment.start.at(anchor[space.dynamics.size :], anchored=True))
        self.loss, self.space, self.reach = loss, space, 0.0
        self.tangent = len(anchor) > MANY and Tangent.suits(space.dynamics) and type(experiment.propagator) is Paths
        self.together = 2 if self.tangent or affine_slopes.suits(experiment) else min(TOGETHER, len(anchor) + 1)
        self.halves = [
            Ensemble(self.experiment, loss, starts, paths // 2, seed.of(Stream.LOW_FIDELITY, i))
            for i, starts in enumerate(experiment.pool(paths).halves())
        ]
        self.formulas = Coefficients.of_formulas(space)
        self._slopes: Slopes | None = None
        self._last: tuple[Tensor, Tensor] | None = None

    def __call__(self, theta: Tensor) -> Tensor:
        if self._last is None or self._last[0] is not theta:
            self._last = (
                theta,
                torch.cat([*shared(lambda half: half.means(theta[None], self.together), self.halves)]).mean(0),
            )
        return self._last[1]

    def slopes(self, theta: Tensor) -> Slopes:
        law = theta[self.space.dynamics.size :]  # Its weights are in the frame's units already.
        fields = torch.cat([self.space.fields(theta), law])
        if self._slopes is None or (fields - self._slopes.fields).norm() > STILL_LINEAR:
            basis = self.space.basis(theta, within_curvature=True)
            ones = torch.ones_like(law)
            directions, lengths = torch.block_diag(basis.directions, ones.diag()), torch.cat([basis.lengths, ones])
            basis = replace(basis, directions=directions, lengths=lengths)
            self._slopes = Slopes(theta, fields, basis, self._halves(theta, basis.directions).contiguous())
        taken = self._slopes
        directions = self.formulas.transported(taken.basis.directions, taken.theta, theta)
        return replace(taken, theta=theta, basis=replace(taken.basis, directions=directions))

    def state(self) -> State:
        if not (taken := self._slopes):
            return {}
        return {"theta": taken.theta, "fields": taken.fields, "halves": taken.halves} | nested(basis=vars(taken.basis))

    def restore(self, state: State) -> None:
        if state:
            self._slopes = Slopes(state["theta"], state["fields"], Basis(**part(state, "basis")), state["halves"])

    def _halves(self, theta: Tensor, directions: Tensor) -> Tensor:
        if affine_slopes.suits(self.experiment):
            return affine_slopes.affine_slopes(self.halves, theta, directions)
        along, halves = directions.T, self.halves
        changes = [-self.reach * along, self.reach * along] if self.reach else [0 * theta[None], DIFFERENCE * along]
        if self.formulas.bend(theta, *changes):
            straight = replace(self.experiment, dynamics=self.experiment.dynamics.linear_about(theta))
            halves = [replace(half, experiment=straight) for half in halves]
        every, sparsity = torch.cat(changes), self.space.sparsity
        if self.tangent and not self.reach:
            linear = replace(halves[0].experiment, propagator=Tangent(self.experiment.propagator.wall))
            means = [*shared(lambda half: replace(half, experiment=linear).means(theta + every, self.together), halves)]
        else:
            means = [*shared(lambda half: perturbed_means(half, sparsity, theta, every, self.together), halves)]
        before, after = torch.stack(means).tensor_split([len(changes[0])], 1)
        return (after - before).nan_to_num().mT / (2 * self.reach or DIFFERENCE)

    def smooth_if_rough(self, theta: Tensor, white: Tensor) -> None:
        """Near a separatrix, a few paths have enormous slopes. Differences over about a standard error tame those."""
        halves = white @ self.slopes(theta).halves
        if self.reach or not halves.shape[2] or len(theta) > MOST_SMOOTHED:
            return
        weakest = torch.linalg.svdvals(halves.mean(0))[-1]
        if torch.linalg.matrix_norm(halves[0] - halves[1], 2) / 2 > ROUGH * weakest:
            longest = LONGEST_DIFFERENCE * self.slopes(theta).fields.norm().clamp(1, LARGEST_FIELD)
            self.reach, self._slopes = float((2 / weakest).clamp(DIFFERENCE, longest)), None

    def within(self, space: ParameterSpace) -> "LowFidelity":
        """On the same noise, along that space's directions."""
        other = copy.copy(self)
        other.space, other._slopes = space, None
        return other

    def least_squares(
        self, target: Tensor, white: Tensor, centre: Tensor, precision: Tensor | None = None
    ) -> LeastSquares:
        """With a Gaussian prior about `centre`, if each parameter has a `precision`: one over its deviation."""
        prior, bounds = centre.new_zeros(0, len(centre)) if precision is None else precision.diag(), self.space.bounds

        def jacobian(theta: Tensor) -> DenseJacobian:
            basis = (slopes := self.slopes(theta)).basis
            directions = basis.shortened
            matrix = torch.cat([white @ slopes.halves.mean(0) * basis.lengths, prior @ directions])

            def path(step: Tensor) -> Tensor:
                return self.space.clipped(theta + self.formulas.straight(theta, directions, step[None])[0]) - theta

            return DenseJacobian(directions, matrix, bounds.room(theta) if bounds else None, path)

        return LeastSquares(
            lambda theta: torch.cat([white @ (self(theta) - target), prior @ (theta - centre)]), jacobian
        )
