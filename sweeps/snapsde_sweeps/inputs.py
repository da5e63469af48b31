"""A user's tables and modules. A trial names them by their content, and a `Kit` takes that content to the workers."""

import hashlib
import json
import linecache
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import decode_source, find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

import snapsde
from snapsde.errors import InputError, unknown

if TYPE_CHECKING:
    from snapsde import Snapshots

ESTIMATORS = {path.stem: path for path in sorted((Path(__file__).parent / "estimators").glob("[!_]*.py"))}


@dataclass(frozen=True)
class Table:
    """A data file or several, and `read`'s options. `sha256` is of what was read, so saving it anew keeps that."""

    path: str | list[str]
    options: dict[str, Any]
    sha256: str

    @property
    def name(self) -> str:
        return Path(self.path).name if isinstance(self.path, str) else ",".join(Path(own).name for own in self.path)


@dataclass(frozen=True)
class Module:
    path: str
    sha256: str


@dataclass(eq=False)
class Kit:
    """Each file is read once, so that editing it does not disturb a sweep that is running."""

    tables: dict[str, tuple[Table, "Snapshots"]] = field(default_factory=dict)
    sources: dict[str, bytes] = field(default_factory=dict)

    def table(self, path: str | list[str], options: Mapping[str, Any]) -> tuple[Table, "Snapshots"]:
        if (how := json.dumps([path, options], sort_keys=True)) not in self.tables:
            data, digest = snapsde.read(path, **options), hashlib.sha256()
            digest.update(repr((data.times, data.columns, data.counts)).encode())
            digest.update(repr(data.conditions).encode() * bool(data.conditions.names))
            for array in (*data.clouds, *data.ids, *data.weights, *data.replicates, *data.growth_prior):
                digest.update(np.ascontiguousarray(array).data)
            self.tables[how] = Table(path, dict(options), digest.hexdigest()), data
        return self.tables[how]

    def data(self, table: Table) -> "Snapshots":
        found, data = self.table(table.path, table.options)
        if found != table:
            raise InputError(f"{table.path} no longer holds the data that this trial had.")
        return data

    def _read(self, path: str) -> Module:
        if path not in self.sources:
            try:
                self.sources[path] = Path(ESTIMATORS.get(path, path)).read_bytes()
            except OSError as error:
                raise InputError(f"Cannot read the module {path}: {error.strerror}.") from error
        return Module(path, hashlib.sha256(self.sources[path]).hexdigest())

    def module(self, path: str, name: str | None = None) -> Module:
        """Imports the file, by default under its own name."""
        module, name = self._read(path), name or Path(path).stem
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

    def estimator(self, path: str) -> tuple[Module, ModuleType]:
        """A built-in one by its name, or a file. Either may be named as the library that it calls."""
        if path not in ESTIMATORS and not path.endswith(".py"):
            raise unknown("estimator", path, ["snapsde", *ESTIMATORS, "FILE.py"])
        try:
            module = self.module(path, name := f"snapsde_estimator_{self._read(path).sha256[:16]}")
        except ImportError as error:
            extra = f" Install snapsde's extra: pip install '.[{path}]'." * (path in ESTIMATORS)
            raise InputError(f"The estimator {path} cannot be imported: {error}.{extra}") from error
        for needed in (needed for needed in ("fit", "push") if not callable(getattr(sys.modules[name], needed, None))):
            raise InputError(f"The estimator {path} must define the function {needed}. See docs/own-studies.md.")
        return module, sys.modules[name]

    def install(self, modules: Sequence[Module]) -> None:
        for module in modules:
            if self.module(module.path) != module:
                raise InputError(f"{module.path} has changed since this trial was made.")
