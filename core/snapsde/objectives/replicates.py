"""How far replicates scatter about their common snapshots. No model of a batch effect is assumed."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.data.series import Series
from snapsde.losses.features import Features, means
from snapsde.objectives.ensemble import Ensemble
from snapsde.rng import Stream

FEWEST_PATHS = 2**14
PATHS_PER_POINT = 8


def _deviations(series: Series, groups: Tensor, sums: Callable[[Tensor], Tensor]) -> Tensor:
    """(groups, K): each one's pull on a snapshot's means. `sums(rows)` is as for `Features`.

    It is enlarged for the group's own part in those means, so that the outer products sum to their covariance.
    """
    parts = {g: sums(groups == g) for g in groups.unique().tolist()}
    total = torch.stack([*parts.values()]).sum(0)
    found = total.new_zeros(series.replicates, total.shape[1])
    for g, part in parts.items():
        share = part[1] / total[1]
        found[g] = share * (means(part) - means(total)) / (1 - share).clamp(min=1e-6).sqrt()
    return found


def of_snapshot(series: Series, phi: Features, cloud: Particles, groups: Tensor) -> Tensor:
    return _deviations(series, groups, lambda rows: phi.sums(cloud[rows]))


def of_residual(ensemble: Ensemble, series: Series, theta: Tensor) -> Tensor | None:
    """Through the snapshots that are matched, and through the one that particles start from."""
    if not series.groups:
        return None
    features, experiment = ensemble.loss.features, ensemble.experiment
    matched = experiment.matched(series)
    each = zip(features, experiment.targets(series), (series.groups[k] for k in matched), strict=True)
    found = -torch.cat([of_snapshot(series, *own) for own in each], 1)
    if experiment.start.learned:
        return found
    seeds, design = (ensemble.seed.of(Stream.REPLICATES, k) for k in count()), series.design
    origins = torch.tensor([design.origins[k] for k in matched], device=found.device)[ensemble.loss.snapshot]

    def carried(first: int, rows: Tensor) -> Tensor:
        starts = series.clouds[first][rows]
        paths, alone = max(FEWEST_PATHS, PATHS_PER_POINT * starts.count), experiment.from_only(starts)
        own = replace(ensemble, experiment=alone, starts=starts, paths=paths, seed=next(seeds))
        return starts.count * own.averages(theta[None])[:, 0]

    for origin, first in enumerate(design.starts):
        found = found + _deviations(series, series.groups[first], partial(carried, first)) * (origins == origin)
    return found
