"""Estimators side by side on each table, with what their authors and others have published."""

import pandas as pd
from matplotlib.figure import Figure

from snapsde_dashboards.images import COLOURS, GREY, literal
from snapsde_dashboards.view import View, label

PUBLISHED = " (published)"
ACROSS = 4


def scores(trials: pd.DataFrame, axes: list[str], published: dict[str, dict[str, float]]) -> pd.DataFrame:
    """A row for each table and method: the `mean` w1 over the inner times, and the `low` and `high` among seeds.

    A seed counts once all its inner times have finished. Fields that do not apply to a method do not name it.
    """
    by, found = [axis for axis in axes if axis not in ("data", "leave_out", "seed")], []
    for trial in trials.to_dict("records"):
        own = [axis for axis in by if pd.notna(trial[axis])]
        name = label(own, [trial[axis] for axis in own]) or trial["estimator"]
        found.append((trial.get("data") or trial["problem"], name, trial["seed"], trial["w1"]))
    each = pd.DataFrame(found, columns=["table", "method", "seed", "w1"])
    seeds = each.groupby(["table", "method", "seed"], sort=False).w1.agg(lambda own: own.mean(skipna=False))
    rows = seeds.groupby(["table", "method"], sort=False).agg(mean="mean", low="min", high="max").reset_index()
    quoted = [
        {"table": table, "method": method + PUBLISHED, "mean": value}
        for table, own in published.items()
        for method, value in own.items()
    ]
    return pd.DataFrame([*rows.to_dict("records"), *quoted])


def table(rows: pd.DataFrame) -> pd.DataFrame:
    """As text: a row for each table, a column for each method that was run, and then all that was published."""
    quoted, text = (
        rows.method.str.endswith(PUBLISHED),
        rows["mean"].map("{:.3f}".format).where(rows["mean"].notna(), ""),
    )
    found = rows.assign(text=text)[~quoted].pivot_table("text", "table", "method", "first", sort=False)
    others = (rows.method.str.removesuffix(PUBLISHED) + " " + text)[quoted].groupby(rows.table).agg(", ".join)
    return found.assign(**{"published": others} if len(others) else {}).fillna("").reset_index()


def draw(view: View) -> Figure:
    rows = scores(view.trials, [*view.axes], view.published)
    count, tallest = rows.table.nunique(), rows.groupby("table").size().max()
    columns, methods = min(count, ACROSS), [*rows.method.unique()]
    lines = -(-count // columns)
    figure = Figure(figsize=(max(9, 3.8 * columns), 0.8 + lines * (0.9 + 0.3 * tallest)), layout="constrained")
    for place, (name, own) in enumerate(rows.groupby("table", sort=False), 1):
        plot = figure.add_subplot(lines, columns, place)
        colours = [
            GREY if one.endswith(PUBLISHED) else COLOURS[methods.index(one) % len(COLOURS)] for one in own.method
        ]
        plot.barh(range(len(own)), own["mean"], color=colours, tick_label=[*map(literal, own.method)])
        plot.hlines(range(len(own)), own.low, own.high, color="black")
        for k, (mean, end) in enumerate(zip(own["mean"], own.high.fillna(own["mean"]), strict=True)):
            if mean == mean:
                plot.annotate(f"{mean:.3f}", (end, k), (3, 0), textcoords="offset points", va="center", fontsize=9)
        plot.set(title=literal(str(name)), xlabel="W1 to the snapshot left out", ylim=(len(own) - 0.4, -0.6))
        plot.margins(x=0.25)
    figure.suptitle(view.heading("Means over the inner times, and the range over seeds. Lower is better."))
    return figure
