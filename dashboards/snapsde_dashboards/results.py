"""A study's folder, and what the terminal shows of it."""

from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from snapsde.results.folders import inert, replacing
from snapsde_dashboards import page
from snapsde_dashboards.records import Plan, Pulse, Record

MOST_LINES = 20
"""Of running trials, and of failures."""
MOST_ROWS = 100


def write(path: Path, content: bytes) -> None:
    """Whole, or not at all."""
    try:
        with replacing(path) as draft:
            draft.write_bytes(content)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


def csv(table: pd.DataFrame) -> bytes:
    text = {name: column.map(inert) for name, column in table.items() if column.dtype.kind not in "fib"}
    return table.assign(**text).to_csv(index=False).encode()  # type: ignore[arg-type]


def terminal_table(plan: Plan, records: Mapping[str, Record]) -> Table:
    means = page.means(plan, plan.table(records))
    table = Table(
        title=Text(f"{plan.title}: means over seeds"), box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False
    )
    for name in means:
        table.add_column(str(name).replace("_", " "), justify="right", overflow="fold", no_wrap=name in plan.axes)
    for line in means.head(MOST_ROWS).itertuples(index=False):
        table.add_row(*map(Text, line))
    table.caption = f"The report has {len(means) - MOST_ROWS:,} more rows." if len(means) > MOST_ROWS else None
    return table


def lines(plan: Plan, records: Mapping[str, Record], status: str) -> list[str]:
    """One for each trial that is running, or that failed."""
    keys = [key for key in plan.trials if key in records and records[key].status == status]
    detail = "error" if status == "failed" else "progress"
    found = [f"  {status}: {page.place(plan, key)}: {records[key].tags.get(detail, 'starting')}" for key in keys]
    return found[:MOST_LINES] + [f"  and {len(keys) - MOST_LINES:,} more"] * (len(keys) > MOST_LINES)


def status(plan: Plan, records: Mapping[str, Record], pulse: Pulse | None) -> list[str]:
    """With no `pulse`, no driver is running the study."""
    if pulse:
        left = "starting" if pulse.left is None else f"about {timedelta(seconds=round(pulse.left))} left"
        state = f"Running on {pulse.host}, {left}."
    elif not plan.unproposed and all(key in records and records[key].status == "finished" for key in plan.trials):
        state = "Done."
    else:
        state = "Not running. Run the sweep again to finish it."
    head = f"{plan.title}: {page.counts(plan, records)}. {state}"
    return [head, *lines(plan, records, "running"), *lines(plan, records, "failed")]
