"""The fit with no options: how long it takes, or how well it predicts public measurements that were left out."""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from pathlib import Path

import torch

import snapsde
from snapsde._accel.kernels import keep_freed_memory
from snapsde.problems import problem
from snapsde.problems.scores import final_scores, pooled

TIMED = (
    ("wells", 2, 3000),
    ("van-der-pol", 2, 3000),
    ("tristable", 2, 3000),
    ("dividing", 2, 3000),
    ("wells", 10, 3000),
    ("gene-ring", 50, 16_667),
)
SCALED = {"standardize": True}
PUBLIC = {
    "embryoid_full_5d.csv": {},
    "interact_attract.csv": {},
    "gene_growth.csv": {"sizes": "rows"},
    "embryoid.csv": {"columns": [f"pc{i + 1}" for i in range(5)], **SCALED},
    "emt.csv": {"time": "samples", **SCALED},
    "hematopoiesis.csv": {"time": "samples", **SCALED},
    "semrau.h5ad": {"log1p": True, "pca": 5, **SCALED},
}


def timed(name: str, dim: int, n: int, seed: int) -> str:
    keep_freed_memory()
    truth = problem(name, dim)
    fit = snapsde.fit(data := truth.observe(n, seed), seed=seed, device="cpu")
    peak, scores = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, final_scores(fit, truth, pooled(data))
    shown = ", ".join(f"{key} {scores[key]:.3f}" for key in ("drift_rel_mse_data", "band_coverage", "noise_ratio"))
    return f"{name}, {dim}D, N = {n:,}, seed {seed}: {fit.findings.seconds:.1f} s, {peak:.1f} GB; {shown}"


def held_out(path: Path, sde: snapsde.SDE, seed: int) -> str:
    keep_freed_memory()
    found = snapsde.validate(snapsde.read(path, **PUBLIC[path.name]), sde, seed=seed, device="cpu")
    each, means = ", ".join(f"{row.w1:.3f}" for row in found.held_out), map(found.mean, ("w1_previous", "w1_transport"))
    return f"{path.name}, seed {seed}: {found.mean_w1:.3f} ({each}); " + "previous {:.3f}, transport {:.3f}".format(
        *means
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="of the public data. Without it, fits are timed")
    parser.add_argument("--files", nargs="+", default=[*PUBLIC])
    parser.add_argument("--drift", default="gp")
    parser.add_argument("--pair-potential")
    parser.add_argument("--seeds", nargs="+", type=int, default=[300])
    options, spawn = parser.parse_args(), get_context("spawn")
    if options.folder:
        sde = snapsde.SDE(options.drift, pair_potential=options.pair_potential)
        cases = product([options.folder / name for name in options.files], [sde], options.seeds)
        work, pool = held_out, ProcessPoolExecutor(None, spawn, torch.set_num_threads, (1,))
    else:  # One at a time, on all cores, each in a fresh process.
        cases = ((*case, seed) for case, seed in product(TIMED, options.seeds))
        work, pool = timed, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1)
    with pool:
        for line in pool.map(work, *zip(*cases, strict=True)):
            print(line, flush=True)


if __name__ == "__main__":
    main()
