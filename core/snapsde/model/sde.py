"""The model as a user describes it."""

import ast
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Any

import torch

from snapsde.data.frame import Frame
from snapsde.errors import InputError, own_class, unknown
from snapsde.model import naming, syntax
from snapsde.model.basis import Basis
from snapsde.model.dynamics import MAX_PARAMETERS, Dynamics
from snapsde.model.formula import Formulas
from snapsde.model.module import UserModule
from snapsde.model.network import Architecture, NoiseNetwork, Perceptron, PotentialNetwork, TimedNetwork
from snapsde.model.noise import Diagonal, Triangular
from snapsde.model.observation import MeasurementNoise, Observation
from snapsde.model.polynomial import Cubic, Polynomial
from snapsde.model.process import MOST_DIMENSIONS, DriftProcess, GrowthProcess, PotentialProcess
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
        "diagonal": lambda frame, shape: Diagonal(frame, shared=False, softplus=shape.published),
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
    r"(gp|gp-[a-z]{3,}|gaussian.process|neural.*|(bi)?diagonal|scalar|full|linear|cubic|quadratic|poly.*|potential.*)",
    re.IGNORECASE,
)
"""Words that can only be meant as a kind of term. Read as a formula, each would be a constant with an odd name."""


@dataclass(frozen=True)
class SDE:
    """dX = f(X, t) dt + G(X, t) dB, in Itô's sense.

    `drift` is `gp`, `gp-potential`, formulas split by `;`, `linear`, `cubic`, `poly:K`, `potential:FORMULA`, `neural`,
    `neural-time`, `neural-potential` or a module. A formula may be `gp`, or begin with `gp +` or `gp -`. `diffusion` is
    formulas for G's diagonal, a matrix of formulas, `scalar`, `diagonal`, `bidiagonal`, `full`, `neural` or a module.
    With `noise="levy:1.5"`, B is symmetric and 1.5-stable. `growth` is the net rate of birth less death: `auto`,
    `none`, `gp` or a formula. By default it is `auto` beside a Gaussian process, and otherwise `none`.

    `measurement_noise` is the standard deviation of each measured coordinate: a number, a name to learn, or formulas.
    `window` is where measured positions can be seen, as in "x1 < 0.5", or a window for each snapshot, split by `;`.
    Before those two, particles pass through any `observation` of your own. That, and a `Term` of your own, is given
    as its class, or as "module:Class".

    >>> SDE(drift="a*x - b*x^3", diffusion="s").parametric
    True
    """

    drift: Any = "gp"
    diffusion: Any = "diagonal"
    noise: str = "brownian"
    measurement_noise: str | float | None = None
    window: str | None = None
    observation: Any = None
    growth: str | float | None = None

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
        _check(self.diffusion, "diffusion", [*_KINDS["diffusion"]])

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
        """Whether the drift or the growth is a Gaussian process."""
        return self.flexible or self.grows in ("auto", "gp")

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

    def outline(self, columns: tuple[str, ...], times: Sequence[float]) -> Dynamics:
        """In the data's own units, to see what it holds. It refuses formulas that do not suit the columns."""
        return self.build(Frame.identity(columns, torch.device("cpu")), Architecture(), times)

    def build(
        self, frame: Frame, architecture: Architecture, times: Sequence[float] = (), basis: Basis | None = None
    ) -> Dynamics:
        """A window needs the snapshots' `times`, and a Gaussian process a `basis` that suits them."""
        frame, observations = replace(frame, alpha=_alpha(self.noise)), list[Observation]()
        if self.observation is not None:
            observations.append(own_class(self.observation, Observation)(frame))
        if self.measurement_noise is not None:
            observations.append(MeasurementNoise(str(self.measurement_noise), frame))
        if self.window is not None:
            observations.append(Window(self.window, frame, times))
        mean: Term | None = None
        growth: Term | None = None
        if self.processes and frame.dim > MOST_DIMENSIONS:
            raise InputError(
                f"A Gaussian process takes at most {MOST_DIMENSIONS} coordinates, and there are {frame.dim}. Reduce "
                "them with --pca, or give another --drift."
            )
        if self.flexible:
            drift, mean = _process(self.drift, frame, basis := basis or Basis.plain(frame.dim))
        else:
            drift = _term(self.drift, "drift", frame, architecture)
        if self.grows in ("auto", "gp"):
            growth = GrowthProcess(frame, basis or Basis.plain(frame.dim))
        elif self.grows != "none":
            growth = _term(self.grows, "growth", frame, architecture)
        diffusion = _term(self.diffusion, "diffusion", frame, architecture)
        return Dynamics(frame, drift, diffusion, observations, mean=mean, growth=growth)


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
    return Formulas(
        force(spec.removeprefix(_POTENTIAL), frame.columns) if spec.startswith(_POTENTIAL) else spec, frame, role
    )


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
