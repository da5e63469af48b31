"""Everything there is to say about one trial so far, and its file in the outbox."""

import json
import os
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from snapsde import InputError
from snapsde_dashboards.records import Record

FORMAT = 1
_INDEX = "parcel.json"


@dataclass(frozen=True)
class RunUpdate:
    """A later one replaces an earlier one whole. Each of the `points` is a step, a Unix time and values by name."""

    key: str
    code: str
    name: str
    config: Mapping[str, object]
    tags: Mapping[str, str]
    began: float
    status: str = "RUNNING"
    ended: float | None = None
    points: Sequence[tuple[int, float, Mapping[str, float]]] = ()
    scores: Mapping[str, float] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)

    def record(self, run: str = "") -> Record:
        status = "pending" if self.status == "KILLED" else self.status.lower()
        return Record(status, self.code, self.scores, {**self.tags, "trial_key": self.key}, run)

    def save(self, outbox: Path) -> Path:
        """Whole or not at all, and on the disk itself before it returns."""
        path, draft = outbox / f"{self.key}-{self.code}.zip", outbox / "draft"
        try:
            with draft.open("wb") as file:
                with zipfile.ZipFile(file, "w") as archive:
                    archive.writestr(_INDEX, json.dumps({**vars(self), "files": [*self.files], "format": FORMAT}))
                    for name, content in self.files.items():
                        archive.writestr(name, content)
                file.flush()
                os.fsync(file.fileno())
            return draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)

    @classmethod
    def load(cls, path: Path) -> Self:
        with zipfile.ZipFile(path) as archive:
            own = json.loads(archive.read(_INDEX))
            if own.pop("format") != FORMAT:
                raise InputError(f"{path} was written by a later snapsde. Upgrade it.")
            return cls(**own | {"files": {name: archive.read(name) for name in own["files"]}})
