"""A method is a named choice of four parts and their settings. Any field can be replaced."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real

from snapsde.errors import InputError, unknown, whole
from snapsde.model.network import ACTIVATIONS, Architecture
from snapsde.model.schemes import TRANSITIONS

METHODS = ("moments", "sliced")
BUDGETS = ("quick", "standard", "paper")

_CHOICES = {
    "start": ("first", "learned"),
    "loss": ("features", "sliced"),
    "transition": TRANSITIONS,
    "optimiser": ("gauss-newton", "adam"),
    "schedule": ("one-cycle", "constant"),
    "activation": tuple(ACTIVATIONS),
}
_LIMITS = {
    "steps": (1, 1e8),
    "order": (2, 12),
    "paths": (1, 1e4),
    "batch": (4, 1e7),
    "projections": (1, 1e5),
    "width": (1, 4096),
    "depth": (1, 64),
}


@dataclass(frozen=True)
class Method:
    """How to fit. docs/methods.md describes each field."""

    name: str
    start: str = "first"
    loss: str = "features"
    transition: str = "platen"
    optimiser: str = "gauss-newton"
    steps: int = 200
    step: float | None = None
    order: int = 6
    paths: int = 8
    batch: int = 1000
    learning_rate: float = 0.01
    schedule: str = "one-cycle"
    projections: int = 16
    simplicity: float = 0.0
    width: int = 32
    depth: int = 2
    activation: str = "silu"
    published: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise unknown(name, getattr(self, name), choices)
        for name, (least, most) in _LIMITS.items():
            object.__setattr__(self, name, whole(name, getattr(self, name), least, most))
        for name in ("learning_rate", "simplicity") + ("step",) * (self.step is not None):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 <= float(value) < math.inf or (value == 0 and name != "simplicity"):
                raise InputError(f"{name} must be a positive number, not {value!r}.")
            object.__setattr__(self, name, float(value))
        if not isinstance(self.published, bool):
            raise InputError(f"published must be true or false, not {self.published!r}.")
        if self.optimiser == "gauss-newton" and (self.loss, self.start) != ("features", "first"):
            raise InputError("Gauss-Newton needs loss=features and start=first. Use optimiser=adam for the others.")

    def check(self, parametric: bool) -> None:
        """Refuses a kind of model that this method cannot fit."""
        if self.optimiser == "gauss-newton" and not parametric:
            raise InputError("A network has too many weights for Gauss-Newton. Use optimiser=adam.")

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.width, self.depth, self.activation, self.published)


SETTINGS = tuple(field.name for field in fields(Method) if field.name != "name")

_SLICED = Method("sliced", start="learned", loss="sliced", optimiser="adam")
_AS_PUBLISHED = replace(
    _SLICED,
    transition="euler",
    step=0.01,
    steps=200_000,
    batch=1000,
    projections=1000,
    learning_rate=1e-4,
    schedule="constant",
    width=128,
    depth=3,
    activation="tanh",
    published=True,
)


def preset(name: str, parametric: bool, budget: str = "standard", points: float = 1e5) -> Method:
    """The settings of method `name` for a model with named parameters only, or for one with a network.

    `points` is the size of a snapshot. More data repay more training, up to 10⁷ points.
    """
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    if budget not in BUDGETS:
        raise unknown("budget", budget, BUDGETS)
    if name == "sliced" and budget == "paper":
        return _AS_PUBLISHED
    if name == "moments" and parametric:
        return Method("moments")
    more = (min(max(points, 1e4), 1e7) / 1e5) ** 0.15
    if name == "sliced":
        method, steps = replace(_SLICED, projections=8, learning_rate=0.03), 2000 * more
    else:
        method, steps = Method("moments", optimiser="adam", learning_rate=0.03, simplicity=2), 1500 * max(more, 1) ** 2
        method = replace(
            method, order=6 + 2 * (points >= 5e5) + 2 * (points >= 5e6)
        )  # Only much data resolve the tails.
    if budget == "quick":
        return replace(method, steps=300, batch=1024)
    return replace(method, steps=int(round(steps, -1)) * (10 if budget == "paper" else 1), batch=128 * round(16 * more))
