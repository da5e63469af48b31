"""Equations with a known truth: their data, and their error measures."""

from snapsde.errors import unknown, whole
from snapsde.problems.double_well import DoubleWell
from snapsde.problems.problem import Problem
from snapsde.snapshots import MAX_DIMENSION

PROBLEMS: dict[str, type[Problem]] = {"double-well": DoubleWell}


def problem(name: str, dim: float) -> Problem:
    if name not in PROBLEMS:
        raise unknown("problem", name, PROBLEMS)
    return PROBLEMS[name](whole("dim", dim, 1, MAX_DIMENSION))
