"""A training step as a CUDA graph. Its hundreds of small kernels otherwise wait on Python to launch them."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from torch import Tensor

from snapsde.errors import say_once

WARM_UP = 2
"""Real steps before the capture, in which the optimisers make their state and the libraries their handles."""


def repeated(step: Callable[[], Tensor], rng: torch.Generator, on_device: bool) -> Iterator[Tensor]:
    """Runs `step` at each turn, and yields its result, which the next turn may overwrite.

    A graph repeats the same work on the same memory. So `step` must change its state in place, and draw from `rng`.
    """
    if rng.device.type == "cuda" and on_device:
        yield from _replayed(step, rng)
    elif rng.device.type == "cuda":
        _cannot_replay("it needs the CPU at every step")
    while True:
        yield step()


def _replayed(step: Callable[[], Tensor], rng: torch.Generator) -> Iterator[Tensor]:
    main, side, graph = torch.cuda.current_stream(), _side_stream(), torch.cuda.CUDAGraph()
    for _ in range(WARM_UP):
        side.wait_stream(main)
        with torch.cuda.stream(side):
            value = step()
        main.wait_stream(side)
        yield value
    spare = rng.clone_state()
    graph.register_generator_state(rng)
    try:
        with torch.cuda.graph(graph, stream=side):
            value = step()
    except RuntimeError as error:
        rng.graphsafe_set_state(spare)  # The one in use still believes that it is being captured.
        torch.cuda.set_stream(main)
        _cannot_replay(str(error).partition("\n")[0])
        return
    while True:
        graph.replay()
        yield value


@cache
def _side_stream() -> torch.cuda.Stream:
    """Only one, because the matrix library keeps a workspace for each."""
    return torch.cuda.Stream()


def _cannot_replay(cause: str) -> None:
    say_once(f"This fit cannot replay as a CUDA graph, so it runs more slowly: {cause}.")
