"""How often `compare` takes the true one of three nested models, and how near `design` comes to real refits."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
import torch

import snapsde
from snapsde.problems import problem

NESTED = {
    "bistable": ["a*x", "a*x - b*x^3", "c + a*x - b*x^3"],
    "logistic": ["r*x", "r*x*(1 - x/K)", "c + r*x*(1 - x/K)"],
    "spiral": ["-w*y; w*x", "-g*x - w*y; w*x - g*y", "-g*x - w*y; v*x - h*y"],
}
"""The true one is in the middle."""
LATER = {"bistable": 4.0, "logistic": 3.0, "spiral": 4.0, "slow-relaxation": 12.0}
N = 1000


def compared(name: str, seed: int) -> dict[str, float]:
    truth = problem(name)
    models = [snapsde.SDE(drift, truth.model.diffusion) for drift in NESTED[name]]
    best = snapsde.compare(truth.observe(N, seed), models, seed=seed).models[0]
    return {"true": best.drift == NESTED[name][1], "weight": best.weight}


def planned(name: str, seed: int) -> dict[str, float]:
    """Each expected error, over that of a refit with a real snapshot at that time."""
    truth, t = problem(name), LATER[name]
    fit = snapsde.fit(data := truth.observe(N, seed), truth.model, seed=seed)
    expected = snapsde.design(fit, [t], N, seed=seed).best.errors
    clouds = [*data.clouds, *truth.follow(N, [t], np.random.default_rng(seed))]
    refit = snapsde.fit(snapsde.Snapshots([*data.times, t], clouds, data.columns), truth.model, seed=seed)
    return {key: (error or np.nan) / (refit.stderr[key] or np.nan) for key, error in expected.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=2000)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.fits)
    with ProcessPoolExecutor(options.workers, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for name in NESTED:
            rows = pd.DataFrame(pool.map(compared, [name] * len(seeds), seeds))
            print(f"compare, {name}: the true model wins {rows['true'].sum()} of {len(rows)}", flush=True)
        for name in LATER:
            rows = pd.DataFrame(pool.map(planned, [name] * len(seeds), seeds))
            within = ((rows - 1).abs() < 0.2).to_numpy().mean()
            print(
                f"design, {name}: median ratios {rows.median().round(2).to_dict()}; {within:.0%} within 20%", flush=True
            )


if __name__ == "__main__":
    main()
