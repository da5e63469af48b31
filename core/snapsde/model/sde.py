"""The model as a user describes it."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import torch

from snapsde.data.conditions import Conditions
from snapsde.data.frame import Frame, Ranges
from snapsde.errors import InputError, own_class, unknown
from snapsde.model import naming, specs, syntax
from snapsde.model.basis import Basis
from snapsde.model.dynamics import MAX_PARAMETERS, Dynamics
from snapsde.model.formula import Formulas
from snapsde.model.hidden import extended, start_terms
from snapsde.model.inputs import Inputs
from snapsde.model.module import UserModule
from snapsde.model.network import Architecture, NoiseNetwork, Perceptron, PotentialNetwork, TimedNetwork
from snapsde.model.noise import Diagonal, ShotNoise, Triangular
from snapsde.model.observation import MeasurementNoise, Observation, PoissonCounts
from snapsde.model.pairs import PairFormula, PairProcess
from snapsde.model.polynomial import Cubic, Polynomial
from snapsde.model.process import MOST_DIMENSIONS, DriftProcess, GrowthProcess, PotentialProcess
from snapsde.model.reactions import Reactions
from snapsde.model.symbolic import force
from snapsde.model.term import Term
from snapsde.model.window import Window

Kinds = dict[str, Callable[[Frame, Architecture], Term]]
_NETWORKS: Kinds = {
    "neural": lambda frame, shape: Perceptron(frame.dim, shape),
    "neural-time": lambda frame, shape: TimedNetwork(frame.dim, shape),
    "neural-potential": PotentialNetwork,
}
_KINDS: dict[str, Kinds] = {
    "drift": {
        **_NETWORKS,
        "linear": lambda frame, shape: _polynomial(frame, 1),
        "cubic": lambda frame, shape: Cubic(frame, first=-0.5 if shape.published and frame.dim > 1 else 0.0),
    },
    "diffusion": {
        **dict.fromkeys(
            ("auto", "diagonal"),
            lambda frame, shape: (
                ShotNoise(frame) if frame.counts and not shape.published else Diagonal(frame, False, shape.published)
            ),
        ),
        "scalar": lambda frame, shape: Diagonal(frame, shared=True, softplus=shape.published),
        "bidiagonal": lambda frame, shape: Triangular(frame, 1, shape.published),
        "full": lambda frame, shape: Triangular(frame, frame.dim, shape.published),
        "neural": lambda frame, shape: NoiseNetwork(frame.dim, shape),
    },
}
_PROCESSES = ("gp", "gp-potential")
_GROWTHS = ("auto", "none", "gp")
MAX_DEGREE = 12
MISTYPED = 0.8
"""A word that is this like a kind of term was meant as that, and not as a constant."""

_POTENTIAL = "potential:"
_CLASS = re.compile(r"(?!poly:|potential:)[\w.]+:\w+")
_KEYWORD = re.compile(
    r"(gp|gp-[a-z]{3,}|gaussian.process|neural.*|(bi)?diagonal|scalar|full|linear|cubic|quadratic|reactions?|poly.*|potential.*)",
    re.IGNORECASE,
)
"""Words that can only be meant as a kind of term. Read as a formula, each would be a constant with an odd name."""


@dataclass(frozen=True)
class SDE:
    """dX = f(X, t) dt + G(X, t) dB, in Itô's sense.

    `drift` is `gp`, `gp-potential`, formulas split by `;`, `linear`, `cubic`, `poly:K`, `potential:FORMULA`, `neural`,
    `neural-time`, `neural-potential` or a module. A formula may be `gp`, or begin with `gp +` or `gp -`. `diffusion` is
    formulas for G's diagonal, a matrix of formulas, `scalar`, `diagonal`, `bidiagonal`, `full`, `neural` or a module;
    or `reactions`, the noise of the reactions that the drift's terms stand for. `auto` is `diagonal`, unless the
    drift is a Gaussian process and the evidence is for `full`.
    With `noise="levy:1.5"`, B is symmetric and 1.5-stable. `growth` is the net rate of birth less death: `auto`,
    `none`, `gp` or a formula. By default it is `auto` beside a Gaussian process, and otherwise `none`.

    `measurement_noise` is the standard deviation of each measured coordinate: a number, a name to learn, or formulas.
    `window` is where measured positions can be seen, as in "x1 < 0.5", or a window for each snapshot, split by `;`.
    Before those two, particles pass through any `observation` of your own. That, and a `Term` of your own, is given
    as its class, or as "module:Class".

    With `sparse`, a polynomial drift keeps only the terms that the data need.

    docs/experiments.md describes the rest, each of which is as on the command line, or a mapping or a list.

    >>> SDE(drift="a*x - b*x^3", diffusion="s").parametric
    True
    """

    drift: Any = "gp"
    diffusion: Any = "auto"
    noise: str = "brownian"
    measurement_noise: str | float | None = None
    window: str | None = None
    observation: Any = None
    growth: str | float | None = None
    vary: Any = ()
    hidden: Any = ()
    walls: Any = ()
    periodic: Any = ()
    pair_potential: str | None = None
    counts: Any = "auto"
    sparse: bool = False

    def __post_init__(self) -> None:
        _alpha(self.noise)
        object.__setattr__(self, "measurement_noise", _level(self.measurement_noise))
        if self.window is not None and not isinstance(self.window, str):
            raise InputError(f"The window must be text, as in 'x1 < 0.5', not {self.window!r}.")
        for role, base in (("drift", Term), ("diffusion", Term), ("growth", Term), ("observation", Observation)):
            if isinstance(spec := getattr(self, role), type) and issubclass(spec, base):
                object.__setattr__(self, role, name := f"{spec.__module__}:{spec.__name__}")
                if spec.__qualname__ != spec.__name__ or own_class(name, base) is not spec:
                    raise InputError(f"Define {spec.__name__} at the top of its module, where a saved fit can find it.")
        if self.observation is not None and not _CLASS.fullmatch(str(self.observation)):
            raise InputError(
                f"The observation must be an Observation's class or module:Class, not {self.observation!r}."
            )
        if self.drift not in _PROCESSES:
            _check(self.drift, "drift", [*_PROCESSES, *_KINDS["drift"], "poly:K", "potential:FORMULA"])
        object.__setattr__(self, "growth", _rate(self.growth))
        if self.diffusion == "auto" and not self.flexible:
            object.__setattr__(self, "diffusion", "diagonal")
        if self.diffusion != "reactions":
            _check(self.diffusion, "diffusion", [*_KINDS["diffusion"], "reactions"])
        elif not self.written:
            raise InputError("The diffusion reactions takes its reactions from the drift, which must be formulas.")
        if self.pair_potential not in (None, "gp") and [*map(len, syntax.parse(str(self.pair_potential)))] != [1]:
            raise InputError("A pair potential is one formula of the distance r, as in 'A*exp(-(r/w)^2)', or gp.")
        counts = (
            {None: "auto", "none": (), False: ()}.get(self.counts, self.counts) if _plain(self.counts) else self.counts
        )
        lists = {
            "vary": specs.names(self.vary, "vary"),
            "hidden": specs.hidden(self.hidden),
            "walls": specs.ranges(self.walls, "walls", closed=False),
            "periodic": specs.ranges(self.periodic, "periodic", closed=True),
            "counts": counts if counts == "auto" else specs.names(counts, "counts"),
        }
        for name, value in lists.items():
            object.__setattr__(self, name, value)
        if self.sparse not in (True, False, None):
            raise InputError(f"sparse must be true or false, not {self.sparse!r}.")
        object.__setattr__(self, "sparse", bool(self.sparse))
        polynomial = not self.neural and (self.drift in ("linear", "cubic") or _degree(self.drift))
        if self.sparse and not (polynomial and self.parametric):
            raise InputError("--sparse needs --drift linear, cubic or poly:K, with no network and no gp beside it.")
        if self.hidden and not (self.written or self.classes or (self.flexible and self.drift not in _PROCESSES)):
            raise InputError(
                "Only a formula can say what a hidden coordinate does. Give one for each coordinate, as in --drift "
                "'v; gp - g*v' --hidden v."
            )

    @property
    def options(self) -> dict[str, Any]:
        """Its fields as they would be typed. A list that is as by default is None."""
        found = {
            name: specs.text(value) or None if isinstance(value, tuple) else value for name, value in vars(self).items()
        }
        return found | {"counts": None if self.counts == "auto" else found["counts"] or "none"}

    @property
    def written(self) -> bool:
        """Whether the drift is formulas alone."""
        return not (self.neural or self.flexible or self.drift in _KINDS["drift"] or ":" in self.drift)

    @property
    def named_diffusion(self) -> bool:
        """Whether the diffusion is a built-in kind, or a module."""
        return not isinstance(self.diffusion, str) or self.diffusion in _KINDS["diffusion"]

    @property
    def poisson(self) -> bool:
        return self.measurement_noise == "poisson"

    @property
    def neural(self) -> bool:
        """Whether the drift is a network."""
        return not isinstance(self.drift, str) or self.drift in _NETWORKS

    @property
    def networks(self) -> bool:
        """Whether the drift or the diffusion is one."""
        return self.neural or not isinstance(self.diffusion, str) or self.diffusion in _NETWORKS

    @property
    def flexible(self) -> bool:
        """Whether the drift is a Gaussian process, in some coordinate at least."""
        if self.neural or self.drift in _KINDS["drift"] or ":" in self.drift:
            return False
        return self.drift in _PROCESSES or any("gp" in syntax.names(tree) for tree in syntax.trees(self.drift))

    @property
    def grows(self) -> str:
        """`growth`, with its default filled in."""
        return str(self.growth or ("auto" if self.flexible else "none"))

    @property
    def processes(self) -> bool:
        """Whether the drift, the growth or the pair potential is a Gaussian process."""
        return self.flexible or self.grows in ("auto", "gp") or self.pair_potential == "gp"

    @property
    def parametric(self) -> bool:
        """Whether every unknown is a named parameter."""
        return not (self.networks or self.processes)

    @property
    def jumps(self) -> bool:
        return _alpha(self.noise) < 2

    @property
    def distorted(self) -> bool:
        """Whether a snapshot differs from the population, so that particles cannot start from it."""
        return (self.measurement_noise, self.window, self.observation) != (None, None, None)

    @property
    def classes(self) -> list[str]:
        """The user's own that it names."""
        specs = self.drift, self.diffusion, self.observation, self.growth
        return [spec for spec in specs if isinstance(spec, str) and _CLASS.fullmatch(spec)]

    def settled(self, fitted: Dynamics) -> "SDE":
        """With the diffusion that a fit chose, in place of `auto`."""
        chosen = "full" if fitted.diffusion.matrix else "diagonal"
        return replace(self, diffusion=chosen) if self.diffusion == "auto" else self

    def outline(
        self, columns: tuple[str, ...], times: Sequence[float], conditions: Conditions | None = None
    ) -> Dynamics:
        """In the data's own units, to see what it holds. It refuses formulas that do not suit the columns."""
        frame = Frame.identity(columns, torch.device("cpu"))
        if conditions is None:  # Any that a formula names then pass for parameters.
            return replace(self, vary=()).build(frame, Architecture(), times)
        return self.build(replace(frame, conditions=conditions), Architecture(), times)

    def framed(self, frame: Frame, sizes: Sequence[float] = ()) -> Frame:
        """With this model's noise, domain and hidden coordinates, which may have known `sizes`."""
        frame = extended(frame, self.hidden, sizes)
        walls, periodic = (_placed(own, frame.columns) for own in (self.walls, self.periodic))
        for name in {name for name, _, _ in walls} & {name for name, _, _ in periodic}:
            raise InputError(f"{name} cannot both wrap round and have walls.")
        return replace(frame, alpha=_alpha(self.noise), vary=self.vary, walls=walls, periodic=periodic)

    def build(
        self, frame: Frame, architecture: Architecture, times: Sequence[float] = (), basis: Basis | None = None
    ) -> Dynamics:
        """A window needs the snapshots' `times`, and a Gaussian process a `basis` that suits them."""
        frame, observations = self.framed(frame), list[Observation]()
        if self.observation is not None:
            observations.append(own_class(self.observation, Observation)(frame.visible))
        if self.poisson:
            observations.append(PoissonCounts(frame.visible))
        elif self.measurement_noise is not None:
            observations.append(MeasurementNoise(str(self.measurement_noise), frame.visible))
        if self.window is not None:
            observations.append(Window(self.window, frame.visible, times))
        mean: Term | None = None
        growth: Term | None = None
        pair: Term | None = None
        inputs = Inputs(frame).dim
        if self.processes and inputs > MOST_DIMENSIONS:
            raise InputError(
                f"A Gaussian process takes at most {MOST_DIMENSIONS} coordinates, and there are {inputs}. Reduce "
                "them with --pca, or give another --drift."
            )
        basis = basis or (Basis.plain(inputs) if self.processes else None)
        if basis and self.flexible:
            drift, mean = _process(self.drift, frame, basis)
        else:
            drift = _term(self.drift, "drift", frame, architecture)
        if basis and self.grows in ("auto", "gp"):
            growth = GrowthProcess(frame, basis)
        elif self.grows != "none":
            growth = _term(self.grows, "growth", frame, architecture)
        if self.pair_potential is not None:
            pair = (
                PairProcess(frame, basis)
                if basis and self.pair_potential == "gp"
                else PairFormula(str(self.pair_potential), frame)
            )
        reactions = self.diffusion == "reactions"
        diffusion = (
            Reactions(self.drift, frame) if reactions else _term(self.diffusion, "diffusion", frame, architecture)
        )
        taken = [name for term in (drift, diffusion, mean, growth, pair) if term for name in term.names]
        opening = start_terms(frame, self.hidden, taken) if self.hidden else ()
        dynamics = Dynamics(frame, drift, diffusion, observations, mean, growth, pair, opening)
        _check_varied(dynamics)
        return dynamics


