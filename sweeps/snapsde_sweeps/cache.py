"""Generated data on disk, shared by the workers of one machine and bounded in size."""

import os
from collections.abc import Callable
from pathlib import Path

import numpy as np
from filelock import FileLock

from snapsde import Snapshots

LIMIT = 2**30
"""Bytes. It holds every data set of Appendix C."""
MOST_FILES = 100
"""So that looking through them stays quick."""


def cached(folder: Path, name: str, make: Callable[[], Snapshots], limit: int = LIMIT) -> Snapshots:
    """The data called `name`, made once however many workers ask. The least recently used make room."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name}.npz"
    with FileLock(folder / f".{name[:2]}.lock"):  # Making data can take long, so it should hold up few others.
        with FileLock(folder / ".lock"):
            if path.exists():
                os.utime(path)
                with np.load(path) as stored:
                    clouds = [stored[f"arr_{k}"] for k in range(len(stored["times"]))]
                    return Snapshots(stored["times"], clouds, stored["columns"].tolist())
        data = make()
        with FileLock(folder / ".lock"):
            with (folder / "draft").open("wb") as file:
                np.savez(file, *data.clouds, times=data.times, columns=data.columns)
            (folder / "draft").replace(path)
            total = 0
            for count, kept in enumerate(sorted(folder.glob("*.npz"), key=lambda other: -other.stat().st_mtime_ns)):
                total += kept.stat().st_size
                if total > limit or count >= MOST_FILES:
                    kept.unlink()
        return data
