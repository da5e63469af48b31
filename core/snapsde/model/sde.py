"""The model as a user describes it."""

import math
import re
from dataclasses import dataclass, replace
from difflib import get_close_matches

import torch

from snapsde.errors import InputError, unknown
from snapsde.model import syntax
from snapsde.model.dynamics import MAX_PARAMETERS, Dynamics
from snapsde.model.formula import Formulas
from snapsde.model.frame import Frame
from snapsde.model.gradient import force
from snapsde.model.module import UserModule
from snapsde.model.network import Architecture, NoiseNetwork, Perceptron, PotentialNetwork, TimedNetwork
from snapsde.model.noise import Diagonal, Triangular
from snapsde.model.polynomial import Cubic, Polynomial
from snapsde.model.term import Term

NETWORKS = ("neural", "neural-time", "neural-potential")
DRIFTS = ("neural", "linear", "cubic", "poly:K", "potential:FORMULA", "neural-time", "neural-potential")
DIFFUSIONS = ("diagonal", "scalar", "bidiagonal", "full", "neural")
MAX_DEGREE = 12
MISTYPED = 0.8
"""A word that is this like a kind of term was meant as that, and not as a constant."""

_POTENTIAL = "potential:"
_KEYWORD = re.compile(r"(neural.*|(bi)?diagonal|scalar|full|linear|cubic|quadratic|poly.*|potential.*)", re.IGNORECASE)
"""Words that can only be meant as a kind of term. Read as a formula, each would be a constant with an odd name."""


@dataclass(frozen=True)
class SDE:
    """dX = f(X, t) dt + G(X, t) dB, in Itô's sense.

    `drift` is formulas split by `;`, `linear`, `cubic`, `poly:K`, `potential:FORMULA`, `neural`, `neural-time`,
    `neural-potential` or a module. `diffusion` is formulas for G's diagonal, a matrix of formulas, `scalar`,
    `diagonal`, `bidiagonal`, `full`, `neural` or a module. With `noise="levy:1.5"`, B is symmetric and 1.5-stable.

    `measurement_noise` is the standard deviation of each measured coordinate: a number, a name to learn, or formulas.
    `window` is where measured positions can be seen, as in "x1 < 0.5", or a window for each snapshot, split by `;`.

    >>> SDE(drift="a*x - b*x^3", diffusion="s").parametric
    True
    """

    drift: str | torch.nn.Module = "neural"
    diffusion: str | torch.nn.Module = "diagonal"
    noise: str = "brownian"
    measurement_noise: str | float | None = None
    window: str | None = None

    def __post_init__(self) -> None:
        _alpha(self.noise)
        object.__setattr__(self, "measurement_noise", _level(self.measurement_noise))
        if self.window is not None and not isinstance(self.window, str):
            raise InputError(f"The window must be text, as in 'x1 < 0.5', not {self.window!r}.")
        for role, spec, kinds in (("drift", self.drift, DRIFTS), ("diffusion", self.diffusion, DIFFUSIONS)):
            if not isinstance(spec, str | torch.nn.Module):
                raise InputError(f"The {role} must be text or a torch.nn.Module, not {spec!r}.")
            if not isinstance(spec, str) or (spec in kinds and ":" not in spec) or (role == "drift" and _degree(spec)):
                continue
            if role == "drift" and spec.startswith(_POTENTIAL):
                spec = spec.removeprefix(_POTENTIAL)
            elif (_KEYWORD.fullmatch(spec.strip()) and not re.search(r"^\w+\s*[*/+;]", spec)) or (
                spec.isalpha() and get_close_matches(spec, kinds, cutoff=MISTYPED)
            ):
                raise unknown(role, spec, kinds)
            syntax.parse(spec)

    @property
    def parametric(self) -> bool:
        """Whether every unknown is a named parameter, with no network."""
        return all(isinstance(spec, str) and spec not in NETWORKS for spec in (self.drift, self.diffusion))

    @property
    def distorted(self) -> bool:
        """Whether a snapshot differs from the population, so that particles cannot start from it."""
        return self.measurement_noise is not None or self.window is not None

    def unknowns(self, columns: tuple[str, ...], architecture: Architecture) -> int:
        """How many numbers there are to learn. It refuses formulas that do not suit the columns."""
        return self.build(Frame.identity(columns, torch.device("cpu")), architecture).size

    def build(self, frame: Frame, architecture: Architecture) -> Dynamics:
        frame = replace(frame, alpha=_alpha(self.noise))
        level = self.measurement_noise
        blur = None if level is None else Formulas(str(level), frame, "measurement noise")
        return Dynamics(frame, self._drift(frame, architecture), self._diffusion(frame, architecture), blur)

    def _drift(self, frame: Frame, architecture: Architecture) -> Term:
        if not isinstance(self.drift, str):
            return UserModule(self.drift, frame, noise=False)
        if self.drift == "neural":
            return Perceptron(frame.dim, architecture)
        if self.drift == "neural-time":
            return TimedNetwork(frame.dim, architecture)
        if self.drift == "neural-potential":
            return PotentialNetwork(frame, architecture)
        if self.drift.startswith(_POTENTIAL):
            return Formulas(force(self.drift.removeprefix(_POTENTIAL), frame.columns), frame, "drift")
        if self.drift == "cubic":
            return Cubic(frame, first=-0.5 if architecture.published and frame.dim > 1 else 0.0)
        if degree := _degree(self.drift):
            if (size := frame.dim * math.comb(frame.dim + degree, degree)) > MAX_PARAMETERS:
                raise InputError(
                    f"{self.drift} in {frame.dim}D has {size:,} coefficients and the limit is {MAX_PARAMETERS:,}."
                )
            return Polynomial(frame, degree)
        return Formulas(self.drift, frame, "drift")

    def _diffusion(self, frame: Frame, architecture: Architecture) -> Term:
        if not isinstance(self.diffusion, str):
            return UserModule(self.diffusion, frame, noise=True)
        if self.diffusion == "neural":
            return NoiseNetwork(frame.dim, architecture)
        if self.diffusion in ("bidiagonal", "full"):
            return Triangular(frame, frame.dim if self.diffusion == "full" else 1, architecture.published)
        if self.diffusion in DIFFUSIONS:
            return Diagonal(frame, shared=self.diffusion == "scalar", softplus=architecture.published)
        return Formulas(self.diffusion, frame, "diffusion")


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
    return 1 if spec == "linear" else None
