"""From the fields that a study writes to a `Trial`, with every default filled in and every value checked."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import snapsde
from snapsde import SDE, Method, Snapshots
from snapsde.devices import DEVICES
from snapsde.errors import InputError, number, own_class, unknown, whole
from snapsde.estimators import auto
from snapsde.estimators.assembly import MIN_POINTS
from snapsde.estimators.method import SETTINGS
from snapsde.fitting import usable
from snapsde.folds import folds
from snapsde.losses.loss import Loss
from snapsde.options import FITTING, MODEL, READING, chosen
from snapsde.problems import OPTIONS, problem
from snapsde.problems.experiments import Designed
from snapsde.problems.formless import Formless
from snapsde.problems.problem import missed_share
from snapsde_cluster.session import input_path
from snapsde_sweeps.config import listed
from snapsde_sweeps.inputs import Kit, Module
from snapsde_sweeps.trial import LIMITS, OWN, Trial

PARTICLES = ("fresh", "same", "labelled")
HOLDOUT = 0.2

EACH = "each"
"""For `leave_out`: a trial for each inner time."""

_TRUTHS = ("problem", "dim", "missing", *OPTIONS)
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys((*READING, *FITTING, *_TRUTHS, *LIMITS, "data", "n", "particles", "arm", "holdout", "leave_out")),
    **dict.fromkeys(MODEL, "parametric"),
    **{"missing": 0, "seed": 0, "device": "auto", "refit": True, "estimator": OWN, "estimator_options": {}},
}
FIELDS = tuple(dict.fromkeys((*_DEFAULTS, *SETTINGS)))
_PARTIAL = ("measurement_noise", "window", "observation", "hidden", "periodic")
_HELD = (*Trial.__dataclass_fields__, *SETTINGS, "same_particles", "snapshot_weights")
"""The options that a trial has a place of its own for. It passes on any other."""


@dataclass(frozen=True)
class _Data:
    """What a model and a method must suit. `own` is the trial's fields that describe them."""

    own: dict[str, Any]
    columns: tuple[str, ...]
    times: tuple[float, ...]
    model: SDE
    t0: float
    read: Snapshots | None = None


