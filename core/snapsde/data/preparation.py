"""From a table's columns to a fit's coordinates, and back. It is stored with the fit."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from snapsde.errors import InputError, unknown

WIDE = 1000
"""With more columns, their covariance is never formed."""
Array = NDArray[np.floating]


@dataclass(frozen=True, eq=False)
class Preparation:
    """`columns`, of the AnnData's `part` if there is one, go through `log1p`, and then onto principal `axes`, (K, D).

    With `standardize`, each column counts in its own standard deviation, its `spread`: in those axes, and wherever
    distances are measured. `notes` say what reading did, and `others` are the table's columns that are no coordinate.
    """

    columns: tuple[str, ...]
    time: str = "time"
    time_unit: str = ""
    part: str | None = None
    log1p: bool = False
    standardize: bool = False
    notes: tuple[str, ...] = ()
    mean: Array | None = None
    spread: Array | None = None
    axes: Array | None = None
    explained: float | None = None
    others: tuple[str, ...] = ()
    captured: Array | None = None
    """The share of each column's variance that the principal components hold."""
    embedding: str = ""
    embedded: Array | None = None
    """For some rows (n, d + 3): the coordinates, the time, and the place in the user's own `embedding`."""
    arcsinh: float | None = None
    """A cofactor c. The columns go through arcsinh(x / c), in place of `log1p`."""
    sep: str | None = None
    decimal: str | None = None

    @property
    def coordinates(self) -> tuple[str, ...]:
        return self.columns if self.axes is None else tuple(f"pc{i + 1}" for i in range(len(self.axes)))

    def apply(self, x: Any) -> Array:
        """Rows (n, D) of the table's columns, dense or sparse -> the fit's coordinates."""
        x = self.scaled(x)
        if self.axes is None or self.mean is None or self.spread is None:
            return x.toarray() if hasattr(x, "toarray") else x
        weights = (self.axes / self.spread).T
        return x @ weights - self.mean @ weights if hasattr(x, "toarray") else (x - self.mean) @ weights

    def undo(self, points: Array) -> Array:
        """The fit's coordinates -> the table's columns, as far as the principal components hold them."""
        if self.axes is not None:
            points = points @ self.axes * self.spread + self.mean
        if self.arcsinh:
            return self.arcsinh * np.sinh(points)
        return np.expm1(points) if self.log1p else points

    def converted(self, points: Array, other: Self) -> Array:
        """These principal components -> the `other`'s, of the same columns."""
        assert self.axes is not None and self.mean is not None and self.spread is not None
        assert other.axes is not None and other.mean is not None and other.spread is not None
        weights = (other.axes / other.spread).T
        return points @ (self.axes * self.spread @ weights) + (self.mean - other.mean) @ weights

    def readout(self, names: Sequence[str], coordinates: Sequence[str]) -> tuple[Array, Array]:
        """Some of a model's `coordinates` x, or of the columns behind them after any log1p, as rows @ x + offsets."""
        rows, offsets = np.zeros((len(names), len(coordinates))), np.zeros(len(names))
        genes = {} if self.axes is None else {name: j for j, name in enumerate(self.columns)}
        for k, name in enumerate(names):
            if name in coordinates:
                rows[k, coordinates.index(name)] = 1
            elif name in genes:
                assert self.axes is not None and self.mean is not None and self.spread is not None
                j = genes[name]
                rows[k, : len(self.axes)], offsets[k] = self.axes[:, j] * self.spread[j], self.mean[j]
            elif name in self.others:
                raise InputError(f"{name!r} is in the data, but was not among the columns that were fitted.")
            else:
                raise unknown("column or gene", name, [*coordinates, *genes])
        return rows, offsets

    def scaled(self, x: Any) -> Any:
        """Through any log1p or arcsinh."""
        if self.arcsinh:
            return (x / self.arcsinh).arcsinh() if hasattr(x, "toarray") else np.arcsinh(x / self.arcsinh)
        if not self.log1p:
            return x
        if (lowest := x.min()) < 0:
            name = self.columns[int((x < 0).sum(0).argmax())]
            raise InputError(f"log1p is for counts, and column {name!r} has negative values. The lowest is {lowest:g}.")
        return x.log1p() if hasattr(x, "toarray") else np.log1p(x)

    def reduced(self, x: Any, count: int) -> Self:
        """With the first `count` principal components of all the rows x. Each has its largest loading positive."""
        from scipy.sparse.linalg import LinearOperator, eigsh  # Slow to import.

        x, (n, width) = self.scaled(x).astype(np.float64), x.shape
        mean = np.asarray(x.mean(0)).ravel()
        if sparse := hasattr(x, "toarray"):  # Centring would fill it in.
            offset, variance = mean, np.asarray(x.multiply(x).mean(0)).ravel() - mean**2
        else:
            x -= mean
            offset, variance = 0 * mean, x.var(0)
        varies = variance > 1e-24 * mean**2 + 1e-12 * offset**2
        spread = np.where(varies & self.standardize, np.sqrt(abs(variance)), 1)
        if width <= WIDE or count >= width:
            products = (x.T @ x).toarray() if sparse else x.T @ x
            variances, axes = np.linalg.eigh((products / n - np.outer(offset, offset)) / np.outer(spread, spread))
        else:

            def covariance(v: Array) -> Array:
                return (x.T @ (x @ (v / spread)) / n - offset * (offset @ (v / spread))) / spread

            operator = LinearOperator((width, width), covariance, dtype=np.float64)
            variances, axes = eigsh(operator, count, v0=np.random.default_rng(0).normal(size=width))
        variances, axes = variances[::-1][:count], axes.T[::-1][:count]
        if (rank := int((variances > 1e-12 * variances[0]).sum())) < count:
            raise InputError(
                f"The data vary in only {rank} direction(s), so they have no {count} principal components."
            )
        axes = axes * np.sign(axes[np.arange(count), abs(axes).argmax(1)])[:, None]
        each = variance / spread**2
        captured = np.where(varies, variances @ axes**2 / np.where(varies, each, 1), 0)
        explained = float(variances.sum() / each.sum())
        return replace(self, mean=mean, spread=spread, axes=axes, explained=explained, captured=captured)

    def __str__(self) -> str:
        """What was done to the columns, or nothing."""
        steps = ["log1p"] * self.log1p + [f"arcsinh(x / {self.arcsinh or 1:g})"] * bool(self.arcsinh)
        if self.axes is not None:
            steps += ["unit variance"] * self.standardize
            steps.append(f"{len(self.axes)} principal components, which hold {self.explained:.0%} of the variance")
        source = f"{len(self.columns):,} column(s)" + f" of {self.part}" * bool(self.part)
        return f"{source}, through {', then '.join(steps)}" if steps else ""
