"""A study's figures and page: drawn by the sweep as it runs, or by anyone from the store alone."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from snapsde_dashboards import results
from snapsde_dashboards.figures import FIGURES, OVERVIEW
from snapsde_dashboards.images import render
from snapsde_dashboards.page import page
from snapsde_dashboards.records import Plan, Record
from snapsde_dashboards.tracking.reader import Reader
from snapsde_dashboards.view import View

REPORT, TABLE = "report.html", "trials.csv"


def names(plan: Plan) -> list[str]:
    """The study's own figures, and then those that every study has."""
    return list(dict.fromkeys([*plan.figures, *OVERVIEW]))


def digest(plan: Plan, records: Mapping[str, Record]) -> str:
    """It changes whenever the figures would."""
    ended = [(key, records[key].status, records[key].run) for key in plan.trials if key in records]
    return hashlib.sha256(plan.to_json() + repr(ended).encode()).hexdigest()[:16]


def draw(
    plan: Plan,
    records: Mapping[str, Record],
    artifact: Callable[[str, str], str],
    which: Sequence[str],
    kinds: Sequence[str] = ("png", "pdf"),
) -> dict[str, bytes]:
    """The figures' files, by name. `artifact(run, name)` is the path of a run's file or folder."""
    trials = plan.everything(records)
    view = View(
        trials,
        (*plan.axes,),
        (*plan.scores,),
        plan.title,
        lambda key, name: artifact(records[key].run, name),
        plan.published,
    )
    figures = {name: FIGURES[name](view) for name in which}
    return {f"{name}.{kind}": render(figure, kind) for name, figure in figures.items() for kind in kinds}


def files(plan: Plan, records: Mapping[str, Record], artifact: Callable[[str, str], str]) -> dict[str, bytes]:
    """All of a study's folder but its table."""
    drawn = draw(plan, records, artifact, names(plan))
    return drawn | {REPORT: page(plan, records, {name: drawn[f"{name}.png"] for name in names(plan)}).encode()}


def report(store: Reader, path: Path) -> None:
    """The study's own figures may need every fit, so they are the sweep's latest drawing. The rest is as of now."""
    state = store.state()
    plan, parent = state.plan, state.parent.run
    stored = store.artifacts(parent)
    fresh = [name for name in names(plan) if name in (*OVERVIEW, "benchmark")]
    drawn = draw(plan, state.records, store.artifact, fresh, ["png"])
    own = {f"{name}.png" for name in plan.figures} & stored - drawn.keys()
    drawn |= {name: Path(store.artifact(parent, name)).read_bytes() for name in own}
    figures = {name: drawn[f"{name}.png"] for name in names(plan) if f"{name}.png" in drawn}
    path.parent.mkdir(parents=True, exist_ok=True)
    results.write(path, page(plan, state.records, figures).encode())
