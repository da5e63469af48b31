"""Snapshots as a fit sees them: in the frame, on its device, and shuffled."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snapsde._accel.kernels import chunk_size
from snapsde.data.conditions import Conditions
from snapsde.data.domain import Domain
from snapsde.data.frame import Frame, uploaded
from snapsde.data.particles import Particles
from snapsde.data.snapshots import Array, Snapshots
from snapsde.errors import InputError
from snapsde.rng import generator

LARGE = 2**18
"""Points. A GPU would wait longer for the CPU to shuffle more than it takes to fit them."""
MAX_REPLICATES = 200

Index = NDArray[np.intp]
Taper = Callable[[Tensor], Tensor]
"""Points (..., d, n) -> (..., n): a weight that falls smoothly to zero where particles can no longer be seen."""


@dataclass(frozen=True, eq=False)
class Series:
    """A cloud (d, n) at each time. With `same`, all show the same particles, which `ids` may label.

    `groups` number each point's independent replicate, and `tapers` come from each snapshot's window. `sizes` are the
    population's, and `rates` each point's growth prior. With several conditions in the `design`, the times do not rise.
    """

    times: tuple[float, ...]
    clouds: tuple[Particles, ...]
    same: bool = False
    ids: tuple[Tensor, ...] = ()
    groups: tuple[Tensor, ...] = ()
    tapers: tuple[Taper, ...] = ()
    sizes: tuple[float, ...] = ()
    rates: tuple[Tensor, ...] = ()
    design: Conditions = Conditions()  # noqa: RUF009
    domain: Domain | None = None

    def __post_init__(self) -> None:
        if not self.design.names:
            object.__setattr__(self, "design", Conditions.single(len(self.times)))

    @classmethod
    def of(cls, data: Snapshots, frame: Frame, seed: int, same: bool, paired: bool, tapers: Sequence[Taper]) -> Self:
        """If they are `paired`, a labelled particle that is in every snapshot has the same place in each."""
        clouds, ids, replicates, rates = [], [], [], []
        for k, order in enumerate(orders(data, frame, seed, together=paired and not data.ragged)):
            log_weight = None
            if data.weights:
                order = order[data.weights[k][order] > 0]
                weights = data.weights[k][order] / data.weights[k].max()
                log_weight = uploaded(np.log(weights), frame.device).float() if weights.min() < 1 else None
            clouds.append(Particles(frame.domain.wrapped(shuffled(data.clouds[k], order, frame)), log_weight))
            ids += [torch.from_numpy(data.ids[k][order])] if paired else []
            replicates += [data.replicates[k][order]] if data.replicates else []
            rates += [uploaded(data.growth_prior[k][order] * frame.span, frame.device)] if data.growth_prior else []
        numbered = [uploaded(own, frame.device) for own in groups(replicates)] if replicates else []
        times = tuple(map(frame.time, data.times))
        growth = data.sizes, (*rates,)
        return cls(times, (*clouds,), same, (*ids,), (*numbered,), (*tapers,), *growth, data.conditions, frame.domain)

    @property
    def conditions(self) -> tuple[int, ...]:
        """Each snapshot's."""
        return self.design.members

    @property
    def gaps(self) -> list[tuple[int, int]]:
        return self.design.gaps

    @property
    def points(self) -> list[Tensor]:
        """Where each snapshot lies, as equal points: for scales, probes and first guesses."""
        return [cloud.resampled for cloud in self.clouds]

    @property
    def replicates(self) -> int:
        """How many groups there are."""
        return 1 + max(int(own.max()) for own in self.groups)

    def pooled(self, n: int) -> Tensor:
        """About n of those (d, n), from each snapshot in turn."""
        share = min(n // len(self.clouds) + 1, *(cloud.count for cloud in self.clouds))
        return torch.stack([z[:, :share] for z in self.points], 2).flatten(1)


def orders(data: Snapshots, frame: Frame, seed: int, together: bool) -> Iterator[Index]:
    """A random order for each cloud, which does not depend on the order of its rows.

    `together` gives each its start's, so that labelled particles stay in line.
    """
    for k, cloud in enumerate(data.clouds):
        if data.conditions.parents[k] is None or not together:
            rng = np.random.default_rng(seed + k)
            along = rng.uniform(1, 2, data.dim) / frame.scale[: data.dim, 0].cpu().numpy()
            if frame.device.type != "cpu" and len(cloud) > LARGE:
                order = ordered_on(frame.device, cloud, along, int(rng.integers(2**63)))
            else:
                parts = np.array_split(cloud, 1 + cloud.size // LARGE)  # A product would first copy it all as doubles.
                rng.shuffle(order := np.argsort(np.concatenate([part @ along for part in parts])))
        yield order


def ordered_on(device: torch.device, cloud: Array, along: Array, seed: int) -> Index:
    """Sorts the points `along` a direction, and shuffles them."""
    order = (uploaded(cloud, device).double() * uploaded(along, device)).sum(1).argsort()
    return order[torch.randperm(len(order), generator=generator(seed, device), device=device)].cpu().numpy()


def shuffled(cloud: Array, order: Index, frame: Frame) -> Tensor:
    """Points (n, d) -> (d, n) in the frame, in that order."""
    size = chunk_size(frame.dim, frame.device)
    points = None if frame.device.type == "cpu" else uploaded(cloud, frame.device)
    z = torch.empty(frame.dim, len(order), dtype=torch.float32, device=frame.device)
    for first in range(0, len(order), size):
        rows = order[first : first + size]
        part = torch.from_numpy(cloud[rows]) if points is None else points[uploaded(rows, frame.device)]
        z[:, first : first + size] = (part.T - frame.centre) / frame.scale
    return z


def groups(labels: list[Index]) -> list[Index]:
    """Independent groups, each of whole replicates. Those that share no time may share one.

    A snapshot with one replicate is dealt out among them all, which shows its sampling error at least.
    """
    seen = [{*np.unique(own).tolist()} for own in labels]
    if not 2 <= (most := max(map(len, seen))) <= MAX_REPLICATES:
        raise InputError(f"A snapshot has at most {most:,} replicate(s). Their variation needs 2 to {MAX_REPLICATES}.")
    group: dict[int, int] = {}
    for label in sorted({label for own in seen if len(own) > 1 for label in own}):
        taken = {group.get(other) for own in seen if label in own for other in own}
        group[label] = next(g for g in range(len(taken) + 1) if g not in taken)
    table = np.array([group.get(label, 0) for label in range(1 + max(map(max, seen)))])
    return [
        table[own] if len(kinds) > 1 else np.arange(len(own)) % (1 + table.max())
        for own, kinds in zip(labels, seen, strict=True)
    ]
