"""A study's folder, and what the terminal shows of it."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from rich import box
from rich.table import Table
from rich.text import Text

from snapsde.results.folders import inert, replacing
from snapsde_dashboards import page
from snapsde_dashboards.records import Plan, Record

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
    heading, means = next(iter(page.summaries(plan, records).items()))
    title = Text(f"{plan.title}: {heading[0].lower()}{heading[1:]}")
    table = Table(title=title, box=box.SIMPLE_HEAD, collapse_padding=True, pad_edge=False)
    for name in means:
        table.add_column(str(name).replace("_", " "), justify="right", overflow="fold", no_wrap=name in plan.axes)
    for line in means.head(MOST_ROWS).itertuples(index=False):
        table.add_row(*map(Text, line))
    table.caption = f"The report has {len(means) - MOST_ROWS:,} more rows." if len(means) > MOST_ROWS else None
    return table
