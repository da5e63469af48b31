"""Times every feature, and the kernel beside plain PyTorch and torchsde with POT. See docs/speed.md."""

import argparse
import os
import platform
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

import features
from snapsde.estimators.presets import PUBLISHED_STEPS
from tenfold import tenfold
from timing import Timing, measured, moments, simulation, step

STEPS = {
    "`sliced`, cubic, 2D": ("sliced", "cubic", 2),
    "`sliced`, cubic, 20D": ("sliced", "cubic", 20),
    "`wgan`, cubic, 20D": ("wgan", "cubic", 20),
    "`sliced`, neural, 2D": ("sliced", "neural", 2),
}
WHO = ("snapsde", "plain", "libraries")
PARTICLES = 10**6
DIMENSIONS = (2, 5, 10, 20, 50, 100)
SIZES = (10**5, 10**6, 10**7)
FITS = 4

Table = Iterator[Sequence[object]]


def shown(timing: Timing, unit: float = 1) -> str:
    return f"{float(f'{timing.median / unit:.3g}'):,g} ± {timing.spread:.0%}"


def beside(timings: list[Timing], unit: float) -> list[str]:
    """Ours, and each of the others with how many times as long it takes."""
    ours, *others = timings
    return [shown(ours, unit), *(f"{shown(each, unit)} ({each.median / ours.median:.2g}×)" for each in others)]


def gigabytes(timings: Sequence[Timing]) -> str:
    return ", ".join(f"{timing.memory / 1e9:.2f}" for timing in timings)


def steps(threads: list[int]) -> Table:
    yield "Step", "Threads", "snapsde, ms", "Plain PyTorch", "torchsde, POT", "Compiling, s", "Peak GB"
    for name, case in STEPS.items():
        with tempfile.TemporaryDirectory() as cache:  # So the first row compiles, and later ones read the disk.
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            for count in threads:
                timings = [measured(count, step, who, *case, "double-well", "cpu") for who in WHO]
                yield name, count, *beside(timings, 1e-3), f"{timings[0].setup:.1f}", gigabytes(timings)
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]


def simulations(threads: list[int]) -> Table:
    yield "Threads", "snapsde, million particle-steps a second", "Plain PyTorch", "torchsde", "Noise alone", "Peak GB"
    for count in threads:
        ours, *others = timings = [measured(count, simulation, who, PARTICLES, 2, "cpu") for who in (*WHO, "noise")]
        rates = [f"{1e-6 / each.median:.0f} ± {each.spread:.0%}" for each in timings]
        ratios = ["", *(f" ({each.median / ours.median:.2g}×)" for each in others)]
        yield count, *map(str.__add__, rates, ratios), gigabytes(timings[:3])


def accuracy(timing: Timing) -> tuple[str, str, str]:
    notes = timing.notes
    drift = f"{notes['drift_rel_l2_mean']:.2%} ({notes['drift_rel_l2_max']:.2%})"
    return drift, f"{notes['diffusion_abs_mean']:.2g}", f"{notes['converged']:.0%}"


ERRORS = ("Drift error (worst coordinate)", "G error", "Converged")


def coupled(threads: list[int]) -> Table:
    yield "Threads", "`moments`, s", *ERRORS, "Peak GB", f"{PUBLISHED_STEPS:,} plain `wgan` steps, h", "Ratio"
    for count in threads:
        ours = measured(count, moments, "coupled-wells", 20, 10**5, True, FITS, "cpu")
        theirs = PUBLISHED_STEPS * measured(count, step, "plain", "wgan", "cubic", 20, "coupled-wells", "cpu").median
        ratio = f"{round(theirs / ours.median, -2):,.0f}×"
        yield count, shown(ours), *accuracy(ours), gigabytes([ours]), f"{theirs / 3600:.1f}", ratio


def dimensions(threads: list[int]) -> Table:
    yield "Dimensions", "`moments`, s", *ERRORS, "Peak GB"
    for dim in DIMENSIONS:
        ours = measured(threads[-1], moments, "double-well", dim, 10**5, False, FITS, "cpu")
        yield dim, shown(ours), *accuracy(ours), gigabytes([ours])


def sizes(threads: list[int]) -> Table:
    yield "N", "`moments`, s", *ERRORS, "Peak GB", "The data, GB"
    for n in SIZES:
        ours = measured(threads[-1], moments, "double-well", 2, n, False, FITS, "cpu")
        yield f"{n:,}", shown(ours), *accuracy(ours), gigabytes([ours]), f"{ours.notes['data'] / 1e9:.3f}"


TABLES = {table.__name__: table for table in (tenfold, steps, simulations, coupled, dimensions, sizes)}


def processor() -> str:
    lines = info.read_text().splitlines() if (info := Path("/proc/cpuinfo")).exists() else []
    return next((line.partition(":")[2].strip() for line in lines if "model name" in line), platform.machine())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=["features", *TABLES], default=["features", *TABLES])
    features.add_options(parser)
    parser.add_argument("--threads", nargs="+", type=int, default=sorted({1, torch.get_num_threads()}))
    options = parser.parse_args()
    print(f"{processor()}, {torch.backends.cpu.get_cpu_capability()}, PyTorch {torch.__version__}.")
    print(f"A table with no column for them uses {options.threads[-1]} thread(s).")
    for name in options.tables:
        print(f"\n## {name}\n")
        for k, row in enumerate(TABLES[name](options.threads) if name in TABLES else features.table(options)):
            print("| " + " | ".join(map(str, row)) + " |" + ("\n" + "|---" * len(row) + "|") * (k == 0), flush=True)


if __name__ == "__main__":
    main()
