"""Figures as bytes, with no window and no global state."""

import io

import numpy as np
from matplotlib.figure import Figure

from snapsde.data.snapshots import Array

COLOURS = ("#0072B2", "#D55E00", "#009E73", "#E69F00", "#56B4E9", "#CC79A7", "#000000")
GREY = "#c5ced6"


def render(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=kind, dpi=130)
    return buffer.getvalue()


def spanned(points: Array) -> tuple[Array, Array]:
    """The limits of axes that show nearly all of some points (n, d)."""
    low, high = np.quantile(points, [0.002, 0.998], axis=0)
    margin = np.where(high > low, 0.1 * (high - low), 1)
    return low - margin, high + margin


def literal(text: str) -> str:
    """Text that matplotlib will not read as mathematics."""
    return text.replace("$", r"\$")
