"""Equations with a known truth: their data, and their error measures."""

from collections.abc import Mapping
from typing import Any

from snapsde.errors import InputError, own_class, unknown, whole
from snapsde.problems.beyond import Oscillator, SquareRoot, ToggleSwitch
from snapsde.problems.calibration import CALIBRATION
from snapsde.problems.circuits import CIRCUITS
from snapsde.problems.double_well import CoupledWells, DoubleWell, LevyWell
from snapsde.problems.experiments import EXPERIMENTS
from snapsde.problems.followed import CirculatingOU, Followed, RoughWells
from snapsde.problems.formless import (
    Dividing,
    GatedSwitch,
    GeneRing,
    SelectedSwitch,
    Switch,
    Tristable,
    TurnedWells,
    VanDerPol,
    Wells,
)
from snapsde.problems.humps import TwoHumps
from snapsde.problems.linear import DriftingBrownian, StationaryOU
from snapsde.problems.polynomials import POLYNOMIALS
from snapsde.problems.potential import NoisyPotential, Potential, TruncatedPotential
from snapsde.problems.problem import Problem

__all__ = ["OPTIONS", "PROBLEMS", "Problem", "problem"]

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
    "circulating-ou": CirculatingOU,
    "rough-wells": RoughWells,
    "oscillator": Oscillator,
    "toggle-switch": ToggleSwitch,
    "square-root": SquareRoot,
    "wells": Wells,
    "turned-wells": TurnedWells,
    "van-der-pol": VanDerPol,
    "gene-ring": GeneRing,
    "tristable": Tristable,
    "dividing": Dividing,
    "switch": Switch,
    "gated-switch": GatedSwitch,
    "selected-switch": SelectedSwitch,
    **EXPERIMENTS,
    **CALIBRATION,
    **POLYNOMIALS,
    **CIRCUITS,
}
OPTIONS = ("snapshots", "gap", "speed")


def problem(name: str, dim: float | None = None, fields: Mapping[str, Any] | None = None) -> Problem:
    """A built-in one, or `module:Class`. By default in 2D, where it can be.

    Of `fields`, it takes the `OPTIONS` that have a value.
    """
    if name not in PROBLEMS and ":" not in name:
        raise unknown("problem", name, PROBLEMS)
    kind: type[Problem] = PROBLEMS.get(name) or own_class(name, Problem)
    options = {key: value for key in OPTIONS if (value := (fields or {}).get(key)) is not None}
    if options and not issubclass(kind, Followed):
        raise InputError(f"{name} has fixed times and speed, so it takes no {', '.join(options)}.")
    dim = max(min(kind.usual_dim, kind.dims[-1]), kind.dims[0]) if dim is None else dim
    return kind(whole(f"dim for {name}", dim, kind.dims[0], kind.dims[-1]), **options)
