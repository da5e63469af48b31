"""From the fields that a study writes to a `Trial`, with every default filled in and every value checked."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import snapsde
from snapsde import SDE, Method
from snapsde.data.conditions import Conditions
from snapsde.devices import DEVICES
from snapsde.errors import InputError, number, own_class, unknown, whole
from snapsde.estimators import auto
from snapsde.estimators.assembly import MIN_POINTS
from snapsde.estimators.method import SETTINGS
from snapsde.losses.loss import Loss
from snapsde.model import specs
from snapsde.problems import OPTIONS, problem
from snapsde.problems.experiments import Designed
from snapsde.problems.formless import Formless
from snapsde.problems.problem import missed_share
from snapsde_cluster.session import input_path
from snapsde_sweeps.inputs import Kit, Module
from snapsde_sweeps.trial import Trial

PARTICLES = ("fresh", "same", "labelled")
HOLDOUT = 0.2

_MODEL = tuple(vars(SDE()))
_READING = ("time", "columns", "id", "condition", "shared_start")
_DEFAULTS: dict[str, Any] = {
    **dict.fromkeys(
        ("problem", "data", *_READING, "dim", "n", "particles", *OPTIONS, "init", "t0", "holdout", "arm", "sizes")
    ),
    **dict.fromkeys(_MODEL, "parametric"),
    **{"missing": 0, "seed": 0, "device": "auto", "method": "moments"},
}
FIELDS = (*_DEFAULTS, *SETTINGS)


@dataclass(frozen=True)
class _Data:
    """What a model and a method must suit. `own` is the trial's fields that describe them."""

    own: dict[str, Any]
    columns: tuple[str, ...]
    times: tuple[float, ...]
    model: SDE
    t0: float
    conditions: Conditions | None = None


@dataclass(frozen=True, eq=False)
class Maker:
    """What all of a study's trials share. A `searching` study holds data out by default."""

    arms: Mapping[str, Any]
    budget: str
    kit: Kit
    modules: tuple[Module, ...]
    threads: int
    stop: str | None
    searching: bool

    def __call__(self, given: Mapping[str, Any]) -> Trial:
        if (arm := given.get("arm")) not in (None, *self.arms):
            raise unknown("arm", arm, map(str, self.arms))
        if not isinstance(defaults := {} if arm is None else self.arms[arm], dict):
            raise InputError(f"The arm {arm} must be a mapping of a trial's fields, not {defaults!r}.")
        fields = {**_DEFAULTS, **defaults, **given}
        for field in fields.keys() - set(FIELDS):
            raise unknown("field of a trial", field, FIELDS)
        if fields["device"] not in DEVICES:
            raise unknown("device", fields["device"], DEVICES)
        if fields["particles"] not in (None, *PARTICLES):
            raise unknown("kind of particles", fields["particles"], PARTICLES)
        data = _generated(fields) if fields["data"] is None else self._read(fields)
        parts: Any = {
            part: getattr(data.model, part) if fields[part] == "parametric" else fields[part] for part in _MODEL
        }
        parts |= {part: str(parts[part]) for part in ("drift", "diffusion")}
        sde, t0 = SDE(**parts), data.t0 if fields["t0"] is None else number("t0", fields["t0"], most=data.times[0])
        method = _method(fields, data, sde, self.budget, earlier=fields["t0"] is not None and t0 < data.times[0])
        if self.stop and (sde.distorted or sde.hidden):
            raise InputError("Early stopping carries held-out snapshots forward, so they cannot be noisy or partial.")
        scored = bool(self.stop or self.searching)
        share = HOLDOUT * (scored or fields["data"] is not None) if fields["holdout"] is None else fields["holdout"]
        if not number("holdout", share, 0, 0.5) and scored:
            raise InputError("A search and early stopping are scored on held-out data, so holdout cannot be 0.")
        settings = tuple((name, getattr(method, name)) for name in SETTINGS if name in fields)
        return Trial(
            **data.own,
            **sde.options,
            seed=whole("seed", fields["seed"], 0),
            budget=self.budget,
            device=fields["device"],
            method=method,
            init=_starts(fields["init"]),
            t0=t0 if method.start == "learned" else None,
            arm=arm,
            holdout=float(share),
            stop=self.stop,
            threads=self.threads,
            modules=self.modules if sde.classes or ":" in f"{fields['problem']}{method.loss}" else (),
            sizes=_sizes(fields["sizes"], data),
            auto=settings if fields["method"] == "auto" else None,
        )

    def _read(self, fields: Mapping[str, Any]) -> _Data:
        for name in (name for name in ("problem", "dim", "missing", *OPTIONS) if fields[name]):
            raise InputError(f"{name} is for generated data, and this trial has the data file {fields['data']}.")
        time, columns, label, condition, shared = (fields[name] for name in _READING)
        if shared not in (None, True, False):
            raise InputError(f"shared_start must be true or false, not {shared!r}.")
        columns = columns.split(",") if isinstance(columns, str) else columns
        columns = columns and tuple(map(str, columns if isinstance(columns, list) else [columns]))
        how = "time" if time is None else str(time), columns or None, None if label is None else str(label)
        try:
            table, data = self.kit.table(
                str(input_path(str(fields["data"]))), *how, specs.names(condition, "condition"), shared
            )
        except InputError as error:
            advice = re.sub(r"--(\w+) \(in Python, \w+=\)", r"trial.\1", str(error))
            raise InputError(f"{fields['data']}: {advice}") from error
        if len(data.times) < 2:
            raise InputError(f"{fields['data']} has one snapshot. Learning dynamics needs at least two.")
        if ((particles := fields["particles"] or PARTICLES[2 * data.labelled]) == "labelled") != data.labelled:
            raise InputError("Particles are labelled if, and only if, id names the column of their labels.")
        n = max(data.counts) if fields["n"] is None else whole("n", fields["n"], MIN_POINTS, max(data.counts))
        if particles == "same" and n < max(data.counts):
            raise InputError("Without labels, n cannot choose the same particles from each snapshot.")
        own = {"problem": None, "table": table, "dim": data.dim, "n": n, "particles": particles}
        return _Data(
            own | {"snapshots": len(data.times)}, data.columns, data.times, SDE(), data.times[0], data.conditions
        )


