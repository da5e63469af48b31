"""A network of one or two coordinates, as a table to interpolate in. Training takes it at far more points than that."""

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.network import Perceptron, TimedNetwork
from snapsde.model.term import Covariates, Field, ScaledTerm

SIDES = {1: (512, 2048), 2: (48, 72, 108)}
"""For so many coordinates, the nodes along each that are tried."""
WIDTH, EDGE = 3.0, 0.9995
"""The nodes lie evenly in tanh(z / WIDTH), so they are densest in the data. The last is where that is `EDGE`."""
TOLERANCE = 0.003
"""Its root mean square error at the data, as a share of the field or of 1. The best fits err ten times as much."""


class Tabulated(ScaledTerm):
    def __init__(self, network: Perceptron, side: int) -> None:
        self.network, self.side, self.weights = network, side, network.size
        along = WIDTH * torch.linspace(-1, 1, side).clamp(-EDGE, EDGE).atanh()
        self.nodes = torch.stack(torch.meshgrid(*[along] * network.dim, indexing="xy")).flatten(1)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        nodes = self.nodes.to(theta).expand(len(theta), -1, -1)
        table = self.network.bind(theta, covariates)(nodes, nodes.new_zeros(())).unflatten(2, (-1, self.side))

        def field(z: Tensor, t: Tensor, population: object = None) -> Tensor:
            places = (z / WIDTH).tanh()
            places = places if len(self.nodes) == 2 else places.expand(-1, 2, -1)  # In 1D, the table has one row.
            return torch.nn.functional.grid_sample(table, places.mT[:, None], "bilinear", "border", True).squeeze(2)

        return field


@torch.no_grad()
def tabulated(dynamics: Dynamics, theta: Tensor, z: Tensor) -> Dynamics:
    """With the smallest table that holds its drift at the points z (d, n), if any does. A GPU would gain nothing."""
    network, frame = dynamics.drift, dynamics.frame
    if not isinstance(network, Perceptron) or isinstance(network, TimedNetwork) or network.architecture.published:
        return dynamics
    own, now = theta[None, dynamics.slots[0]].to(z), z.new_zeros(())
    exact = network.bind(own, {})(z[None], now)
    for side in SIDES.get(frame.dim, ()) if z.is_cpu and not frame.jumps else ():
        error = (table := Tabulated(network, side)).bind(own, {})(z[None], now) - exact
        if error.square().mean() < TOLERANCE**2 * exact.square().mean().clamp(min=1):
            return dynamics.replacing({network: table})
    return dynamics
