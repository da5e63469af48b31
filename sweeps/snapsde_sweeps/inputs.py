"""A user's tables and modules. A trial names them by their content, and a `Kit` takes that content to the workers."""

import hashlib
import linecache
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import ModuleType

import numpy as np

import snapsde
from snapsde import InputError, Snapshots


@dataclass(frozen=True)
class Table:
    """A data file, and how to read it. `sha256` is of the numbers that were read, so saving them anew keeps it."""

    path: str
    time: str
    columns: tuple[str, ...] | None
    id: str | None
    sha256: str
    condition: tuple[str, ...] = ()
    shared_start: bool | None = None


@dataclass(frozen=True)
class Module:
    path: str
    sha256: str


@dataclass(eq=False)
class Kit:
    """Each file is read once, so that editing it does not disturb a sweep that is running."""

    tables: dict[tuple[object, ...], tuple[Table, Snapshots]] = field(default_factory=dict)
    sources: dict[str, bytes] = field(default_factory=dict)

    def table(
        self,
        path: str,
        time: str,
        columns: tuple[str, ...] | None,
        id: str | None,
        condition: tuple[str, ...] = (),
        shared_start: bool | None = None,
    ) -> tuple[Table, Snapshots]:
        if (how := (path, time, columns, id, condition, shared_start)) not in self.tables:
            data, digest = snapsde.read(*how[:4], condition=condition, shared_start=shared_start), hashlib.sha256()
            digest.update(repr((data.times, data.columns, data.counts)).encode())
            digest.update(repr(data.conditions).encode() * bool(condition))
            for array in (*data.clouds, *data.ids):
                digest.update(np.ascontiguousarray(array).data)
            self.tables[how] = Table(*how[:4], digest.hexdigest(), *how[4:]), data
        return self.tables[how]

    def data(self, table: Table) -> Snapshots:
        found, data = self.table(table.path, table.time, table.columns, table.id, table.condition, table.shared_start)
        if found != table:
            raise InputError(f"{table.path} no longer holds the data that this trial had.")
        return data

    def module(self, path: str) -> Module:
        """Imports the file, under its own name."""
        if path not in self.sources:
            try:
                self.sources[path] = Path(path).read_bytes()
            except OSError as error:
                raise InputError(f"Cannot read the module {path}: {error.strerror}.") from error
        module, name = Module(path, hashlib.sha256(self.sources[path]).hexdigest()), Path(path).stem
        if hasattr(known := sys.modules.get(name), "__snapsde__"):
            if getattr(known, "__snapsde__", None) == module:
                return module
        elif not name.isidentifier() or ((spec := find_spec(name)) and spec.origin != path):
            raise InputError(f"The module {path} needs a name that is a Python identifier, and no other module's.")
        sys.modules[name] = made = ModuleType(name)
        vars(made).update(__file__=path, __snapsde__=None)
        text = decode_source(self.sources[path])
        linecache.cache[path] = len(text), None, text.splitlines(True), path  # For tracebacks on another machine.
        exec(compile(text, path, "exec"), vars(made))
        vars(made).update(__snapsde__=module)
        return module

    def install(self, modules: Sequence[Module]) -> None:
        for module in modules:
            if self.module(module.path) != module:
                raise InputError(f"{module.path} has changed since this trial was made.")
