"""What an optimiser is given, and what it yields."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import torch
from torch import Tensor

State = dict[str, Tensor]


class Iterate(Protocol):
    """Where an optimiser stands. It has no `loss` after a step that is not worth reporting."""

    @property
    def theta(self) -> Tensor: ...

    @property
    def loss(self) -> float | None: ...

    def state(self) -> State:
        """All that the optimiser needs to go on from here with the same numbers."""


class Stateful(Protocol):
    """The part of an objective that evaluating it changes, such as a warm start."""

    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


@dataclass(frozen=True, eq=False)
class Point:
    """A subclass adds whatever else its optimiser carries from step to step: numbers, and tensors with some axis."""

    theta: Tensor
    loss: float

    def state(self) -> State:
        return {name: x if isinstance(x, Tensor) else torch.tensor(np.array(x)) for name, x in vars(self).items()}

    @classmethod
    def restored(cls, state: State, device: torch.device) -> Self:
        own: dict[str, Any] = {name: x.to(device) if x.ndim else x.item() for name, x in state.items()}
        return cls(**own)


class Optimizer[Minimised, Yielded: Iterate](ABC):
    """Its settings. The `Monitor` runs it: that counts the steps, reports them, and saves them."""

    @abstractmethod
    def steps(self, objective: Minimised, theta: Tensor, saved: State) -> Iterator[Yielded]:
        """First where it begins, which is at θ or as `saved`; then after each step, until it has converged."""


def nested(**parts: State) -> State:
    return {f"{name}/{inner}": value for name, state in parts.items() for inner, value in state.items()}


def part(state: dict[str, Any], name: str) -> State:
    """One of those that `nested` joined."""
    return {key.removeprefix(f"{name}/"): value for key, value in state.items() if key.startswith(f"{name}/")}
