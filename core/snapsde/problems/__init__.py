"""Equations with a known truth: their data, and their error measures."""

from snapsde.errors import unknown, whole
from snapsde.problems.double_well import CoupledWells, DoubleWell, LevyWell
from snapsde.problems.humps import TwoHumps
from snapsde.problems.linear import DriftingBrownian, StationaryOU
from snapsde.problems.potential import NoisyPotential, Potential, TruncatedPotential
from snapsde.problems.problem import Problem

__all__ = ["PROBLEMS", "Problem", "problem"]

PROBLEMS: dict[str, type[Problem]] = {
    "double-well": DoubleWell,
    "coupled-wells": CoupledWells,
    "levy-well": LevyWell,
    "potential": Potential,
    "noisy-potential": NoisyPotential,
    "truncated-potential": TruncatedPotential,
    "two-humps": TwoHumps,
    "drifting-brownian": DriftingBrownian,
    "stationary-ou": StationaryOU,
}


def problem(name: str, dim: float | None = None) -> Problem:
    """By default in 2D, where it can be."""
    if name not in PROBLEMS:
        raise unknown("problem", name, PROBLEMS)
    dims = PROBLEMS[name].dims
    return PROBLEMS[name](min(2, dims[-1]) if dim is None else whole(f"dim for {name}", dim, dims[0], dims[-1]))
