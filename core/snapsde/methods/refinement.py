"""Gauss-Newton on a potential network's last layer, once Adam has shaped the layers below it.

Drift and noise can nearly stand in for each other, and Adam creeps along that valley. The force is linear in the last
layer, which has few weights in any dimension, and a gradient has no circulation that snapshots could miss.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snapsde.methods import moments
from snapsde.methods.geometry import Geometry
from snapsde.methods.signs import with_positive_signs
from snapsde.methods.task import Estimate, Task
from snapsde.model.dynamics import Dynamics
from snapsde.model.initial import Learned
from snapsde.model.network import PotentialNetwork
from snapsde.model.term import Field, Term

PROBE_POINTS = 4096
FAINTEST = 3e-3
"""Combinations of the hidden units whose force is under this share of the strongest one's stay as Adam left them."""


class LastLayer(Term):
    """`network` at its `weights`, plus moves of the last layer that each change the force at points z (d, n) by 1.

    `stiffness` is one over each move's plausible size: the whole force for the strongest, and less for finer ones.
    """

    def __init__(self, network: PotentialNetwork, weights: Tensor, z: Tensor) -> None:
        self.network, self.weights, width = network, weights, network.architecture.width
        units = torch.nn.functional.pad(torch.eye(width).to(weights), (len(weights) - width, 0))
        alone = torch.nn.functional.pad(weights[:-width], (0, width)) + units
        forces = network.bind(alone, weights.dtype)(z.to(weights).expand(width, -1, -1), z.new_zeros(()))
        axes, strengths, _ = torch.linalg.svd(forces.flatten(1) / z.shape[1] ** 0.5, full_matrices=False)
        kept = strengths > FAINTEST * strengths[0]
        self.moves = (axes / strengths).T[kept] @ units
        force = (weights[-width:] @ axes * strengths).norm().clamp(min=1)
        self.stiffness = (strengths[0] / strengths[kept]).sqrt() / force
        self.size = len(self.moves)
        self.names = tuple(f"last layer {i + 1}" for i in range(self.size))

    def start(self, rng: torch.Generator) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float64)

    def bind(self, theta: Tensor, dtype: torch.dtype) -> Field:
        return self.network.bind(self.weights + theta @ self.moves, dtype)

    def text(self, values: Sequence[str]) -> list[str]:
        return self.network.text(values)


def last_layer_refined(task: Task, rough: Estimate) -> Estimate:
    """Adam's estimate, refined if it has such a network alone and does not yet fit. It gains no error bars."""
    dynamics, p = task.dynamics, len(task.dynamics.names)
    if not (isinstance(dynamics.drift, PotentialNetwork) and dynamics.size == p + dynamics.drift.size):
        return rough
    if not (task.method.polish and rough.test and rough.test.rejected):
        return rough
    layer = LastLayer(dynamics.drift, rough.theta[p:], task.pooled(PROBE_POINTS))

    def whole(theta: Tensor) -> Tensor:
        return torch.cat([theta[layer.size : layer.size + p], layer.weights + theta[: layer.size] @ layer.moves])

    linear = replace(
        task,
        dynamics=Dynamics(dynamics.frame, layer, dynamics.diffusion, dynamics.blur),
        method=replace(task.method, steps=rough.steps + task.method.polish),
        report=lambda step, loss, theta: task.report(step, loss, whole(theta)),
        law=rough.initial if isinstance(rough.initial, Learned) else None,
    )
    first = linear.with_law(torch.cat([rough.theta.new_zeros(layer.size), rough.theta[:p]]))
    stiffness = torch.cat([layer.stiffness, first.new_zeros(len(first) - layer.size)])
    found = moments.refine(moments.Run(linear, rough.steps), first, 1.0, stiffness).estimate
    return replace(found, theta=with_positive_signs(Geometry(task), whole(found.theta)))
