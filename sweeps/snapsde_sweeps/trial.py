"""A trial: the frozen config that decides its numbers, what it is lent, and what it gives."""

import hashlib
import json
import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import snapsde
from snapsde.optimize.monitor import Checkpoint
from snapsde.options import FITTING, MODEL
from snapsde.problems import Problem, problem
from snapsde_sweeps.curves import Point
from snapsde_sweeps.inputs import Kit, Module, Table

HELD_OUT, W1 = "held_out_energy", "w1"
OWN = "snapsde"
"""As an estimator's name."""
LIMITS = ("timeout_seconds", "memory_limit")
_READING = {"time": "time", "id": None, "columns": None}
"""These options are in every key of a data file, with these defaults. Others are only where they are given."""


@dataclass(frozen=True)
class Trial:
    """What decides a trial's numbers. It has a `problem` or a `table`. Neither model nor method changes the data.

    If `auto` chooses, it holds the settings that the study gave, and `method` is only the first that will be tried.
    `options` are any others of `SDE` and `fit` that were given or, with an `outside` estimator, that one's own.
    The `limits` change no number.
    """

    problem: str | None
    dim: int
    n: int
    drift: str
    diffusion: str
    seed: int
    budget: str
    device: str
    method: snapsde.Method
    particles: str = "fresh"
    noise: str = "brownian"
    measurement_noise: str | float | None = None
    window: str | None = None
    init: tuple[tuple[str, float], ...] = ()
    t0: float | None = None
    arm: str | None = None
    missing: float = 0.0
    snapshots: int | None = None
    gap: float | None = None
    speed: float | None = None
    holdout: float = 0.0
    stop: str | None = None
    threads: int = 1
    table: Table | None = None
    modules: tuple[Module, ...] = ()
    auto: tuple[tuple[str, Any], ...] | None = None
    sizes: list[float] | str | None = None
    options: dict[str, Any] = field(default_factory=dict)
    leave_out: float | None = None
    refit: bool = True
    outside: Module | None = None
    limits: dict[str, float] = field(default_factory=dict)

    @property
    def truth(self) -> Problem | None:
        return problem(self.problem, self.dim, vars(self)) if self.problem else None

    @property
    def times(self) -> int:
        """How many snapshots its data have."""
        return len(truth.times) if (truth := self.truth) else self.snapshots or 0

    @property
    def sde(self) -> snapsde.SDE:
        given = vars(self) | ({} if self.outside else self.options)
        return snapsde.SDE(**{name: value for name, value in given.items() if name in MODEL})

    @property
    def fitting(self) -> dict[str, Any]:
        """`fit`'s options."""
        own = {name: value for name, value in (vars(self) | self.options).items() if name in FITTING}
        own |= {"init": dict(self.init), "same_particles": self.particles == "same"}
        return own if self.auto is None else own | {"method": "auto", "settings": dict(self.auto)}

    @property
    def cpu_only(self) -> bool:
        return self.method.likelihood and self.auto is None

    @cached_property
    def config(self) -> dict[str, object]:
        """Every field as text or a number, with the method's settings spelled out."""
        apart = "table", "modules", "auto", "sizes", "options", "leave_out", "refit", "outside", "limits"
        own = {name: getattr(self, name) for name in self.__dataclass_fields__ if name not in apart}
        settings = dict(vars(self.method))
        if self.auto is not None:
            settings = dict.fromkeys(settings) | {"name": "auto", **dict(self.auto)}
        own |= {"method": settings.pop("name"), **settings, "init": dict(self.init) or None, "estimator": OWN}
        given: dict[str, Any] = {
            "sizes": self.sizes,
            "leave_out": self.leave_out,
            "refit": None if self.refit else False,
        }
        if outside := self.outside:
            own |= dict.fromkeys(("drift", "diffusion", "noise", "method", *settings))
            given |= {"estimator": Path(outside.path).stem, "estimator_sha256": outside.sha256[:16]}
        given |= {"estimator_options": self.options or None} if outside else self.options
        own |= {name: value for name, value in given.items() if value is not None} | self.limits
        if table := self.table:
            own |= {"data": table.name, "data_sha256": table.sha256} | _READING | table.options
        if self.modules:
            own["modules"] = [f"{Path(module.path).name}@{module.sha256[:16]}" for module in self.modules]
        return {name: _typed(value) for name, value in own.items()}

    @cached_property
    def key(self) -> str:
        """A file counts by its content, and not by its name."""
        content = {name: value for name, value in self.config.items() if name not in ("data", "estimator", *LIMITS)}
        return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]

    @cached_property
    def cost(self) -> float:
        """Rough seconds on one core. It orders the trials, and the time remaining rescales it by those that finish."""
        method, points = self.method, self.n * self.dim
        if method.likelihood:
            return 1 + 2e-4 * points * self.times / (5 if method.pairs else 1)
        if method.start == "previous" and method.loss != "features":
            return 1e-5 * method.steps * method.batch * self.times
        if method.optimiser == "gauss-newton" and self.sde.processes:
            return self.times * (0.3 + 0.3 * self.dim)
        if method.optimiser == "gauss-newton":
            shared = self.drift == "cubic" and method.start != "learned"  # Its coordinates share their simulations.
            sketches = self.dim / 2 if shared else self.dim**2 / 4
            return (1 + sketches + 4e-7 * points * method.paths) * (8 if method.start == "learned" else 1)
        network = 2e-3 * method.depth * method.width * (1 + method.width / 64) * self.drift.startswith("neural")
        per_point = 0.8 / (method.step or 0.1) * (0.3 + 0.1 * self.dim + 7.5 * network)
        if method.loss.startswith("wgan"):
            per_point += method.critic_steps * (per_point / 3 + 1.5e-3 * method.depth * method.critic_width**2)
        elif method.loss != "features":
            per_point += 0.03 * method.projections if method.loss == "sliced" else 0.12 * method.batch
        return 1e-6 * (points + method.steps * (2000 + method.batch * per_point))

    def exceeded(self, seconds: float, peak: float) -> str:
        """The limit that so many seconds or GiB are over, as an error, if there is one."""
        if peak > (most := self.limits.get("memory_limit", math.inf)):
            return f"MemoryError: It ran out of memory, at a peak of {peak:.2f} GiB. Its memory_limit is {most:g}."
        if seconds > (most := self.limits.get("timeout_seconds", math.inf)):
            return f"TimeoutError: It was ended after {seconds:.0f} s. Its timeout_seconds is {most:g}."
        return ""

    def to_json(self) -> bytes:
        return json.dumps(asdict(self), indent=1).encode()

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        own = json.loads(text)
        if (table := own["table"]) and "options" not in table:  # Format 1.
            table["options"] = {name: x for name, usual in _READING.items() if (x := table[name]) != usual}
        own["table"] = table and Table(table["path"], table["options"], table["sha256"])
        own |= {"method": snapsde.Method(**own["method"]), "outside": own.get("outside") and Module(**own["outside"])}
        own |= {"init": tuple(map(tuple, own["init"])), "modules": tuple(Module(**each) for each in own["modules"])}
        if own.get("auto") is not None:
            own["auto"] = tuple((name, getattr(own["method"], name)) for name, _ in own["auto"])
        return cls(**own)


def _typed(value: Any, between: str = ",") -> Any:
    """As on the command line.

    >>> _typed({"a": [0, None], "b": 2.0})
    'a=0:,b=2.0'
    """
    if isinstance(value, dict):
        return ",".join(f"{name}={_typed(own, ':')}" for name, own in value.items())
    return between.join("" if own is None else str(own) for own in value) if isinstance(value, list | tuple) else value


@dataclass(frozen=True)
class Outcome:
    """`files` are the fit's folder and the curves, so that they reach the driver without a shared disk."""

    scores: dict[str, float]
    converged: bool
    seconds: float
    files: dict[str, bytes]


@dataclass(frozen=True)
class Bench:
    """What a trial is lent. None of it changes its numbers.

    `cache` is a folder for generated data. `judge(ninths, so_far)` is called at each rung of a trial that
    may be stopped early, and raises to stop it.
    """

    cache: Path | None = None
    kit: Kit = field(default_factory=Kit)
    report: Callable[[Point], None] = lambda point: None
    judge: Callable[[int, Outcome], None] = lambda ninths, so_far: None
    keeper: Checkpoint | None = None
