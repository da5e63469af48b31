"""Gauss-Newton on a potential network's last layer, once Adam has shaped the layers below it.

Drift and noise can nearly stand in for each other, and Adam creeps that way. The force is linear in the last
layer, which has few weights in any dimension, and a gradient has no circulation that snapshots could miss.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snapsde.estimators.estimator import Estimator
from snapsde.estimators.matching import Matching
from snapsde.inference.estimate import Estimate
from snapsde.model.dynamics import Dynamics
from snapsde.model.network import PotentialNetwork
from snapsde.model.term import Covariates, Field, ScaledTerm
from snapsde.objectives.ensemble import feature_loss
from snapsde.objectives.space import ParameterSpace

PROBE_POINTS = 4096
FAINTEST = 3e-3
"""Combinations of the hidden units whose force is under this share of the strongest one's stay as Adam left them."""


class LastLayer(ScaledTerm):
    """`network` at its `trained` weights, plus directions of the last layer that each change the force at z by 1.

    `precision` is one over each one's plausible size: the whole force for the strongest, and less for finer ones.
    """

    def __init__(self, network: PotentialNetwork, weights: Tensor, z: Tensor) -> None:
        self.network, self.trained, width = network, weights, network.architecture.width
        units = torch.nn.functional.pad(torch.eye(width).to(weights), (len(weights) - width, 0))
        alone = torch.nn.functional.pad(weights[:-width], (0, width)) + units
        forces = network.bind(alone, {})(z.to(weights).expand(width, -1, -1), z.new_zeros(()))
        axes, strengths, _ = torch.linalg.svd(forces.flatten(1) / z.shape[1] ** 0.5, full_matrices=False)
        kept = strengths > FAINTEST * strengths[0]
        self.directions = (axes / strengths).T[kept] @ units
        force = (weights[-width:] @ axes * strengths).norm().clamp(min=1)
        self.precision = (strengths[0] / strengths[kept]).sqrt() / force
        self.names = tuple(f"last layer {i + 1}" for i in range(len(self.directions)))

    def start(self, rng: torch.Generator) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float64)

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        return self.network.bind((self.trained + theta.double() @ self.directions).to(theta), covariates)

    def text(self, values: Sequence[str]) -> list[str]:
        return self.network.text(values)


def last_layer_refined(estimator: Estimator, rough: Estimate) -> Estimate:
    """Adam's estimate, refined if it has such a network alone and does not yet fit. It gains no error bars."""
    method, space, monitor, report = estimator.method, estimator.space, estimator.monitor, estimator.monitor.report
    dynamics, series, p = space.dynamics, space.series, len(space.dynamics.names)
    if not (isinstance(dynamics.drift, PotentialNetwork) and len(dynamics.networks) == 1) or space.bounds:
        return rough
    if not (method.polish and rough.test and rough.test.rejected):
        return rough
    layer = LastLayer(dynamics.drift, rough.theta[p:], series.pooled(PROBE_POINTS))

    def whole(theta: Tensor) -> Tensor:
        return torch.cat([theta[layer.size : layer.size + p], layer.trained + theta[: layer.size] @ layer.directions])

    linear = Dynamics(dynamics.frame, layer, dynamics.diffusion, dynamics.observations)
    experiment = replace(rough.experiment, dynamics=linear)
    first = experiment.start.after(torch.cat([rough.theta.new_zeros(layer.size), rough.theta[:p]]))
    precision = torch.cat([layer.precision, first.new_zeros(len(first) - layer.size)])
    loss, monitor.budget = feature_loss(experiment, series, method.order), monitor.steps + method.polish
    monitor.report = report and (lambda step, most, chi2, theta: report(step, most, chi2, whole(theta)))
    found = (
        Matching(experiment, loss, ParameterSpace(linear, series), monitor, estimator.seed, method.paths)
        .refine(first, 1.0, precision)
        .estimate
    )
    monitor.report = report
    return replace(
        found,
        experiment=replace(found.experiment, dynamics=dynamics),
        theta=space.with_positive_signs(whole(found.theta)),
    )
