"""Random numbers. Each purpose has a stream of its own, so that changing one part of a fit disturbs no other."""

from dataclasses import dataclass
from enum import IntEnum
from typing import Self

import numpy as np
import torch


class Stream(IntEnum):
    """A new purpose takes a new number: changing one changes every seeded result."""

    START = 0
    LEVELS = 1
    LOW_FIDELITY = 2
    FORECAST = 3
    BATCHES = 4
    INITIAL_LAW = 5
    STEP_ERROR = 6
    LOSS = 7
    SCORE_BATCHES = 8
    SCORE_START = 9
    TRANSITION_BIAS = 10
    PAIRINGS = 11
    REPLICATES = 12
    SCREENING = 13
    GUESSES = 14
    ADVICE = 15
    VARIANCES = 16
    POSTERIOR = 17
    SYSTEMS = 18
    BOOTSTRAP = 19


def generator(seed: int, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(seed)


@dataclass(frozen=True)
class Seed:
    """One stream of the user's `root` seed."""

    root: int
    path: tuple[int, ...] = ()

    def of(self, stream: Stream, *which: int) -> Self:
        return type(self)(self.root, (int(stream), *which))

    def __int__(self) -> int:
        return int(np.random.SeedSequence(self.root, spawn_key=self.path).generate_state(1)[0])

    def on(self, device: torch.device) -> torch.Generator:
        """A generator at the stream's beginning."""
        return generator(int(self), device)


def even_normals(count: int, dim: int, seed: Seed) -> torch.Tensor:
    """(count, dim), in opposite pairs from a scrambled Sobol sequence, so that even a few have the right quantiles."""
    uniform = torch.quasirandom.SobolEngine(max(dim, 1), True, int(seed)).draw((count + 1) // 2, dtype=torch.float64)
    half = (
        torch.special.ndtri(uniform[:, :dim].clamp(1e-6, 1 - 1e-6) / 2)
        * (-1) ** torch.rand(len(uniform), dim, generator=seed.on(torch.device("cpu"))).round()
    )
    return torch.stack([half, -half], 1).flatten(0, 1)[:count]
