"""Which of a study's trials are still to run, and in what order."""

import json
from collections import deque
from collections.abc import Iterable, Mapping

from snapsde_dashboards.records import Plan, Record
from snapsde_sweeps.halving import Rungs
from snapsde_sweeps.identity import CODE
from snapsde_sweeps.search import Explorer
from snapsde_sweeps.study import Study
from snapsde_sweeps.trial import HELD_OUT, Trial

ROUNDS = 4
"""A search has at most one trial in this many under way, so that the rest can learn from those before."""


class Agenda:
    """Cheap trials go first. `records` say which are finished, and `history` has the runs of every version.

    Some trials are to run `alone` on a node, since they were under way when its memory ran out.
    """

    def __init__(self, study: Study, records: Mapping[str, Record], history: Iterable[Record] = ()) -> None:
        self.study, self.records, self.open = study, records, list(study.explorers)
        proposed = [json.loads(record.tags["search"]) for record in history if "search" in record.tags]
        for explorer in study.explorers:
            explorer.recall(each["point"] for each in proposed if each["name"] == explorer.name)
        self.owners = {trial.key: explorer for explorer in study.explorers for trial in explorer.trials}
        self.waiting = deque(sorted(filter(self._missing, self.trials), key=lambda trial: (trial.cost, trial.n)))
        self.waiting_cost = sum(trial.cost for trial in self.waiting)
        self.taken: dict[str, Trial] = {}
        self.alone: set[str] = set()
        self.rungs = Rungs(self.trials, records)
        self._propose()

    @property
    def trials(self) -> list[Trial]:
        return [*self.study.trials, *(trial for explorer in self.study.explorers for trial in explorer.trials)]

    @property
    def unproposed(self) -> int:
        return sum(explorer.search.trials - len(explorer.trials) for explorer in self.open)

    @property
    def spent(self) -> bool:
        return not (self.waiting or self.taken or self.unproposed)

    def plan(self) -> Plan:
        study, trials = self.study, {trial.key: trial.config for trial in self.trials}
        shown = [*study.axes], [*study.scores], [*study.figures]
        return Plan(
            study.name, study.budget, *shown, CODE, study.running.reuse, trials, self.unproposed, study.published
        )

    def tags(self, trial: Trial) -> dict[str, str]:
        """By which a later sweep takes up its search."""
        if explorer := self.owners.get(trial.key):
            return {"search": json.dumps({"name": explorer.name, "point": explorer.points[trial.key]})}
        return {}

    def take(self) -> Trial | None:
        if len(self.taken) == self.study.running.workers:
            return None
        self._propose()
        if not self.waiting:
            return None
        self.waiting_cost -= (trial := self.waiting.popleft()).cost
        return self.taken.setdefault(trial.key, trial)

    def retry(self, trial: Trial) -> None:
        self.waiting.appendleft(self.taken.pop(trial.key))
        self.waiting_cost += trial.cost

    def ended(self, trial: Trial, scores: Mapping[str, float]) -> None:
        self.taken.pop(trial.key, None)
        if explorer := self.owners.get(trial.key):
            explorer.tell(trial.key, scores.get(HELD_OUT))

    def _missing(self, trial: Trial) -> bool:
        """A search learns the score of one that is not."""
        if (record := self.records.get(trial.key)) and record.status == "finished":
            if explorer := self.owners.get(trial.key):
                explorer.tell(trial.key, record.scores.get(HELD_OUT))
            return False
        return True

    def _has_room(self, explorer: Explorer) -> bool:
        return sum(self.owners.get(key) is explorer for key in self.taken) < max(explorer.search.trials // ROUNDS, 2)

    def _propose(self) -> None:
        while not self.waiting and (ready := list(filter(self._has_room, self.open))):
            explorer = min(ready, key=lambda explorer: len(explorer.trials))
            if trial := explorer.propose():
                self.owners[trial.key] = explorer
                self.waiting.extend(filter(self._missing, [trial]))
                self.waiting_cost = sum(trial.cost for trial in self.waiting)
            else:
                self.open.remove(explorer)
