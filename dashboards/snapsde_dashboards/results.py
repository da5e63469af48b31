"""A study's folder, and its table in the terminal."""

import html
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from snapsde import report
from snapsde.problems.scores import OCCASIONAL, SCORES
from snapsde.storage import inert
from snapsde_dashboards.figures import FIGURES
from snapsde_dashboards.images import render
from snapsde_dashboards.view import View

NUMBERS = ("seconds", *SCORES, *OCCASIONAL)


@dataclass(frozen=True)
class Record:
    """How a trial ended, and the id of its run if it finished."""

    status: str
    scores: Mapping[str, float]
    error: str = ""
    run: str = ""


def row(key: str, point: Mapping[str, object], record: Record | None) -> dict[str, object]:
    record = record or Record("pending", {})
    converged = bool(record.scores["converged"]) if record.scores else None
    numbers = {name: record.scores.get(name, float("nan")) for name in NUMBERS}
    return {
        "key": key,
        "status": record.status,
        **point,
        "converged": converged,
        "seconds": None,
        "error": record.error,
        **numbers,
    }


def write_table(folder: Path, trials: pd.DataFrame) -> None:
    _replace(folder / "trials.csv", trials.map(inert).to_csv(index=False).encode())


def write_report(folder: Path, view: View, figures: Sequence[str]) -> None:
    """Replaces the figures and report.html."""
    trials, images = view.trials, ""
    for name in figures:
        drawn = FIGURES[name](view)
        _replace(folder / f"{name}.png", png := render(drawn, "png"))
        _replace(folder / f"{name}.pdf", render(drawn, "pdf"))
        images += report.image(name.replace("-", " ").capitalize(), png)
    counts = ", ".join(f"{count} {status}" for status, count in trials.status.value_counts().items())
    failures = "".join(
        f"<p>Trial {key} failed: {html.escape(error)}</p>"
        for key, error in zip(trials.key, trials.error, strict=True)
        if error
    )
    means = _means(trials, view.axes, view.scores).to_html(index=False, border=0)
    body = f"<p>Trials: {counts}.</p>{failures}{images}<h2>Means over seeds</h2>{means}"
    _replace(folder / "report.html", report.page(view.title, body).encode())


def _replace(path: Path, content: bytes) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_bytes(content)
    draft.replace(path)


def _means(trials: pd.DataFrame, axes: Sequence[str], scores: Sequence[str]) -> pd.DataFrame:
    """As text: the mean of the finished trials for each point of the grid, over its seeds."""
    by = sorted((axis for axis in axes if axis != "seed"), key=lambda axis: axis == "n")
    rows = []
    for _, group in trials.groupby(by, dropna=False) if by else [((), trials)]:
        done = group[group.status == "finished"]
        line = {axis: str(value)[:30] if pd.notna(value := group[axis].iloc[0]) else "none" for axis in by} | {
            "converged": f"{int(done.converged.sum())}/{len(group)}"
        }
        rows.append(
            line
            | {name: f"{done[name].mean():.2e}" if done[name].count() else "" for name in scores}
            | {"seconds": f"{done.seconds.mean():.0f}" if len(done) else ""}
        )
    return pd.DataFrame(rows)


def terminal_table(trials: pd.DataFrame, axes: Sequence[str], scores: Sequence[str], title: str) -> Table:
    means = _means(trials, axes, scores)
    table = Table(title=Text(f"{title}: means over seeds"), box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for name in means:
        table.add_column(str(name).replace("_", " "), justify="right", overflow="fold", no_wrap=name in axes)
    for line in means.itertuples(index=False):
        table.add_row(*map(Text, line))
    return table
