"""Figures as bytes, with no window and no global state."""

import io
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.collections import PathCollection
from matplotlib.figure import Figure

from snapsde.data.snapshots import Array

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#000000")
GREY = "#c5ced6"
DPI = 130


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    if kind == "png":  # savefig would draw it twice, and compress it harder than is worth the time.
        figure.set_dpi(DPI)
        FigureCanvasAgg(figure).print_png(buffer, pil_kwargs={"compress_level": 2})
    else:
        figure.savefig(buffer, format=kind, dpi=DPI)
    return buffer.getvalue()


def spanned(points: Array) -> tuple[Array, Array]:
    """The limits of axes that show nearly all of some points (n, d)."""
    low, high = np.quantile(points, [0.002, 0.998], axis=0)
    margin = np.where(high > low, 0.1 * (high - low), 1)
    return low - margin, high + margin


def scattered(plot: Axes, places: Array, values: Array, **style: Any) -> PathCollection:
    """Dots at some places (n, 2), coloured by their values."""
    return plot.scatter(places[:, 0], places[:, 1], c=values, linewidths=0, **style)


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")
