"""How far replicates scatter about their common snapshots. No model of a batch effect is assumed."""

from collections.abc import Callable

import torch
from torch import Tensor

from snapsde.losses.features import FeatureLoss, Features, means
from snapsde.methods.ensemble import Ensemble
from snapsde.methods.task import Task
from snapsde.model.stepping import Grid

FEWEST_PATHS = 2**14


def _deviations(groups: Tensor, count: int, sums: Callable[[Tensor], Tensor]) -> Tensor:
    """(count, K): each group's pull on the snapshot's means. `sums(rows)` is as for `Features`.

    It is enlarged for the group's own part in those means, so that the outer products sum to their covariance.
    """
    parts = {g: sums(groups == g) for g in groups.unique().tolist()}
    total = torch.stack([*parts.values()]).sum(0)
    found = total.new_zeros(count, total.shape[1])
    for g, part in parts.items():
        share = part[1] / total[1]
        found[g] = share * (means(part) - means(total)) / (1 - share).clamp(min=1e-6).sqrt()
    return found


def of_snapshot(task: Task, phi: Features, cloud: Tensor, groups: Tensor) -> Tensor:
    return _deviations(groups, _count(task), lambda rows: phi.sums(cloud[:, rows]))


def of_residual(task: Task, loss: FeatureLoss, theta: Tensor, grid: Grid) -> Tensor | None:
    """Through the snapshots that are matched, and through those that particles start from."""
    if not task.groups:
        return None
    each = zip(loss.features, task.seen, task.groups[task.law is None :], strict=True)
    found = -torch.cat([of_snapshot(task, *own) for own in each], 1)
    if task.law is not None:
        return found
    seeds = iter(range(_count(task)))

    def carried(rows: Tensor) -> Tensor:
        n = int(rows.sum())
        paths = max(FEWEST_PATHS, task.method.paths * n)
        ahead = Ensemble(task, loss, task.clouds[0][:, rows], paths, task.stream(12, next(seeds))).means(
            theta[None], grid
        )[0]
        return n * torch.stack([ahead, torch.ones_like(ahead)])

    return found + _deviations(task.groups[0], _count(task), carried)


def _count(task: Task) -> int:
    return 1 + max(int(groups.max()) for groups in task.groups)
