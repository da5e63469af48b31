"""Learn a stochastic differential equation from snapshots of a population."""

from snapsde.errors import InputError
from snapsde.fitting import fit
from snapsde.methods.presets import Method, preset
from snapsde.model.sde import SDE
from snapsde.reading import read
from snapsde.request import Progress
from snapsde.result import Fit, load
from snapsde.snapshots import Snapshots
from snapsde.validation import Validation, validate

__version__ = "0.1.0"
__all__ = [
    "SDE",
    "Fit",
    "InputError",
    "Method",
    "Progress",
    "Snapshots",
    "Validation",
    "fit",
    "load",
    "preset",
    "read",
    "validate",
]
