"""Each loss by its name, made for a task's snapshots with the method's settings."""

from collections.abc import Callable, Sequence
from functools import partial

from torch import Tensor

from snapsde.errors import own_class
from snapsde.losses.augmented import AugmentedLoss, masked, squeezed
from snapsde.losses.features import FeatureLoss
from snapsde.losses.loss import Loss
from snapsde.losses.mmd import MMDLoss
from snapsde.losses.sinkhorn import SinkhornLoss
from snapsde.losses.sliced import SlicedLoss
from snapsde.losses.transport import TransportLoss
from snapsde.losses.wasserstein import WassersteinLoss
from snapsde.losses.wgan import CriticLoss
from snapsde.methods.task import Task
from snapsde.model.network import Architecture

RESIDUAL_ABOVE = 2
"""In more dimensions a critic has residual connections, as in the authors' code."""


def _critic(data: Sequence[Tensor], task: Task) -> Loss:
    method = task.method
    times = task.times[-len(data) :] if method.loss == "wgan-conditional" else None
    shape = Architecture(method.critic_width, method.depth, "leaky-relu", True, len(data[0]) > RESIDUAL_ABOVE)
    return CriticLoss(data, times, shape, method.critic_steps, method.critic_rate, task.stream(7))


_LOSSES: dict[str, Callable[[Sequence[Tensor], Task], Loss]] = {
    "sliced": lambda data, task: SlicedLoss(data, task.method.projections),
    "wgan": _critic,
    "wgan-conditional": _critic,
    "transport": lambda data, task: TransportLoss(data),
    "mmd": lambda data, task: MMDLoss(data),
    "sinkhorn": lambda data, task: SinkhornLoss(data, (task.method.weights or ())[-len(data) :]),
    "wasserstein": lambda data, task: WassersteinLoss(data, (task.method.weights or ())[-len(data) :]),
}


def feature_loss(task: Task) -> FeatureLoss:
    given = task.dynamics.frame.dim if task.method.pairs and task.law is None else 0
    links = task.sparsity.linked.tile(2, 2) if task.method.pairs else task.sparsity.linked
    linked = [(i, j) for i, j in links.triu(1).nonzero().tolist()]
    return FeatureLoss(
        task.seen, task.method.order, given, task.weighted, task.sample_weights[task.law is None :], linked
    )


def make_loss(name: str, task: Task) -> Loss:
    if name == "features":  # Those are bounded and weighted already.
        return feature_loss(task)
    data = [cloud[:-1] for cloud in task.seen] if task.weighted else task.seen
    build = _LOSSES.get(name) or (lambda data, task: own_class(name, Loss)(data))
    if task.method.bound is None:
        loss = build(data, task)
    else:
        bounded = partial(squeezed, task.method.bound)
        loss = AugmentedLoss(build([*map(bounded, data)], task), bounded)
    return AugmentedLoss(loss, masked) if task.weighted else loss
