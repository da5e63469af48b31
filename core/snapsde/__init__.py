"""Learn a stochastic differential equation from snapshots of a population."""

from snapsde.analysis.fate_map import FateMap
from snapsde.analysis.fit import Fit, load
from snapsde.comparison import Comparison, compare
from snapsde.data.particles import Particles
from snapsde.data.readers import read
from snapsde.data.snapshots import Snapshots
from snapsde.errors import InputError
from snapsde.estimators.method import Method
from snapsde.estimators.presets import preset
from snapsde.fitting import Progress, fit
from snapsde.losses.loss import Loss
from snapsde.model.observation import Observation
from snapsde.model.sde import SDE
from snapsde.model.term import Term
from snapsde.planning import Design, design
from snapsde.validation import Validation, validate

__version__ = "0.1.0"
__all__ = [
    "SDE",
    "Comparison",
    "Design",
    "FateMap",
    "Fit",
    "InputError",
    "Loss",
    "Method",
    "Observation",
    "Particles",
    "Progress",
    "Snapshots",
    "Term",
    "Validation",
    "compare",
    "design",
    "fit",
    "load",
    "preset",
    "read",
    "validate",
]