def _plain(spec: object) -> bool:
    return spec is None or isinstance(spec, str | bool)


def _placed(ranges: Ranges, columns: tuple[str, ...]) -> Ranges:
    """With each name as the coordinate has it."""
    known = {column.casefold(): column for column in columns} | {column: column for column in columns}
    for name in (name for name, _, _ in ranges if name not in known and name.casefold() not in known):
        raise unknown("coordinate", name, columns)
    return tuple((known.get(name) or known[name.casefold()], low, high) for name, low, high in ranges)


def _check_varied(dynamics: Dynamics) -> None:
    frame = dynamics.frame
    if frame.vary and len(frame.conditions.followed) < 2:
        raise InputError("--vary gives a parameter a value in each condition. Name their column with --condition.")
    for name in (name for name in frame.vary if name not in dynamics.copies):
        if name in dynamics.names:
            raise InputError(
                f"{name} belongs to a built-in term. Only a formula's parameter or a noise level can vary."
            )
        raise unknown("parameter to vary", name, dynamics.copies)


def _process(spec: str, frame: Frame, basis: Basis) -> tuple[Term, Term | None]:
    """A Gaussian process, and any formulas that add to it."""
    if spec in _PROCESSES:
        return PotentialProcess(frame, basis) if spec != "gp" else DriftProcess(frame, basis, range(frame.dim)), None
    if "gp" in frame.columns:
        raise InputError("In a drift, gp stands for a Gaussian process. Rename the column of that name.")
    rows, rests = list[int](), []
    for i, tree in enumerate(syntax.trees(spec)):
        first = tree
        while isinstance(first, ast.BinOp) and isinstance(first.op, ast.Add | ast.Sub):
            first = first.left
        if isinstance(first, ast.Name) and first.id == "gp":
            first.id, rows = "0", [*rows, i]
        if "gp" in syntax.names(tree):
            raise InputError("gp must be a whole formula, or its first term, as in 'y; gp - k*y'.")
        rests.append(naming.requoted(ast.unparse(tree)).removeprefix("0 + ").replace("0 - ", "-", i in rows))
    mean = Formulas("; ".join(rests), frame, "drift")
    return DriftProcess(frame, basis, rows), mean


