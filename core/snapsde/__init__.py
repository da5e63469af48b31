"""Learn a stochastic differential equation from snapshots of a population."""

from snapsde.errors import InputError
from snapsde.fitting import Progress, fit
from snapsde.methods.presets import Method, preset
from snapsde.model.sde import SDE
from snapsde.reading import read
from snapsde.result import Fit, load
from snapsde.snapshots import Snapshots

__version__ = "0.1.0"
__all__ = ["SDE", "Fit", "InputError", "Method", "Progress", "Snapshots", "fit", "load", "preset", "read"]
