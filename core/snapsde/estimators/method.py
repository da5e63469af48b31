"""A method is a named choice of four parts and their settings. Any field can be replaced."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from numbers import Real
from typing import Self

from snapsde.data.snapshots import MAX_SNAPSHOTS, numbers
from snapsde.errors import InputError, unknown, whole
from snapsde.losses.loss import Loss
from snapsde.losses.mmd import MMDLoss
from snapsde.losses.sinkhorn import SinkhornLoss
from snapsde.losses.sliced import SlicedLoss
from snapsde.losses.transport import TransportLoss
from snapsde.losses.wasserstein import WassersteinLoss
from snapsde.losses.wgan import ConditionalCriticLoss, CriticLoss
from snapsde.model.network import ACTIVATIONS, Architecture
from snapsde.model.sde import SDE

LOSSES: dict[str, type[Loss]] = {
    "sliced": SlicedLoss,
    "wgan": CriticLoss,
    "wgan-conditional": ConditionalCriticLoss,
    "mmd": MMDLoss,
    "sinkhorn": SinkhornLoss,
    "wasserstein": WassersteinLoss,
    "transport": TransportLoss,
}
"""The distances between clouds. Each is a method too."""
LIKELIHOODS = ("pairings", "assignment")
METHODS = ("moments", *LOSSES, *LIKELIHOODS, "flow")
GAUSSIAN = ("refined", "gaussian")
CARRIED = (*GAUSSIAN, "fokker-planck", "flow")
"""The transitions that carry each snapshot to the next, with no paths."""

_CHOICES = {
    "start": ("first", "previous", "learned"),
    "loss": ("features", *LOSSES, *LIKELIHOODS),
    "transition": ("platen", "euler", *CARRIED),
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
_TRANSPORTS = [name for name, loss in LOSSES.items() if "weights" in loss.settings]
MAX_PAIRWISE_BATCH = 8192
BY_MOMENTS = (
    f"Use moments, on at most {MAX_SNAPSHOTS} snapshots. If particles come and go, or are in several conditions, leave "
    "out --id and --same-particles."
)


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
        if self.likelihood and not self.gaussian:
            raise InputError(f"A likelihood needs the transition refined or gaussian, not {self.transition}.")
        if self.transition in CARRIED and (self.start != "previous" or self.loss == "features"):
            raise InputError(
                f"The transition {self.transition} carries each snapshot to the next. It needs --same-particles "
                "(start=previous), and a method other than moments."
            )
        if self.weights and self.loss not in _TRANSPORTS:
            raise InputError("Snapshots can be weighted only in sinkhorn, wasserstein and flow.")
        if self.pairwise:
            whole(f"With {self.loss}, batch", self.batch, 4, MAX_PAIRWISE_BATCH)

    @property
    def likelihood(self) -> bool:
        return self.loss in LIKELIHOODS

    @property
    def gaussian(self) -> bool:
        return self.transition in GAUSSIAN

    @property
    def pairwise(self) -> bool:
        return self.loss in LOSSES and LOSSES[self.loss].pairwise

    def model(self, sde: SDE, same: bool, informed: bool = False) -> SDE:
        """As this method fits it. `auto` growth is none where it cannot be tested, unless the data are `informed`."""
        testable = self.optimiser == "gauss-newton" and not same
        return replace(sde, growth="none") if sde.grows == "auto" and not (testable or informed) else sde

    def check(self, sde: SDE, columns: tuple[str, ...], times: Sequence[float]) -> None:
        """Refuses a kind of model or of data that this method cannot fit."""
        model, snapshots = sde.outline(columns, times), len(times)
        if model.growth in model.processes and self.optimiser != "gauss-newton":
            cause = "beside a network" if sde.networks else f"by {self.name}"
            raise InputError(
                f"A growth rate with no formula cannot be learned {cause}. Use --drift gp with --method moments, or "
                "give --growth a formula."
            )
        if model.growth and (self.transition in CARRIED or (model.growth.size and self.loss != "features")):
            raise InputError(f"{self.name} does not weigh its particles, so it cannot learn their growth. Use moments.")
        if self.transition in CARRIED and model.interacts:
            raise InputError(
                f"The model's particles interact, and the transition {self.transition} moves each one alone. "
                + (BY_MOMENTS if self.likelihood else "Use moments, or the transition platen.")
            )
        if sde.sparse and (self.optimiser == "adam" or self.loss == "assignment"):
            raise InputError(f"--sparse needs error bars, which {self.name} lacks. Use moments or pairings.")
        if self.optimiser != "adam" and sde.networks:
            name = "BFGS" if self.likelihood else "Gauss-Newton"
            raise InputError(f"A network has too many weights for {name}. Use optimiser=adam.")
        if self.likelihood:
            return self._check_likelihood(sde)
        if self.transition in CARRIED and (sde.distorted or sde.jumps):
            raise InputError(
                f"{self.name} with the transition {self.transition} cannot model jumps, measurement noise or a window. "
                "Use moments."
            )
        if sde.distorted and self.start != "learned":
            raise InputError("Particles cannot start from a snapshot that is noisy or in a window. Use start=learned.")
        if self.loss != "features" and any(each.learns_chances() for each in model.observations):
            raise InputError(
                f"{self.name} resamples its particles, so it cannot learn their chance of being seen. Use moments."
            )
        if self.transition == "fokker-planck" and len(columns) > 2:
            raise InputError(f"The Fokker-Planck grid is for 1 or 2 coordinates, not {len(columns)}. Use refined.")
        if self.transition == "flow" and model.diffusion.size:
            raise InputError("flow cannot learn the diffusion. Give it in numbers, as in --diffusion 0.5.")
        if self.weights and len(self.weights) != snapshots:
            raise InputError(f"There are {len(self.weights)} weights for {snapshots} snapshots. Give one for each.")

    def _check_likelihood(self, sde: SDE) -> None:
        if beyond := unfiltered(sde, self.pairs):
            raise InputError(f"{self.name} cannot model {beyond}. {BY_MOMENTS}")
        if (sde.distorted or sde.hidden) and self.transition != "refined":
            raise InputError("A filter needs the transition refined. Use pairings, which has it.")

    def suited(self, sde: SDE, same: bool, labelled: bool, unseen_start: bool) -> Self:
        """This method for such data. The bound is the paper's for jumps."""
        if self.transition in CARRIED:
            return replace(self, pairs=self.pairs or labelled)
        start = "learned" if sde.distorted or unseen_start else "previous" if same or labelled else self.start
        bound = self.bound or (2.0 if sde.jumps else None)
        method = replace(self, start=start, pairs=self.pairs or labelled, bound=bound)
        if sde.drift == "neural-potential" and sde.diffusion != "neural" and self.loss == "features":
            steps = max(self.steps // (2 if sde.window else 5), 1)  # Adam need only shape the hidden layers.
            return replace(method, steps=steps, batch=self.batch // 2, polish=self.steps // 100, paths=2)
        if start == "previous" and self.loss in _TRANSPORTS and not sde.jumps and not labelled:
            return replace(method, transition="refined")  # Hathcock et al.'s first approach.
        return method

    @property
    def architecture(self) -> Architecture:
        return Architecture(self.width, self.depth, self.activation, self.published)


def unfiltered(sde: SDE, labelled: bool) -> str:
    """What a likelihood of Gaussian transitions cannot model of it, if anything."""
    parts = {
        "jumps": sde.jumps,
        "a window": sde.window,
        "an observation of your own": sde.observation,
        "Poisson counts": sde.poisson,
        "the hidden coordinates of particles with no --id": sde.hidden and not labelled,
        "measurement noise beside a network (it can beside --drift gp)": sde.networks and sde.distorted,
    }
    return next((name for name, present in parts.items() if present), "")


SETTINGS = tuple(field.name for field in fields(Method) if field.name != "name")
