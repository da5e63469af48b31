"""Where a long run of Adam keeps its state, so that it can go on after an interruption with the same numbers."""

from typing import Protocol

from snapsde.losses.loss import State


class Checkpoint(Protocol):
    def load(self) -> State | None:
        """What was last saved by a fit with the same arguments."""

    def due(self) -> bool:
        """It is asked after every step."""

    def save(self, state: State) -> None:
        """The tensors go on changing once this returns."""


def nested(**parts: State) -> State:
    return {f"{name}/{inner}": value for name, state in parts.items() for inner, value in state.items()}


def part(state: State, name: str) -> State:
    """One of those that `nested` joined."""
    return {key.removeprefix(f"{name}/"): value for key, value in state.items() if key.startswith(f"{name}/")}
