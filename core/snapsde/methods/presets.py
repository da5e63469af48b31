"""A method is a named choice of four parts and their settings. Any field can be replaced."""

import math
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Self

from snapsde.errors import InputError, unknown, whole
from snapsde.model.network import ACTIVATIONS, Architecture
from snapsde.model.schemes import TRANSITIONS
from snapsde.model.sde import SDE
from snapsde.model.transitions import CARRIED, GAUSSIAN
from snapsde.snapshots import numbers

DISTANCES = ("sliced", "wgan", "wgan-conditional", "mmd", "sinkhorn", "wasserstein", "transport")
LIKELIHOODS = ("pairings", "assignment")
METHODS = ("moments", *DISTANCES, *LIKELIHOODS, "flow")
BUDGETS = ("quick", "standard", "paper")
PUBLISHED_STEPS = 200_000

_CHOICES = {
    "start": ("first", "previous", "learned"),
    "loss": ("features", *DISTANCES, *LIKELIHOODS),
    "transition": (*TRANSITIONS, *CARRIED),
    "optimiser": ("gauss-newton", "adam", "bfgs"),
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
    "cells": (8, 512),
    "critic_steps": (1, 100),
    "critic_width": (1, 4096),
}

_RANGES = {  # Whether zero is allowed, and the upper limit.
    **dict.fromkeys(("step", "bound", "learning_rate", "critic_rate"), (False, math.inf)),
    **dict.fromkeys(("momentum", "memory"), (True, 1)),
    **dict.fromkeys(("simplicity", "effort", "smoothness"), (True, math.inf)),
}
_TRANSPORTS = ("sinkhorn", "wasserstein")
_PAIRWISE = ("mmd", "transport", *_TRANSPORTS)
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
    steps: int = 400
    step: float | None = None
    cells: int = 80
    weights: tuple[float, ...] | None = None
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
    effort: float = 0.0
    smoothness: float = 0.0
    polish: int = 0
    width: int = 32
    depth: int = 2
    activation: str = "silu"
    whiten: bool = True
    published: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices and not (name == "loss" and ":" in str(self.loss)):
                raise unknown(name, getattr(self, name), choices)
        for name, (least, most) in _LIMITS.items():
            object.__setattr__(self, name, whole(name, getattr(self, name), least, most))
        for name, (zero, limit) in _RANGES.items():
            if (value := getattr(self, name)) is None and name in ("step", "bound"):
                continue
            if not isinstance(value, Real) or not 0 <= float(value) < limit or (value == 0 and not zero):
                raise InputError(f"{name} must be a positive number{' below 1' * (limit == 1)}, not {value!r}.")
            object.__setattr__(self, name, float(value))
        for name in ("published", "pairs", "whiten"):
            if not isinstance(getattr(self, name), bool):
                raise InputError(f"{name} must be true or false, not {getattr(self, name)!r}.")
        if self.weights is not None:
            weights = numbers(self.weights, "The snapshots' weights")
            if weights.ndim != 1 or (weights < 0).any() or not weights[1:].any():
                raise InputError("Give each snapshot a weight of at least 0, and a later one a weight above that.")
            object.__setattr__(self, "weights", tuple(weights.tolist()))
        self._check_parts()

    def _check_parts(self) -> None:
        if self.pairs and self.start == "first":
            raise InputError("Matching pairs needs start=previous or start=learned.")
        if self.optimiser == "gauss-newton" and self.loss != "features":
            raise InputError("Gauss-Newton needs loss=features. Use optimiser=adam.")
        if self.optimiser == "bfgs" and not self.likelihood:
            raise InputError("BFGS needs loss=pairings or loss=assignment. Use optimiser=adam.")
        if self.likelihood and self.transition not in GAUSSIAN:
            raise InputError(f"A likelihood needs the transition refined or gaussian, not {self.transition}.")
        if self.transition in CARRIED and (self.start != "previous" or self.loss == "features"):
            raise InputError(
                f"The transition {self.transition} carries each snapshot to the next. It needs --same-particles "
                "(start=previous), and a method other than moments."
            )
        if self.weights and self.loss not in _TRANSPORTS:
            raise InputError("Snapshots can be weighted only in sinkhorn, wasserstein and flow.")
        if self.loss in _PAIRWISE:
            whole(f"With {self.loss}, batch", self.batch, 4, MAX_PAIRWISE_BATCH)

    @property
    def likelihood(self) -> bool:
        return self.loss in LIKELIHOODS

    def check(self, sde: SDE, columns: tuple[str, ...], snapshots: int) -> None:
        """Refuses a kind of model or of data that this method cannot fit."""
        if self.optimiser != "adam" and not sde.parametric:
            name = "BFGS" if self.likelihood else "Gauss-Newton"
            raise InputError(f"A network has too many weights for {name}. Use optimiser=adam.")
        if self.transition in CARRIED and (sde.distorted or sde.noise != "brownian"):
            raise InputError(
                f"{self.name} with the transition {self.transition} cannot model jumps, measurement noise or a window. "
                "Use moments."
            )
        if sde.distorted and self.start != "learned":
            raise InputError("Particles cannot start from a snapshot that is noisy or in a window. Use start=learned.")
        if self.transition == "fokker-planck" and len(columns) > 2:
            raise InputError(f"The Fokker-Planck grid is for 1 or 2 coordinates, not {len(columns)}. Use refined.")
        if self.transition == "flow" and replace(sde, drift=";".join("0" * len(columns))).unknowns(
            columns, Architecture()
        ):
            raise InputError("flow cannot learn the diffusion. Give it in numbers, as in --diffusion 0.5.")
        if self.weights and len(self.weights) != snapshots:
            raise InputError(f"There are {len(self.weights)} weights for {snapshots} snapshots. Give one for each.")

    def suited(self, sde: SDE, same: bool, labelled: bool, unseen_start: bool) -> Self:
        """This method for such data. The bound is the paper's for jumps."""
        if self.transition in CARRIED:
            return replace(self, pairs=self.pairs or labelled)
        start = "learned" if sde.distorted or unseen_start else "previous" if same or labelled else self.start
        bound = self.bound or (2.0 if sde.noise != "brownian" else None)
        method = replace(self, start=start, pairs=self.pairs or labelled, bound=bound)
        if sde.drift == "neural-potential" and sde.diffusion != "neural" and self.loss == "features":
            steps = max(self.steps // (2 if sde.window else 5), 1)  # Adam need only shape the hidden layers.
            return replace(method, steps=steps, batch=self.batch // 2, polish=self.steps // 100, paths=2)
        if start == "previous" and self.loss in _TRANSPORTS and sde.noise == "brownian" and not labelled:
            return replace(method, transition="refined")  # Hathcock et al.'s first approach.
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
    whiten=False,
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
    if name in LIKELIHOODS:
        transition, optimiser = "refined" if name == "pairings" else "gaussian", "bfgs" if parametric else "adam"
        method = Method(name, "previous", loss=name, transition=transition, optimiser=optimiser, steps=300)
        steps = {"quick": 200, "standard": 1500, "paper": 15_000}[budget]
        return method if parametric else replace(method, steps=steps, batch=512, learning_rate=0.02)
    more = (min(max(points, 1e4), 1e7) / 1e5) ** 0.15
    batch, harder = 128 * round(16 * more), (max(dim, 2) / 2) ** 0.2
    if name == "moments":
        order = 6 + 2 * (points >= 5e5) + 2 * (points >= 5e6)  # Only much data resolve the tails.
        method = Method(name, optimiser="adam", order=order, batch=batch, learning_rate=0.03, simplicity=2)
        steps = 1500 * max(more, 1) ** 2
    elif name == "transport":
        method = Method(
            name,
            "previous",
            loss=name,
            optimiser="adam",
            batch=256,
            effort=0.01,
            smoothness=0.001,
            width=64,
            whiten=False,
        )
        steps = 800
    elif name == "sliced":
        method = replace(_SLICED, batch=batch, projections=max(2 * dim, 8), learning_rate=0.03)
        steps = 2000 * more * harder
    elif name.startswith("wgan"):
        rate = max(0.003, 0.006 / harder**2)  # Any faster, and the equation outruns its critics.
        method = replace(_SLICED, name=name, loss=name, batch=256, learning_rate=rate, momentum=0.5, memory=0.9)
        method, steps = replace(method, critic_steps=2, critic_rate=0.003), 2400 * more * harder
    else:
        loss = "sinkhorn" if name == "flow" else name
        size = min(384 if loss == "sinkhorn" else 256, max(int(points), 4))  # Sinkhorn's transports have half of them.
        rate = 0.01 if name == "wasserstein" else 0.03
        method, steps = replace(_SLICED, name=name, loss=loss, batch=size, learning_rate=rate), 1500 * more
        if name == "flow":
            method = replace(method, start="previous", transition="flow")
    if budget == "quick":
        return replace(method, steps=300, batch=min(method.batch, 1024))
    return replace(method, steps=int(round(steps, -1)) * (10 if budget == "paper" else 1))
