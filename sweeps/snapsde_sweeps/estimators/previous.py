"""Nothing moves: the forecast is the snapshot before."""

from snapsde import Snapshots
from snapsde.data.snapshots import Array


def fit(data: Snapshots, seed: int) -> None:
    return None


def push(model: None, x: Array, t0: float, t1: float, seed: int) -> Array:
    return x