def _rate(spec: object) -> str | None:
    """A growth rate as text, once it is known to be one."""
    if spec is None or spec in _GROWTHS:
        return spec
    if isinstance(spec, bool) or not isinstance(spec, str | int | float):
        raise InputError(f"The growth must be auto, none, gp or a formula, not {spec!r}.")
    if (text := str(spec).strip()).lower() in (*_GROWTHS, "true", "false", "yes", "no", "on", "off"):
        raise unknown("growth", spec, [*_GROWTHS, "FORMULA"])
    _check(text, "growth", [*_GROWTHS])
    if not _CLASS.fullmatch(text) and any("gp" in syntax.names(tree) for tree in syntax.trees(text)):
        raise InputError("The growth is gp or a formula, and not both. For a rough guess, use --growth-prior.")
    return text


def _check(spec: object, role: str, kinds: list[str]) -> None:
    if not isinstance(spec, str | torch.nn.Module):
        raise InputError(f"The {role} must be text, a torch.nn.Module or a Term's class, not {spec!r}.")
    if (
        not isinstance(spec, str)
        or spec in _KINDS.get(role, ())
        or _CLASS.fullmatch(spec)
        or (role == "drift" and _degree(spec))
    ):
        return
    if role == "drift" and spec.startswith(_POTENTIAL):
        spec = spec.removeprefix(_POTENTIAL)
    elif (_KEYWORD.fullmatch(spec.strip()) and not re.search(r"^\w+\s*[*/+;]", spec)) or (
        spec.isalpha() and get_close_matches(spec, kinds, cutoff=MISTYPED)
    ):
        raise unknown(role, spec, kinds)
    syntax.parse(spec)


