"""Data that end at a sharp edge which the model passes: the sign of a wall, or of an angle that wraps round."""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from snapsde.data.snapshots import Array, Snapshots
from snapsde.model.naming import written
from snapsde.model.sde import SDE
from snapsde.results.findings import Findings
from snapsde.results.fit import Fitted

OUTERMOST = (20, 0.005)
"""The points that show an edge: at least so many, or this share."""
SHARP = 0.8
"""Their width, over that of the next three times as many. It is a third at a wall, and over 2 in a Gaussian's tail."""
ARRIVALS = 6
"""The same particles must come there so many times, or the edge is only one that lingers."""
MOST_POINTS = 200_000
SNAPSHOTS, PATHS = 6, 4000
LEVEL = 1e-5
"""A p-value. It is far below the test's own level, so that true models are rejected no more often for it."""
RIVAL_LEVEL, DECISIVE = 0.01, 9.0
"""Beside a window: the p-value above which walls explain the data too, and the gain in χ² at which they do better."""
MOST_NAMED = 3


def with_edges(fit: Fitted, data: Snapshots, same: bool, refit: Callable[[SDE], Fitted]) -> Findings:
    """Points of the `same` particles are not independent, so their edges only explain a rejection."""
    findings, test, frame = fit.findings, fit.findings.test, fit.dynamics.frame
    if findings.refusal or (same and not (test and test.rejected)):
        return findings
    later = [k for _, k in data.conditions.gaps]
    stride = 1 + sum(data.counts) // MOST_POINTS
    known = {*frame.counts, *(name for name, _, _ in frame.periodic)}
    ends = {name: (low, high) for name, low, high in frame.walls}
    edges = [
        (i, side)
        for i, side in _sharp([data.clouds[k][::stride] for k in later], same)
        if (name := data.columns[i]) not in known
        and ends.get(name, (None, None))[side > 0] is None
        and not (side < 0 and name in frame.floors)
    ]
    if not edges:
        return findings
    if fit.sde.window:
        return _with_a_box(fit, data, edges, refit)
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
            found[i] = {own: own * float((own * every[:, i]).max()) for j, own in edges if j == i}
            least = min(least, p * len(edges))
    hints = [_hint(data.columns[i], own) for i, own in found.items()][:MOST_NAMED]
    if not test:
        return replace(findings, warnings=(*findings.warnings, *hints))
    return replace(findings, hints=(*findings.hints, *hints), test=replace(test, edge=1.0 if same else least))


def _with_a_box(fit: Fitted, data: Snapshots, edges: list[tuple[int, int]], refit: Callable[[SDE], Fitted]) -> Findings:
    """A window has sharp edges anyway. Where it has two, the same formulas are fitted between walls instead."""
    findings, test, sde, every = fit.findings, fit.findings.test, fit.sde, np.concatenate(data.clouds)
    boxed = {
        i: {-1: float(every[:, i].min()), 1: float(every[:, i].max())}
        for i, side in edges
        if side > 0 and (i, -1) in edges
    }
    if not (boxed and test and sde.parametric and findings.method.loss == "features"):
        return findings
    walls = (*sde.walls, *((data.columns[i], ends[-1], ends[1]) for i, ends in boxed.items()))
    if (refit(replace(sde, window=None, walls=walls)).p_value or 0) < RIVAL_LEVEL:
        return findings
    hint = (
        "The data are explained by reflecting walls too, with other values of the parameters. A window is a field of "
        "view that particles leave. If they cannot, give --walls "
        + ",".join(f"{data.columns[i]}={_span(ends[-1], ends[1])}" for i, ends in boxed.items())
        + " in its place."
    )
    rival = refit(replace(sde, walls=walls)).findings.test  # On the same features.
    if rival and (gain := test.chi2 - rival.chi2 - 2 * abs(test.dof - rival.dof)) > DECISIVE:
        test = replace(test, edge=math.exp(-gain / 2))
    if test.rejected:
        return replace(findings, hints=(*findings.hints, hint), test=test)
    return replace(findings, warnings=(*findings.warnings, hint))


def _span(low: float, high: float) -> str:
    """Round ends that hold both, or multiples of π."""
    turns = [end / math.pi for end in (low, high)]
    if all(abs(turn - round(turn)) < 0.002 * (high - low) for turn in turns) and round(turns[0]) != round(turns[1]):
        return ":".join({0: "0", 1: "pi", -1: "-pi"}.get(k, f"{k}*pi") for k in map(round, turns))
    unit = 10.0 ** (math.floor(math.log10(high - low)) - 2)
    return f"{math.floor(low / unit) * unit:g}:{math.ceil(high / unit) * unit:g}"


def _sharp(clouds: list[Array], same: bool) -> Iterator[tuple[int, int]]:
    """Each coordinate that has one, with -1 for its lower end and 1 for its upper."""
    points, snapshot = np.concatenate(clouds), np.repeat(np.arange(len(clouds)), [*map(len, clouds)])
    if (k := max(OUTERMOST[0], int(OUTERMOST[1] * len(points)))) * 8 > len(points):
        return
    for i, values in enumerate(points.T):
        for side in (-1, 1):
            last, near, far = np.partition(-side * values, [0, k, 4 * k])[[0, k, 4 * k]]
            arrivals = np.diff(np.bincount(snapshot[-side * values <= near]), prepend=0).clip(0).sum()
            if near - last <= SHARP * (far - near) and (arrivals >= ARRIVALS or not same):
                yield i, side


def _hint(column: str, ends: dict[int, float]) -> str:
    low, high, name = ends.get(-1), ends.get(1), written(column)
    if low is None or high is None:
        end = ends.get(-1, high or 0.0)
        given = f"{end:.4g}:" if high is None else f":{end:.4g}"
        return f"{name} piles up at {end:.4g}. If particles cannot pass there, give --walls {column}={given}."
    span = f"{column}={_span(low, high)}"
    return (
        f"{name} ends sharply at both {low:.4g} and {high:.4g}. If it wraps round, give its range, as in --periodic "
        f"{span}. If particles bounce back there, give --walls {span}."
    )
