"""Data that end at a sharp edge which the model passes: the sign of a wall, or of an angle that wraps round."""

import math
import warnings
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from snapsde.data.snapshots import Array, Snapshots
from snapsde.model.naming import written
from snapsde.results.findings import Findings
from snapsde.results.fit import Fit

OUTERMOST = (20, 0.005)
"""The points that show an edge: at least so many, or this share."""
SHARP = 0.8
"""Their width, over that of the next three times as many. It is a third at a wall, and over 2 in a Gaussian's tail."""
MOST_POINTS = 200_000
SNAPSHOTS, PATHS = 6, 4000
LEVEL = 1e-5
"""A p-value. It is far below the test's own level, so that true models are rejected no more often for it."""
MOST_NAMED = 3


def with_edges(fit: Fit, data: Snapshots, same: bool) -> Findings:
    """Points of the `same` particles are not independent, so their edges only explain a rejection."""
    findings, test, frame = fit.findings, fit.findings.test, fit.dynamics.frame
    if findings.refusal or fit.sde.window or (same and not (test and test.rejected)):
        return findings
    later = [k for _, k in data.conditions.gaps]
    stride = 1 + sum(data.counts) // MOST_POINTS
    known = {*frame.counts, *(name for name, _, _ in frame.periodic)}
    ends = {name: (low, high) for name, low, high in frame.walls}
    edges = [
        (i, side)
        for i, side in _sharp(np.concatenate([data.clouds[k][::stride] for k in later]))
        if (name := data.columns[i]) not in known
        and ends.get(name, (None, None))[side > 0] is None
        and not (side < 0 and name in frame.floors)
    ]
    if not edges:
        return findings
    chosen, every = later[:: -1 - len(later) // (SNAPSHOTS + 1)], np.concatenate(data.clouds)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        made = [fit.at_snapshot(k).observe(data.times[k], PATHS) for k in chosen]
    found: dict[int, dict[int, float]] = {}
    least = 1.0
    for i, side in edges:  # If both were samples of one law, each point beyond would be the model's only by chance.
        end = float((side * every[:, i]).max())
        each = zip(made, (data.counts[k] for k in chosen), strict=True)
        p = math.prod((len(x) / (len(x) + n)) ** int((side * x[:, i] > end).sum()) for x, n in each)
        if same or p * len(edges) < LEVEL:
            found.setdefault(i, {})[side], least = side * end, min(least, p * len(edges))
    hints = [_hint(data.columns[i], own) for i, own in found.items()][:MOST_NAMED]
    if not test:
        return replace(findings, warnings=(*findings.warnings, *hints))
    return replace(findings, hints=(*findings.hints, *hints), test=replace(test, edge=1.0 if same else least))


def _sharp(points: Array) -> Iterator[tuple[int, int]]:
    """Each coordinate that has one, with -1 for its lower end and 1 for its upper."""
    if (k := max(OUTERMOST[0], int(OUTERMOST[1] * len(points)))) * 8 > len(points):
        return
    for i, values in enumerate(points.T):
        for side in (-1, 1):
            last, near, far = np.partition(-side * values, [0, k, 4 * k])[[0, k, 4 * k]]
            if near - last <= SHARP * (far - near):
                yield i, side


def _hint(column: str, ends: dict[int, float]) -> str:
    low, high, name = ends.get(-1), ends.get(1), written(column)
    if low is None or high is None:
        end = ends.get(-1, high or 0.0)
        given = f"{end:.4g}:" if high is None else f":{end:.4g}"
        return f"{name} piles up at {end:.4g}. If particles cannot pass there, give --walls {column}={given}."
    digits = 2 - math.floor(math.log10(high - low))
    span = f"{column}={math.floor(low * 10**digits) / 10**digits:g}:{math.ceil(high * 10**digits) / 10**digits:g}"
    return (
        f"{name} ends sharply at both {low:.4g} and {high:.4g}. If it wraps round, give its range, as in --periodic "
        f"{span}. If particles bounce back there, give --walls {span}."
    )
