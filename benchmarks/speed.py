"""Time and peak memory of one cubic `moments` fit of the 2D double well, each size in a fresh process."""

import argparse
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import snapsde
from snapsde.problems import problem


def measure(n: int, device: str) -> str:
    """The first fit includes any compiling. The memory includes Python, PyTorch and the data."""
    truth, sde = problem("double-well", 2), snapsde.SDE("cubic")
    first, second = (snapsde.fit(truth.observe(n, seed), sde, seed=seed, device=device).findings for seed in (0, 1))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    times = f"first fit {first.seconds:.1f} s, second {second.seconds:.1f} s"
    return f"N = {n:,} on {first.device}: {times}, {peak / 1e9:.2f} GB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=float, default=[1e3, 1e4, 1e5, 1e6, 1e7])
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for n in options.sizes:
            print(pool.submit(measure, int(n), options.device).result(), flush=True)


if __name__ == "__main__":
    main()
