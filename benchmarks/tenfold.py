"""What ten times the cells, the times or the conditions cost. See docs/speed.md."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from features import Version

USUAL = {"cells": 2000, "times": 5, "conditions": 3}
MODELS = {"a formula": ("--drift=k*(a*dose - x); x - m*y",), "no formula": ()}
SPAN, STEP = 2.0, 0.005


def snapshots(cells: int, times: int, conditions: int, seed: int) -> pd.DataFrame:
    """A dose raises x, which raises y. Every snapshot has cells of its own."""
    rng, tables = np.random.default_rng(seed), []
    for dose in np.linspace(1, 3, conditions):
        for time in np.linspace(0, SPAN, times):
            z, steps = rng.normal(0, 0.3, (2, cells)), int(np.ceil(time / STEP))
            for h in [time / max(steps, 1)] * steps:
                z += h * np.array([1.5 * (dose - z[0]), z[0] - 0.8 * z[1]]) + 0.5 * h**0.5 * rng.normal(size=z.shape)
            tables.append(pd.DataFrame({"time": time, "dose": dose, "x": z[0], "y": z[1]}))
    return pd.concat(tables)


def tenfold(threads: list[int]) -> Iterator[list[str]]:
    yield ["Drift", "Command, s", *(f"10 × the {name}" for name in USUAL)]
    own, sizes = Version.present(threads[-1]), [USUAL, *(USUAL | {name: 10 * size} for name, size in USUAL.items())]
    with tempfile.TemporaryDirectory() as folder:
        for k, size in enumerate(sizes):
            snapshots(**size, seed=k).to_csv(Path(folder, f"{k}.csv"), index=False)
        for name, options in MODELS.items():
            usual, *more = (
                own.command(Path(folder), "fit", f"{k}.csv", "--condition=dose", *options)[0] for k in range(4)
            )
            yield [name, f"{usual:.1f}", *(f"{each:.1f} ({each / usual:.1f}×)" for each in more)]
