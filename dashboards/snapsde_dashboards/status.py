"""How a study stands, in a few lines."""

from collections import Counter
from collections.abc import Mapping
from datetime import timedelta

from snapsde_dashboards.records import Plan, Pulse, Record

MOST_LINES = 20
"""Of running trials, and of failures."""


def counts(plan: Plan, records: Mapping[str, Record]) -> str:
    found = Counter(records[key].status if key in records else "pending" for key in plan.trials)
    found["pending"] += plan.unproposed
    kinds = ("finished", "running", "failed", "pending")
    return ", ".join(f"{found[kind]:,} {kind}" for kind in kinds) + f" of {found.total():,}"


def place(plan: Plan, key: str) -> str:
    return " ".join([key, *(f"{axis}={plan.trials[key].get(axis)}" for axis in plan.axes)])


def lines(plan: Plan, records: Mapping[str, Record], status: str) -> list[str]:
    """One for each trial that is running, or that failed."""
    keys = [key for key in plan.trials if key in records and records[key].status == status]
    detail = "error" if status == "failed" else "progress"
    found = [f"  {status}: {place(plan, key)}: {records[key].tags.get(detail, 'starting')}" for key in keys]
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
    head = f"{plan.title}: {counts(plan, records)}. {state}"
    return [head, *lines(plan, records, "running"), *lines(plan, records, "failed")]
