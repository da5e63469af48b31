"""The model as a user describes it."""

import math
import re
from dataclasses import dataclass

import torch

from snapsde.errors import InputError, unknown
from snapsde.model import syntax
from snapsde.model.dynamics import MAX_PARAMETERS, Dynamics
from snapsde.model.formula import Formulas
from snapsde.model.frame import Frame
from snapsde.model.network import Architecture, Perceptron, UserModule
from snapsde.model.noise import Diagonal
from snapsde.model.polynomial import Cubic, Polynomial
from snapsde.model.term import Term

DRIFTS = ("neural", "linear", "cubic", "poly:K")
DIFFUSIONS = ("diagonal", "scalar")
MAX_DEGREE = 12

_KEYWORD = re.compile(r"(neural.*|(bi)?diagonal|scalar|full|linear|cubic|quadratic|poly.*|potential.*)", re.IGNORECASE)
"""Words that can only be meant as a kind of term. Read as a formula, each would be a constant with an odd name."""


@dataclass(frozen=True)
class SDE:
    """dX = f(X, t) dt + G(X, t) dB, in Itô's sense.

    `drift` is formulas split by `;`, `linear`, `cubic`, `poly:K`, `neural` or a module.
    `diffusion` is formulas for G's diagonal, a matrix of formulas, `scalar`, `diagonal` or a module.

    >>> SDE(drift="a*x - b*x^3", diffusion="s").parametric
    True
    """

    drift: str | torch.nn.Module = "neural"
    diffusion: str | torch.nn.Module = "diagonal"

    def __post_init__(self) -> None:
        for role, spec, kinds in (("drift", self.drift, DRIFTS), ("diffusion", self.diffusion, DIFFUSIONS)):
            if not isinstance(spec, str | torch.nn.Module):
                raise InputError(f"The {role} must be text or a torch.nn.Module, not {spec!r}.")
            if not isinstance(spec, str) or (spec in kinds and spec != "poly:K") or (role == "drift" and _degree(spec)):
                continue
            if _KEYWORD.fullmatch(spec.strip()) and not re.search(r"^\w+\s*[*/+;]", spec):
                raise unknown(role, spec, kinds)
            syntax.parse(spec)

    @property
    def parametric(self) -> bool:
        """Whether every unknown is a named parameter, with no network."""
        return isinstance(self.drift, str) and isinstance(self.diffusion, str) and self.drift != "neural"

    def build(self, frame: Frame, architecture: Architecture) -> Dynamics:
        return Dynamics(frame, self._drift(frame, architecture), self._diffusion(frame, architecture))

    def _drift(self, frame: Frame, architecture: Architecture) -> Term:
        if not isinstance(self.drift, str):
            return UserModule(self.drift, frame, noise=False)
        if self.drift == "neural":
            return Perceptron(frame.dim, architecture)
        if self.drift == "cubic":
            return Cubic(frame, first=-0.5 if architecture.published and frame.dim > 1 else 0.0)
        if degree := _degree(self.drift):
            if (size := frame.dim * math.comb(frame.dim + degree, degree)) > MAX_PARAMETERS:
                raise InputError(
                    f"{self.drift} in {frame.dim}D has {size:,} coefficients and the limit is {MAX_PARAMETERS:,}."
                )
            return Polynomial(frame, degree)
        return Formulas(self.drift, frame, noise=False)

    def _diffusion(self, frame: Frame, architecture: Architecture) -> Term:
        if not isinstance(self.diffusion, str):
            return UserModule(self.diffusion, frame, noise=True)
        if self.diffusion in DIFFUSIONS:
            return Diagonal(frame, shared=self.diffusion == "scalar", softplus=architecture.published)
        return Formulas(self.diffusion, frame, noise=True)


def _degree(spec: str) -> int | None:
    if spec.startswith("poly:"):
        if spec[5:].strip() not in map(str, range(1, MAX_DEGREE + 1)):
            raise InputError(
                f"In {spec[:80]!r}, the degree must be a whole number from 1 to {MAX_DEGREE}, as in 'poly:2'."
            )
        return int(spec[5:])
    return 1 if spec == "linear" else None
