"""A picture of the cells that the user made, such as a UMAP, as a smooth map from the fit's coordinates."""

from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray

NAMES = ("umap", "draw_graph_fa", "tsne", "phate")
"""The keys of an AnnData's `obsm`, after X_, in order of preference."""
LANDMARKS, NEIGHBOURS = 3000, 30
RIDGE = 0.05
"""As a share of the neighbours' spread along their longest axis, since they may lie in fewer dimensions."""
Array = NDArray[np.floating]


@dataclass(frozen=True, eq=False)
class Embedding:
    """Some cells' `points` (n, d), and their `places` (n, 2)."""

    points: Array
    places: Array

    @classmethod
    def of(cls, points: Array, places: Array) -> Self:
        some = landmarks(places)
        return cls(points[some], places[some, :2])

    def _near(self, x: Array, count: int) -> NDArray[np.intp]:
        from scipy.spatial import KDTree  # Slow to import.

        return KDTree(self.points).query(x, [*range(1, min(count, len(self.points)) + 1)])[1]

    def __call__(self, x: Array) -> Array:
        """The places of other points. A median does not fall between two islands."""
        return np.median(self.places[self._near(x, 5)], 1)

    def moves(self, x: Array, velocities: Array) -> Array:
        """(n, d) -> (n, 2), by the linear map that best fits the neighbours of the nearest cell."""
        near = self._near(self.points, max(NEIGHBOURS, 3 * x.shape[1]))
        inputs, outputs = (own[near] - own[near].mean(1, keepdims=True) for own in (self.points, self.places))
        gram = inputs.swapaxes(1, 2) @ inputs
        ridge = RIDGE**2 * gram.trace(0, 1, 2)[:, None, None] + 1e-12
        slopes = np.linalg.solve(gram + ridge * np.eye(x.shape[1]), inputs.swapaxes(1, 2) @ outputs)
        return np.einsum("nd,nde->ne", velocities, slopes[self._near(x, 1)[:, 0]])


def landmarks(places: Array) -> NDArray[np.intp]:
    """Some rows, at random, that have a place."""
    return np.random.default_rng(0).permutation(np.flatnonzero(np.isfinite(places).all(1)))[:LANDMARKS]
