"""A study on one self-contained page."""

from collections.abc import Mapping

import pandas as pd

from snapsde.results.report import templates
from snapsde_dashboards import benchmark
from snapsde_dashboards.records import DATA, Plan, Record
from snapsde_dashboards.status import counts, place


def page(plan: Plan, records: Mapping[str, Record], figures: Mapping[str, bytes]) -> str:
    """`figures` are PNGs, by name."""
    table = plan.table(records)
    shown = ["key", "status", *plan.axes, "converged", *plan.scores, "seconds"]
    shown += [name for name in table if name == "stopped_at" and table[name].count()]
    shown += [name for name in table.columns if name.startswith(("param/", "stderr/"))]
    return (
        templates(__package__)
        .get_template("study.html")
        .render(
            title=plan.title,
            code=plan.code,
            counts=counts(plan, records),
            best=best(plan, table),
            reused=sum(code not in ("", plan.code) for code in table.code),
            failures={place(plan, key): records[key].tags for key in table.key[table.status == "failed"]},
            figures={name.replace("-", " ").capitalize(): png for name, png in figures.items()},
            tables={**summaries(plan, records), "Every trial": table[shown].map(_cell)},
        )
    )


def summaries(plan: Plan, records: Mapping[str, Record]) -> dict[str, pd.DataFrame]:
    """Tables of text, by their headings."""
    found = {"Means over seeds": means(plan, plan.table(records))}
    if "benchmark" not in plan.figures:
        return found
    rows = benchmark.scores(plan.everything(records), plan.axes, plan.published)
    return {"Mean W1 to the snapshot left out": benchmark.table(rows), **found}


def best(plan: Plan, table: pd.DataFrame) -> list[str]:
    """The point of the grid that forecasts held-out data best, if all are scored on the same kind of data."""
    whole, by = (
        table[table.held_out_energy.notna() & table.stopped_at.isna()],
        [axis for axis in plan.axes if axis != "seed"],
    )
    kinds = {tuple(map(trial.get, DATA)) for trial in plan.trials.values()}
    if not (len(whole) and by and len(kinds) == 1):
        return []
    scores = whole.groupby(by, dropna=False, as_index=False).held_out_energy.mean()
    *point, score = scores.loc[scores.held_out_energy.idxmin()]
    where = ", ".join(f"{axis}={_cell(value) or 'none'}" for axis, value in zip(by, point, strict=True))
    return [f"The lowest mean held_out_energy is {score:.3g}, with {where}."]


def _cell(value: object) -> str:
    return "" if value is None or value != value else f"{value:.4g}" if isinstance(value, float) else str(value)[:60]


def means(plan: Plan, table: pd.DataFrame) -> pd.DataFrame:
    """As text: the mean of the finished trials for each point of the grid, over its seeds."""
    by = sorted((axis for axis in plan.axes if axis != "seed"), key=lambda axis: axis == "n")
    numbers = table.assign(converged=table.converged.eq(True), stopped=table.stopped_at.notna(), trials=1, all=0)
    groups = numbers.groupby(by or ["all"], dropna=False)
    totals, found = groups[["converged", "trials", "stopped"]].sum(), groups[[*plan.scores, "seconds"]].mean()
    text = totals.index.to_frame(index=False)[by].map(lambda value: _cell(value)[:30] or "none")
    text["converged"] = [
        f"{count}/{trials}" + f", {early} stopped" * bool(early) for count, trials, early in totals.to_numpy()
    ]
    for name, column in found.items():
        text[name] = ["" if mean != mean else format(mean, ".1f" if name == "seconds" else ".2e") for mean in column]
    return text