@dataclass(frozen=True, eq=False)
class Maker:
    """What all of a study's trials share. A `searching` study holds data out by default."""

    arms: Mapping[str, Any]
    tables: Mapping[str, Mapping[str, Any]]
    budget: str
    kit: Kit
    modules: tuple[Module, ...]
    threads: int
    stop: str | None
    searching: bool

    def folds(self, given: dict[str, Any]) -> list[dict[str, Any]]:
        """One for each inner time, if those are to be left out."""
        if self._merged(given).get("leave_out") != EACH:
            return [given]
        return [{**given, "leave_out": t} for t in _inner(self._data(self._fields(given)))]

    def __call__(self, given: Mapping[str, Any]) -> Trial:
        data = self._data(fields := self._fields(given))
        estimator, left = str(fields["estimator"]), fields["leave_out"]
        if left is not None and (left := number("leave_out, unless it is each,", left)) not in _inner(data):
            raise unknown("inner time", left, map(str, _inner(data)))
        scored = left is None and bool(self.stop or self.searching or estimator != OWN)
        usual = HOLDOUT * (scored or (data.read is not None and left is None))
        share = number("holdout", usual if fields["holdout"] is None else fields["holdout"], 0, 0.5)
        if scored and not share:
            raise InputError(
                "A search, early stopping and an outside estimator are scored on held-out data, so holdout cannot be 0."
            )
        if share and left is not None:
            raise InputError("A trial holds out a share of the data, or leaves out a time. Give only one of them.")
        own: dict[str, Any] = data.own | {
            "seed": whole("seed", fields["seed"], 0),
            "arm": fields["arm"],
            "threads": self.threads,
        }
        own |= {"holdout": share, "leave_out": left, "sizes": None if data.read else _sizes(fields["sizes"], data)}
        own["limits"] = {name: number(name, fields[name], 1e-3) for name in LIMITS if fields[name] is not None}
        return Trial(**own, **(self._inside(fields, data) if estimator == OWN else self._outside(fields, data)))

    def _merged(self, given: Mapping[str, Any]) -> dict[str, Any]:
        if (arm := given.get("arm")) not in (None, *self.arms):
            raise unknown("arm", arm, map(str, self.arms))
        if not isinstance(defaults := {} if arm is None else self.arms[arm], dict):
            raise InputError(f"The arm {arm} must be a mapping of a trial's fields, not {defaults!r}.")
        return {**self.tables.get(str(given.get("data")), {}), **defaults, **given}

    def _fields(self, given: Mapping[str, Any]) -> dict[str, Any]:
        fields = {name: value for name, value in _DEFAULTS.items() if name not in SETTINGS} | self._merged(given)
        for field in fields.keys() - set(FIELDS):
            raise unknown("field of a trial", field, FIELDS)
        if fields["device"] not in DEVICES:
            raise unknown("device", fields["device"], DEVICES)
        if fields["particles"] not in (None, *PARTICLES):
            raise unknown("kind of particles", fields["particles"], PARTICLES)
        if not isinstance(fields["refit"], bool):
            raise InputError(f"refit must be true or false, not {fields['refit']!r}.")
        fields |= (options := chosen(fields, FITTING))
        if options.get("same_particles") and fields["id"] is None:
            if fields["particles"] == "fresh":
                raise InputError("particles is fresh, and same_particles is true. Give only one of them.")
            fields["particles"] = fields["particles"] or "same"
        return fields | ({"weights": options["snapshot_weights"]} if "snapshot_weights" in options else {})

    def _data(self, fields: dict[str, Any]) -> _Data:
        return _generated(fields) if fields["data"] is None else self._read(fields)

    def _inside(self, fields: Mapping[str, Any], data: _Data) -> dict[str, Any]:
        """The trial's fields that say how snapsde fits."""
        parts: Any = {
            name: getattr(data.model, name) if fields[name] == "parametric" else fields[name] for name in MODEL
        }
        sde = SDE(**parts | {part: str(parts[part]) for part in ("drift", "diffusion")})
        t0 = data.t0 if fields["t0"] is None else number("t0", fields["t0"], most=data.times[0])
        plain = not data.read or (data.own["particles"] == "fresh" and not sde.neural)  # There auto is moments.
        fields = {**fields, "method": fields["method"] or ("moments" if plain else "auto")}
        budget = fields["budget"] or self.budget
        method = _method(fields, data, sde, budget, earlier=fields["t0"] is not None and t0 < data.times[0])
        if (self.stop or (self.searching and fields["leave_out"] is not None)) and (sde.distorted or sde.hidden):
            raise InputError(
                "Held-out snapshots are carried forward to judge a trial, so they cannot be noisy or partial."
            )
        settings = tuple((name, getattr(method, name)) for name in SETTINGS if name in fields)
        options = chosen(sde.options, MODEL) | chosen(fields, FITTING)
        return {name: value for name, value in sde.options.items() if name in _HELD} | {
            "budget": budget,
            "device": fields["device"],
            "method": method,
            "init": _starts(fields["init"]),
            "t0": t0 if method.start == "learned" else None,
            "stop": self.stop,
            "modules": self.modules if sde.classes or ":" in f"{fields['problem']}{method.loss}" else (),
            "auto": settings if fields["method"] == "auto" else None,
            "options": _plain({name: value for name, value in options.items() if name not in _HELD}),
            "refit": fields["refit"],
        }

    def _outside(self, fields: Mapping[str, Any], data: _Data) -> dict[str, Any]:
        """It has no model or method of ours, so trials that differ only in those are one."""
        name, options = str(fields["estimator"]), fields["estimator_options"]
        module, _ = self.kit.estimator(str(input_path(name)) if name.endswith(".py") else name)
        if not isinstance(options, dict):
            raise InputError(f"estimator_options is a mapping, as in {{epsilon: 0.1}}, not {options!r}.")
        partial = data.model.distorted or data.model.hidden
        if partial or any(fields[own] not in (None, "parametric") for own in _PARTIAL):
            raise InputError(f"{name} carries snapshots forward, so they cannot be noisy, partial or periodic.")
        if data.read and data.read.conditions.names:
            raise InputError(f"{name} is given one population. Leave out condition.")
        own = {"drift": "gp", "diffusion": "diagonal", "method": Method("moments"), "budget": "standard"}
        modules = self.modules if ":" in str(fields["problem"]) else ()
        return own | {"device": fields["device"], "outside": module, "options": _plain(options), "modules": modules}

    def _read(self, fields: Mapping[str, Any]) -> _Data:
        for name in (name for name in _TRUTHS if fields[name]):
            raise InputError(f"{name} is for generated data, and this trial has the data file {fields['data']}.")
        paths = [str(input_path(str(path))) for path in listed(fields["data"])]
        try:
            table, data = self.kit.table(paths[0] if len(paths) == 1 else paths, _plain(chosen(fields, READING)))
        except InputError as error:
            advice = re.sub(r"--([\w-]+) \(in Python, (\w+)=\)", r"trial.\2", str(error))
            raise InputError(f"{fields['data']}: {advice}") from error
        if len(data.times) < 2:
            raise InputError(f"{fields['data']} has one snapshot. Learning dynamics needs at least two.")
        if ((particles := fields["particles"] or PARTICLES[2 * data.labelled]) == "labelled") != data.labelled:
            raise InputError("Particles are labelled if, and only if, id names the column of their labels.")
        n = max(data.counts) if fields["n"] is None else whole("n", fields["n"], MIN_POINTS, max(data.counts))
        if particles == "same" and n < max(data.counts):
            raise InputError("Without labels, n cannot choose the same particles from each snapshot.")
        own = {"problem": None, "table": table, "dim": data.dim, "n": n, "particles": particles}
        return _Data(own | {"snapshots": len(data.times)}, data.columns, data.times, SDE(), data.times[0], data)


