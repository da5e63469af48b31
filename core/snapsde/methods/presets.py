"""A method is a named choice of four parts and their settings. Any field can be replaced."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Self

from snapsde.errors import InputError, unknown, whole
from snapsde.model.network import ACTIVATIONS, Architecture
from snapsde.model.schemes import TRANSITIONS
from snapsde.model.sde import SDE

METHODS = ("moments", "sliced", "wgan", "wgan-conditional", "mmd", "sinkhorn", "wasserstein")
BUDGETS = ("quick", "standard", "paper")
PUBLISHED_STEPS = 200_000

_CHOICES = {
    "start": ("first", "previous", "learned"),
    "loss": ("features", *METHODS[1:]),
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
    "polish": (0, 1e4),
    "critic_steps": (1, 100),
    "critic_width": (1, 4096),
}

_RANGES = {  # Whether zero is allowed, and the upper limit.
    **dict.fromkeys(("step", "bound", "learning_rate", "critic_rate"), (False, math.inf)),
    **dict.fromkeys(("momentum", "memory"), (True, 1)),
    "simplicity": (True, math.inf),
}
_PAIRWISE = ("mmd", "sinkhorn", "wasserstein")
MAX_PAIRWISE_BATCH = 8192
"""Those losses hold a matrix of the batch squared for each snapshot."""


@dataclass(frozen=True)
class Method:
    """How to fit. docs/methods.md describes each field."""

    name: str
    start: str = "first"
    pairs: bool = False
    bound: float | None = None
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
    momentum: float = 0.9
    memory: float = 0.99  # The usual 0.999 remembers the first, huge gradients for most of a short run.
    projections: int = 16
    critic_steps: int = 5
    critic_rate: float = 1e-3
    critic_width: int = 64
    simplicity: float = 0.0
    polish: int = 0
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
        for name, (zero, limit) in _RANGES.items():
            if (value := getattr(self, name)) is None and name in ("step", "bound"):
                continue
            if not isinstance(value, Real) or not 0 <= float(value) < limit or (value == 0 and not zero):
                raise InputError(f"{name} must be a positive number{' below 1' * (limit == 1)}, not {value!r}.")
            object.__setattr__(self, name, float(value))
        for name in ("published", "pairs"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if self.pairs and self.start == "first":
            raise InputError("Matching pairs needs start=previous or start=learned.")
        if self.optimiser == "gauss-newton" and self.loss != "features":
            raise InputError("Gauss-Newton needs loss=features. Use optimiser=adam.")
        if self.loss in _PAIRWISE:
            whole(f"With {self.loss}, batch", self.batch, 4, MAX_PAIRWISE_BATCH)

    def check(self, sde: SDE) -> None:
        """Refuses a kind of model that this method cannot fit."""
        if self.optimiser == "gauss-newton" and not sde.parametric:
            raise InputError("A network has too many weights for Gauss-Newton. Use optimiser=adam.")
        if sde.distorted and self.start != "learned":
            raise InputError("Particles cannot start from a snapshot that is noisy or in a window. Use start=learned.")

    def suited(self, sde: SDE, same: bool, labelled: bool, unseen_start: bool) -> Self:
        """This method for such data. The bound is the paper's for jumps."""
        start = "learned" if sde.distorted or unseen_start else "previous" if same or labelled else self.start
        bound = self.bound or (2.0 if sde.noise != "brownian" else None)
        method = replace(self, start=start, pairs=self.pairs or labelled, bound=bound)
        if sde.drift == "neural-potential" and sde.diffusion != "neural" and self.loss == "features":
            steps = max(self.steps // (2 if sde.window else 5), 1)  # Adam need only shape the hidden layers.
            return replace(method, steps=steps, batch=self.batch // 2, polish=self.steps // 100, paths=2)
        return method

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.width, self.depth, self.activation, self.published)


SETTINGS = tuple(field.name for field in fields(Method) if field.name != "name")

_SLICED = Method("sliced", start="learned", loss="sliced", optimiser="adam")
_AS_PUBLISHED = replace(
    _SLICED,
    transition="euler",
    step=0.01,
    steps=PUBLISHED_STEPS,
    batch=1000,
    projections=1000,
    learning_rate=1e-4,
    schedule="constant",
    memory=0.999,
    critic_rate=1e-4,
    critic_width=128,
    width=128,
    depth=3,
    activation="tanh",
    published=True,
)


def preset(name: str, parametric: bool, budget: str = "standard", points: float = 1e5, dim: int = 2) -> Method:
    """The settings of method `name` for a model with named parameters only, or for one with a network.

    `points` is the size of a snapshot. More data repay more training, up to 10⁷ points.
    """
    if name not in METHODS:
        raise unknown("method", name, METHODS)
    if budget not in BUDGETS:
        raise unknown("budget", budget, BUDGETS)
    if name == "sliced" and budget == "paper":
        return _AS_PUBLISHED
    if name.startswith("wgan") and budget == "paper":
        return replace(_AS_PUBLISHED, name=name, loss=name, momentum=0.5, memory=0.9)
    if name == "moments" and parametric:
        return Method("moments")
    more = (min(max(points, 1e4), 1e7) / 1e5) ** 0.15
    batch, harder = 128 * round(16 * more), (max(dim, 2) / 2) ** 0.2
    if name == "moments":
        order = 6 + 2 * (points >= 5e5) + 2 * (points >= 5e6)  # Only much data resolve the tails.
        method = Method(name, optimiser="adam", order=order, batch=batch, learning_rate=0.03, simplicity=2)
        steps = 1500 * max(more, 1) ** 2
    elif name == "sliced":
        method = replace(_SLICED, batch=batch, projections=max(2 * dim, 8), learning_rate=0.03)
        steps = 2000 * more * harder
    elif name.startswith("wgan"):
        rate = max(0.003, 0.006 / harder**2)  # Any faster, and the equation outruns its critics.
        method = replace(_SLICED, name=name, loss=name, batch=256, learning_rate=rate, momentum=0.5, memory=0.9)
        method, steps = replace(method, critic_steps=2, critic_rate=0.003), 2400 * more * harder
    else:
        size = 384 if name == "sinkhorn" else 256  # Each of its transports has half of them.
        rate = 0.01 if name == "wasserstein" else 0.03
        method, steps = replace(_SLICED, name=name, loss=name, batch=size, learning_rate=rate), 1500 * more
    if budget == "quick":
        return replace(method, steps=300, batch=min(method.batch, 1024))
    return replace(method, steps=int(round(steps, -1)) * (10 if budget == "paper" else 1))
