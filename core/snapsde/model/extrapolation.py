"""A Gaussian process's error beyond the data, as a field that each draw from the posterior can carry."""

from dataclasses import replace

from torch import Tensor

from snapsde.model.process import Process
from snapsde.model.term import Covariates, Field, ScaledTerm

POINTS = 256
"""Of the basis's, from which the distance is taken at every step."""


class Extrapolation(ScaledTerm):
    """One standard normal weight for each coordinate, times the process's `extrapolation` error.

    That levels off one spread beyond the data, as the process does: otherwise half of the draws would explode.
    """

    capturable = False

    def __init__(self, process: Process, theta: Tensor) -> None:
        super().__init__(process.frame)
        basis, self.inputs, self.weights = process.basis, process.inputs, process.frame.dim
        self.basis = replace(basis, points=basis.points[:, :: 1 + basis.points.shape[1] // POINTS])
        self.slope = process.usual_slope(theta)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        size = theta[..., None] * self.slope.to(theta)
        if not theta.any():
            return lambda z, t, population=None: size

        def field(z: Tensor, t: Tensor, population: object = None) -> Tensor:
            beyond = self.basis.beyond(self.inputs(z, covariates).transpose(0, 1).flatten(1).float())
            return size * beyond.tanh().view(len(z), 1, -1)

        return field
