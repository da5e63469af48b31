"""The order in which a fit sees each snapshot's rows, and what their weights and replicates become."""

from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snapsde.errors import InputError
from snapsde.model.frame import Frame, uploaded
from snapsde.model.stepping import chunk_size, generator
from snapsde.snapshots import Array, Snapshots

Index = NDArray[np.intp]

LARGE = 2**18
"""Points. A GPU would wait longer for the CPU to shuffle more than it takes to fit them."""
COPIES = 8
"""Of a row of mean weight. Rounding to whole copies then adds under 0.4% to any variance, and that is counted too."""
MOST_COPIES = 2**21
MAX_REPLICATES = 200


def orders(data: Snapshots, frame: Frame, seed: int, together: bool) -> Iterator[Index]:
    """A random order for each cloud, which does not depend on the order of its rows.

    `together` gives them all the first one's, so that labelled particles stay in line.
    """
    for k, cloud in enumerate(data.clouds):
        if not (k and together):
            rng = np.random.default_rng(seed + k)
            along = rng.uniform(1, 2, frame.dim) / frame.scale[:, 0].cpu().numpy()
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


def repeated(order: Index, weights: Array, seed: int) -> tuple[Index, Array]:
    """The rows, each repeated in proportion to its weight; and the share of the snapshot that each one's row has.

    The two halves have no row in common, because a Jacobian is checked by comparing them.
    """
    rng, weights = np.random.default_rng(seed), weights[order] / weights.max()
    if (weights[weights > 0] == 1).all():
        copies = weights.astype(int)
    else:
        total = max(len(order), min(COPIES * len(order), MOST_COPIES))
        copies = np.diff(
            np.floor(weights.cumsum(dtype=float) * total / weights.sum(dtype=float) + rng.random()), prepend=0
        ).astype(int)
    places = np.arange(len(order)).repeat(copies)
    if copies.max() > 1:
        places = np.concatenate([*map(rng.permutation, np.array_split(places, 2))])
    return order[places], copies[places] / len(places)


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
