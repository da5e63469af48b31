"""Inferred regulation, as a network."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import FancyArrowPatch
from scipy.special import ndtr

from snapsde import Fit
from snapsde.analysis.influence import Variables
from snapsde_dashboards.images import COLOURS, GREY, literal

MOST_NODES, LINKS_PER_NODE = 30, 2.5
FALSE_DISCOVERIES = 0.05
STYLES = {True: ("-|>,head_length=7,head_width=3.5", COLOURS[0]), False: ("|-|,widthA=0,widthB=5", COLOURS[1])}


def figures(fit: Fit) -> Iterator[tuple[str, Figure]]:
    variables = Variables.of(fit, most=MOST_NODES * 2 // 3)
    if len(variables.names) < 2:
        return
    table, spreads = fit.influence(variables.names), dict(zip(variables.names, variables.spreads.tolist(), strict=True))
    links = table[(table.source != table.target) & (table.effect != 0)]
    if links.empty:
        return
    links = links.assign(size=links.effect.abs() * links.source.map(spreads) / links.target.map(spreads))
    if errors := bool(links.stderr.notna().any()):  # Benjamini and Hochberg (1995).
        links = links.assign(p=2 * ndtr(-links.effect.abs() / links.stderr)).sort_values("p")
        passed = links.p <= FALSE_DISCOVERIES * (1 + np.arange(len(links))) / len(links)
        links = links[passed[::-1].cummax()[::-1]]
    links = links[links["size"] > 1e-3 * links["size"].max()]
    names = variables.names
    if links.empty:
        return
    if len(names) > MOST_NODES:
        ends = links.nlargest(MOST_NODES // 2, "size")
        names = [name for name in names if name in {*ends.source, *ends.target}] or names[:MOST_NODES]
    clear = len(links)
    links = links[links.source.isin(names) & links.target.isin(names)].nlargest(
        round(LINKS_PER_NODE * len(names)), "size"
    )
    figure = Figure(figsize=(7, 7) if len(names) > 4 else (5, 4.6 if len(names) > 2 else 2.4), layout="constrained")
    plot = figure.add_subplot(xlim=(-1.45, 1.45), ylim=(-1.35, 1.35) if len(names) > 2 else (-0.5, 0.5), aspect=1)
    plot.set_axis_off()
    angles = np.pi - 2 * np.pi * np.arange(len(names)) / len(names)
    places = dict(zip(names, np.c_[np.cos(angles), np.sin(angles)], strict=True))
    for name, (x, y) in places.items():
        plot.plot(x, y, "o", ms=11, color=GREY, mec="black")
        side = "center" if abs(x) < 0.05 else "left" if x > 0 else "right"
        plot.text(1.09 * x, (1.1 + 0.06 * (abs(x) < 0.25)) * y, literal(name[:20]), ha=side, va="center", size="small")
    for _, link in links.iterrows():
        style, colour = STYLES[bool(link.effect > 0)]
        shape: dict[str, Any] = {"arrowstyle": style, "connectionstyle": "arc3,rad=0.15", "shrinkA": 8, "shrinkB": 10}
        (x, y), (to_x, to_y) = places[link.source], places[link.target]
        width = 0.4 + 2.4 * link["size"] / links["size"].max()
        plot.add_patch(FancyArrowPatch((x, y), (to_x, to_y), color=colour, lw=width, **shape))
    handles = [
        Line2D([], [], color=STYLES[k][1], label=word) for k, word in ((True, "activates"), (False, "represses"))
    ]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    count = f"the strongest {len(links)} of {clear}" if len(links) < clear else f"{clear}"
    found = f"{count} link(s) " + (
        "are significant at a nominal false discovery rate of 5%" if errors else "have no errors"
    )
    caution = "They are hypotheses to test: two levels that change together over time can appear linked."
    yield " ".join([f"Inferred regulation: {found}.", caution, *variables.caveats]).removesuffix("."), figure
