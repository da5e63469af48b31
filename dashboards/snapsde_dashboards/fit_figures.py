"""The figures of the reports."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
from matplotlib.figure import Figure

from snapsde import Comparison, Design, FateMap, Fit
from snapsde._accel.processes import Forks
from snapsde._accel.threads import whole_jobs
from snapsde.analysis.states import States
from snapsde_dashboards import (
    animation,
    bands,
    choices,
    comparison,
    courses,
    estimates,
    fates,
    landscape,
    network,
    portrait,
)
from snapsde_dashboards.images import render
from snapsde_dashboards.plane import Plane

POPULATION = 1000


def figures(result: Fit | Comparison | Design | FateMap) -> dict[str, bytes]:
    """PNG images by caption."""
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):  # Escaped paths show as missing area.
        if isinstance(result, Fit):
            return _of_fit(result) if result.findings.steps or result.errors is not None else {}
        if isinstance(result, FateMap):
            return _rendered(fates.of_map(result))
        return _rendered(choices.of_design(result) if isinstance(result, Design) else choices.of_comparison(result))


def _rendered(drawn: Iterable[tuple[str, Figure]], prefix: str = "") -> dict[str, bytes]:
    return {prefix + caption: render(figure, "png") for caption, figure in drawn}


def _of_fit(fit: Fit) -> dict[str, bytes]:
    """Its parts are drawn side by side, where that is allowed. The longest begin first."""
    ends = [_Condition(where, own, Plane.of(own)) for where, own in _ends(fit)]
    findings, last = fit.findings, ends[-1]
    parts: list[tuple[int, Callable[[], dict[str, bytes]]]] = [
        (2, lambda: _rendered([*choices.inclusion(fit), *courses.figures(fit)])),
        (1, lambda: _rendered(comparison.figures(fit))),
        (4, lambda: _rendered(estimates.misfit(findings))),
    ]
    for end in ends:
        # These two need the same fixed points, which may take seconds to find, so one worker draws both.
        parts.append((0, partial(end.drawn, portrait.figures, fates.of_fit)))
        parts.append((3, partial(end.drawn, landscape.figures)))
        parts.append((2, partial(_rendered, bands.figures(end.fit, end.plane), end.words)))
    parts += [
        (1, lambda: {last.words + text: png for text, png in animation.images(last.fit, last.plane).items()}),
        (2, lambda: _rendered(network.figures(fit))),
        (4, lambda: _rendered(estimates.intervals(findings))),
        (4, lambda: _rendered(estimates.convergence(findings))),
    ]
    order, forks = sorted(range(len(parts)), key=lambda k: parts[k][0]), Forks.available("figure")
    with whole_jobs():
        drawn = dict(zip(order, (forks.map if forks else map)(lambda k: parts[k][1](), order), strict=True))
    return {caption: png for k in sorted(drawn) for caption, png in drawn[k].items()}


@dataclass(frozen=True, eq=False)
class _Condition:
    words: str
    fit: Fit
    plane: Plane

    @cached_property
    def states(self) -> States:
        """With deviations, of the field that they share."""
        times = self.plane.times
        return self.fit.states(None if self.fit.dynamics.breaks else float(times.min() + times.max()) / 2)

    def drawn(self, *parts: Callable[[Fit, Plane, States], Iterable[tuple[str, Figure]]]) -> dict[str, bytes]:
        return _rendered((each for part in parts for each in part(self.fit, self.plane, self.states)), self.words)


def _ends(fit: Fit) -> list[tuple[str, Fit]]:
    """In its first condition and its last, each after the words for it. Particles that interact are the last ones."""
    design, found = fit.findings.conditions, []
    for c in dict.fromkeys([design.followed[0], design.followed[-1]]):
        own, words = fit.under(design.covariates(c)), f"With {design.title(c)}. " * bool(design.names)
        if fit.dynamics.interacts:
            own = own.among(own.places(last := own.snapshots[-1])[:POPULATION])
            words += f"Among the particles at t = {fit.findings.times[last]:g}. "
        found.append((words, own))
    return found
