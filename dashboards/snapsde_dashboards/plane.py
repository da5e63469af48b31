"""The plane in which a fit's cells are drawn: the user's own embedding, two of the columns, or one against time."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.gridspec import SubplotSpec

from snapsde.data.embeddings import Embedding
from snapsde.data.snapshots import Array
from snapsde.results.fit import Fitted
from snapsde_dashboards.comparison import pooled
from snapsde_dashboards.images import literal, spanned

POINTS = 4000
LARGEST = 1e6


@dataclass(frozen=True, eq=False)
class Plane:
    """Some cells' `points` (n, d) in random order, their `times`, and their `places` (n, 2) along the two `labels`.

    Those are the columns at `axes`, unless there is an `embedding` of the points over their `scale`.
    """

    points: Array
    times: Array
    places: Array
    labels: list[str]
    axes: list[int]
    scale: Array
    embedding: Embedding | None = None

    @classmethod
    def of(cls, fit: Fitted) -> Self:
        frame, how = fit.dynamics.frame, fit.preparation
        scale = frame.scale[:, 0].numpy()
        if how.embedded is not None and frame.dim > 2 and not frame.hidden:
            points, times, places = how.embedded[:, :-3], how.embedded[:, -3], how.embedded[:, -2:]
            labels = [f"{how.embedding} {k}" for k in (1, 2)]
            return cls(points, times, places, labels, [], scale, Embedding(points / scale, places))
        points, times = pooled(fit)
        some = np.random.default_rng(0).permutation(len(points))[:POINTS]
        points, times = points[some], times[some]
        if frame.dim == 1:
            return cls(points, times, np.c_[times, points], ["time", fit.columns[0]], [0], scale)
        axes = [0, 1] if how.axes is not None or frame.dim == 2 else _moving(points / scale, times)
        whole = np.isin(frame.columns, frame.counts)[axes]  # Counts fill the space between them.
        places = points[:, axes] + whole * np.random.default_rng(0).uniform(-0.4, 0.4, (len(points), 2))
        return cls(points, times, places, [fit.columns[i] for i in axes], axes, scale)

    @property
    def words(self) -> str:
        """What a caption says of it."""
        if self.embedding:
            return f", on the data's own {self.labels[0][:-2]}"
        return f", in two of the {len(self.scale)} coordinates" * (len(self.scale) > 2)

    def __call__(self, x: Array, t: Array | float = 0.0) -> Array:
        """The places (n, 2) of other points."""
        if self.embedding:
            return self.embedding(np.nan_to_num(x / self.scale, nan=LARGEST).clip(-LARGEST, LARGEST))
        return x[:, self.axes] if len(self.axes) == 2 else np.c_[np.broadcast_to(t, len(x)), x]

    def moves(self, velocities: Array) -> Array:
        """Those of its own points, in the plane."""
        if self.embedding:
            return self.embedding.moves(self.points / self.scale, velocities / self.scale)
        return velocities[:, self.axes]

    @cached_property
    def limits(self) -> tuple[Array, Array]:
        return spanned(self.places)

    def plot(self, figure: Figure, *place: int | SubplotSpec) -> Axes:
        (low, high), (x, y) = self.limits, map(literal, self.labels)
        found = figure.add_subplot(*place, xlabel=x, ylabel=y, xlim=(low[0], high[0]), ylim=(low[1], high[1]))
        if self.embedding:
            found.set(xticks=[], yticks=[])
        return found


def _moving(z: Array, times: Array) -> list[int]:
    """The two coordinates in which the population changes most, in its shape as well as its place."""
    deciles = np.array([np.quantile(z[times == t], [0.1, 0.3, 0.7, 0.9], axis=0) for t in np.unique(times)])
    return sorted(np.argsort(-np.diff(deciles, axis=1).var(0).sum(0) - 0.1 * deciles.var(0).sum(0))[:2].tolist())