def _generated(fields: dict[str, Any]) -> _Data:
    for name in (name for name in _READING if fields[name] is not None):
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
    model = sde.outline(data.columns, data.times, data.conditions)
    unseen_start = earlier or not model.size
    if name == "auto":
        name = auto.first(sde, model, particles != "fresh", unseen_start, particles == "labelled")[0]
    method = snapsde.preset(name, not sde.networks, budget, data.own["n"], data.own["dim"])
    # On their own problems, Yang et al.'s methods keep their learned start.
    afresh = particles == "same" and (method.start == "first" or "table" in data.own)
    method = method.suited(sde, afresh, particles == "labelled", unseen_start)
    method = replace(method, **{name: fields[name] for name in SETTINGS if name in fields})
    method.check(method.model(sde, particles != "fresh", bool(fields["sizes"])), data.columns, data.times)
    if ":" in method.loss:
        own_class(method.loss, Loss)
    return method


def _sizes(given: object, data: _Data) -> tuple[float, ...] | str | None:
    if given is None or (given == "rows" and "table" in data.own):
        return given
    if (
        given == "known"
        and "table" not in data.own
        and isinstance(problem(data.own["problem"], data.own["dim"]), Formless)
    ):
        return "known"
    if not isinstance(given, list) or len(given) != len(data.times):
        raise InputError(
            f"sizes is a list of {len(data.times)} numbers, or rows for a data file, or known for a problem that has "
            f"them, not {given!r}."
        )
    return tuple(number("A size", size, 1e-300) for size in given)


def _starts(init: object) -> tuple[tuple[str, float], ...]:
    if not isinstance(init, dict | None):
        raise InputError(f"init is a mapping, as in {{a: 1, b: 2}}, not {init!r}.")
    return tuple(sorted((str(name), number(f"init.{name}", value)) for name, value in (init or {}).items()))