def _term(spec: str | torch.nn.Module, role: str, frame: Frame, architecture: Architecture) -> Term:
    if not isinstance(spec, str):
        return UserModule(spec, frame, role)
    if spec in _KINDS.get(role, ()):
        return _KINDS[role][spec](frame, architecture)
    if _CLASS.fullmatch(spec):
        if (term := own_class(spec, Term)(frame, role)).size > len(term.names):
            raise InputError(f"{term.label} has weights with no names. Name them, or give a torch.nn.Module.")
        return term
    if degree := _degree(spec):
        return _polynomial(frame, degree)
    if spec.startswith(_POTENTIAL):
        spec = force(spec.removeprefix(_POTENTIAL), frame.columns, frame.conditions.names)
    return Formulas(spec, frame, role)


def _polynomial(frame: Frame, degree: int) -> Term:
    if (size := frame.dim * math.comb(frame.dim + degree, degree)) > MAX_PARAMETERS:
        raise InputError(
            f"poly:{degree} in {frame.dim}D has {size:,} coefficients and the limit is {MAX_PARAMETERS:,}."
        )
    return Polynomial(frame, degree)


def _alpha(noise: str) -> float:
    if noise == "brownian":
        return 2.0
    if (match := re.fullmatch(r"l[eé]vy: *(\d*\.?\d+)", str(noise))) and 0.5 <= float(match[1]) < 2:
        return float(match[1])
    raise InputError(f"The noise must be 'brownian', or 'levy:ALPHA' with 0.5 <= ALPHA < 2, not {noise!r}.")


def _level(spec: object) -> str | None:
    """A measurement noise as formulas, or None if there is none."""
    if spec is None:
        return None
    if str(spec).strip().lower() == "poisson":
        return "poisson"
    known = [syntax.literal(entry) for row in syntax.parse(str(spec)) for entry in row]
    if any(value is not None and value < 0 for value in known) or str(spec).strip().lower() in ("nan", "inf"):
        raise InputError(f"The measurement noise is a standard deviation, so it cannot be {spec!r}.")
    return None if set(known) == {0} else str(spec)


def _degree(spec: str) -> int | None:
    if spec.startswith("poly:"):
        if spec[5:].strip() not in map(str, range(1, MAX_DEGREE + 1)):
            raise InputError(
                f"In {spec[:80]!r}, the degree must be a whole number from 1 to {MAX_DEGREE}, as in 'poly:2'."
            )
        return int(spec[5:])
    return None
