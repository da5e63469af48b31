"""Recovered tracks as a table, in the data's own units."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from snapsde.data.snapshots import Snapshots
from snapsde.objectives.likelihood import Tracks


def table(tracks: Tracks, data: Snapshots, orders: Sequence[NDArray[np.intp]]) -> pd.DataFrame:
    """A row for each point, by track and then by time. `orders` are those in which the fit saw each snapshot.

    `point` is its place in its snapshot, and `probability` is that of its link to the row before.
    """
    n, starts, ends = sum(data.counts), tracks.starts.numpy(), tracks.ends.numpy()
    point, moment = np.concatenate(orders), np.repeat(np.arange(len(orders)), data.counts)
    place = point + np.cumsum([0, *data.counts])[moment]
    first, chance = np.arange(n), np.full(n, np.nan)
    first[ends], chance[ends] = starts, tracks.chances.numpy()
    for _ in range(len(orders).bit_length()):  # Each pass doubles how far back a point has looked.
        first = first[first]
    track = np.unique(place[first], return_inverse=True)[1]
    own = {"track": track, "time": np.array(data.times)[moment], "point": point, "probability": chance}
    design, members = data.conditions, np.array(data.conditions.members)[moment]
    for name, values in zip(design.names, zip(*design.levels, strict=True), strict=True):
        own[f"{name} (condition)" if name.strip().casefold() in own else name] = np.array(values)[members]
    names = [f"{name} (coordinate)" if name.strip().casefold() in own else name for name in data.columns]
    positions = pd.DataFrame(np.concatenate(data.clouds, dtype=np.float64)[place], columns=names)
    return pd.DataFrame(own).join(positions).sort_values(["track", "time"], ignore_index=True)