def _plain(options: Mapping[str, Any]) -> dict[str, Any]:
    """As they will be read back from a trial's record."""
    return json.loads(json.dumps(options, sort_keys=True))


def _inner(data: _Data) -> list[float | str]:
    return [fold.name for fold in folds(data.read, SDE(), "time", 0, False)] if data.read else [*data.times[1:-1]]


def _generated(fields: dict[str, Any]) -> _Data:
    for name in (name for name in chosen(fields, READING) if name != "sizes"):
        raise InputError(f"{name} says how to read a file. Name one with data.")
    name = str(fields["problem"] or "double-well")
    truth = problem(name, fields["dim"], fields)
    if fields["diffusion"] == "known":
        fields["diffusion"] = truth.known_diffusion()
    n = whole("n", 10_000 if fields["n"] is None else fields["n"], MIN_POINTS, truth.most_points)
    own = {"problem": name, "dim": truth.dim, "n": n, "particles": fields["particles"] or "fresh"}
    if isinstance(truth, Designed):
        if fields["particles"] not in (None, truth.particles) or fields["missing"]:
            raise InputError(f"The particles of {name} are {truth.particles}, and it takes no share that is missing.")
        own["particles"] = truth.particles
    own |= {option: getattr(truth, option, None) for option in OPTIONS}
    return _Data(own | {"missing": missed_share(fields["missing"])}, truth.columns, truth.times, truth.model, truth.t0)


def _method(fields: Mapping[str, Any], data: _Data, sde: SDE, budget: str, earlier: bool) -> Method:
    name, particles = fields["method"], data.own["particles"]
    model = sde.outline(data.columns, data.times, data.read.conditions if data.read else None)
    unseen_start = earlier or not model.size
    if name == "auto":
        name = auto.first(sde, model, particles != "fresh", unseen_start, particles == "labelled")[0]
    counts = (
        usable(data.read if particles == "same" else data.read.with_one_start(), sde)[0].counts if data.read else []
    )
    points = sum(min(count, data.own["n"]) for count in counts) / len(counts) if counts else data.own["n"]
    method = snapsde.preset(name, not sde.networks, budget, points, data.own["dim"])
    # On their own problems, Yang et al.'s methods keep their learned start.
    afresh = particles == "same" and (method.start == "first" or "table" in data.own)
    method = method.suited(sde, afresh, particles == "labelled", unseen_start)
    method = replace(method, **{name: fields[name] for name in SETTINGS if name in fields})
    method.check(
        method.model(sde, particles != "fresh", bool(fields["sizes"] or fields["growth_prior"])),
        data.columns,
        data.times,
    )
    if ":" in method.loss:
        own_class(method.loss, Loss)
    return method


def _sizes(given: object, data: _Data) -> list[float] | str | None:
    """Of generated data."""
    if given is None or (given == "known" and isinstance(problem(data.own["problem"], data.own["dim"]), Formless)):
        return given
    if not isinstance(given, list) or len(given) != len(data.times):
        raise InputError(
            f"sizes is a list of {len(data.times)} numbers, or rows for a data file, or known for a problem that has "
            f"them, not {given!r}."
        )
    return [number("A size", size, 1e-300) for size in given]


def _starts(init: object) -> tuple[tuple[str, float], ...]:
    if not isinstance(init, dict | None):
        raise InputError(f"init is a mapping, as in {{a: 1, b: 2}}, not {init!r}.")
    return tuple(sorted((str(name), number(f"init.{name}", value)) for name, value in (init or {}).items()))
