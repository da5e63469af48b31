"""One trial by its key, in this process: for a debugger, or to check a result."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from snapsde.errors import InputError
from snapsde_dashboards.records import Record
from snapsde_dashboards.tracking import store
from snapsde_sweeps import identity, work
from snapsde_sweeps.inputs import Kit
from snapsde_sweeps.ledger import TRIAL
from snapsde_sweeps.study import Study
from snapsde_sweeps.trial import Bench, Outcome, Trial

EXACT_PANDAS = (3, 1)
"""Earlier ones misread the last digit of a long number in a text file, which changes the data's hash."""


class _StoppedError(Exception):
    pass


def in_study(key: str, study: Study) -> Trial:
    """`key` may be cut short."""
    found = [each for each in study.trials if each.key.startswith(key)]
    if len(found) != 1:
        raise InputError(f"{len(found)} trials of {study.name} have a key that begins {key}. --dry-run lists them.")
    return found[0]


def in_store(key: str, out: Path) -> tuple[Trial, Record]:
    """With its record, from this version of the code if there is one. `key` may be cut short."""
    if not re.fullmatch("[0-9a-f]+", key):
        raise InputError(f"A trial's key is hexadecimal, as in the first column of trials.csv, not {key!r}.")
    with store.explained():
        mlflow = store.client(out)
        stores = [store.Store(mlflow, study.name) for study in store.studies(mlflow)]
        runs = [(each, store.record(run)) for each in stores for run in each.runs(f"tags.trial_key LIKE '{key}%'")]
        runs = [(each, record) for each, record in runs if record.status in ("finished", "failed")]
        if (count := len({record.tags["trial_key"] for _, record in runs})) != 1:
            raise InputError(
                f"{count} trials in the store have a key that begins {key}. If it has not ended, name its study too."
            )
        where, record = max(reversed(runs), key=lambda run: run[1].code == identity.CODE)
        return Trial.from_json(Path(where.artifact(record.run, TRIAL)).read_bytes()), record


def _pandas(record: Record) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", record.tags.get("version.pandas", ""))[:2]))


def run(found: Trial, record: Record | None, say: Callable[[str], None]) -> Outcome:
    """It stops where the recorded trial was stopped, and records nothing."""
    recorded = record.scores if record and record.status == "finished" else {}
    if record and record.code != identity.CODE:
        say(f"It was recorded with version {record.code} of the code, and this is {identity.CODE}.")
    table = found.table if record and _pandas(record) < EXACT_PANDAS else None
    if table and (now := Kit().table(table.path, table.options)[0]) != table:
        say(f"The numbers in {table.name} have changed, or an earlier pandas read their last digits differently.")
        found = replace(found, table=now)

    def judge(ninths: int, so_far: Outcome) -> None:
        if so_far.scores["stopped_at"] == recorded.get("stopped_at"):
            raise _StoppedError(so_far)

    try:
        with identity.threads(found.threads):
            outcome = work.run(found, Bench(judge=judge))
    except _StoppedError as stopped:
        outcome = stopped.args[0]
    for name, value in outcome.scores.items():
        differs = name in recorded and recorded[name] != value and value == value
        say(f"{name:28} {value!r}" + (f"  (recorded: {recorded[name]!r})" if differs else ""))
    if recorded and all(recorded.get(name, value) == value or value != value for name, value in outcome.scores.items()):
        say("Every score is the same as the recorded one.")
    return outcome
