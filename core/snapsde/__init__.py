"""Learn a stochastic differential equation from snapshots of a population."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from snapsde.analysis.fate_map import FateMap as FateMap
    from snapsde.analysis.fit import Fit as Fit
    from snapsde.analysis.fit import load as load
    from snapsde.comparison import Comparison as Comparison
    from snapsde.comparison import compare as compare
    from snapsde.data.particles import Particles as Particles
    from snapsde.data.readers import read as read
    from snapsde.data.snapshots import Snapshots as Snapshots
    from snapsde.errors import InputError as InputError
    from snapsde.estimators.method import Method as Method
    from snapsde.estimators.presets import preset as preset
    from snapsde.fitting import Progress as Progress
    from snapsde.fitting import fit as fit
    from snapsde.losses.loss import Loss as Loss
    from snapsde.model.observation import Observation as Observation
    from snapsde.model.sde import SDE as SDE
    from snapsde.model.term import Term as Term
    from snapsde.planning import Design as Design
    from snapsde.planning import design as design
    from snapsde.validation import Validation as Validation
    from snapsde.validation import validate as validate

__version__ = "0.1.0"
_HOMES = {
    "analysis.fate_map": ["FateMap"],
    "analysis.fit": ["Fit", "load"],
    "comparison": ["Comparison", "compare"],
    "data.particles": ["Particles"],
    "data.readers": ["read"],
    "data.snapshots": ["Snapshots"],
    "errors": ["InputError"],
    "estimators.method": ["Method"],
    "estimators.presets": ["preset"],
    "fitting": ["Progress", "fit"],
    "losses.loss": ["Loss"],
    "model.observation": ["Observation"],
    "model.sde": ["SDE"],
    "model.term": ["Term"],
    "planning": ["Design", "design"],
    "validation": ["Validation", "validate"],
}

if not TYPE_CHECKING:
    __all__ = sorted(name for names in _HOMES.values() for name in names)

    def __getattr__(name: str) -> object:
        """Each name is imported on first use (PEP 562), because PyTorch takes seconds and some commands need none."""
        for home in (home for home, names in _HOMES.items() if name in names):
            return globals().setdefault(name, getattr(import_module(f"{__name__}.{home}"), name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
