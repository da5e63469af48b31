"""How often the 95% intervals of `moments` cover the truth, on the 2D double well with the cubic drift."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context

import numpy as np
import torch

import snapsde
from snapsde.problems import problem
from snapsde.problems.scores import pooled, scores


def one_fit(n: int, seed: int) -> tuple[float, float, bool, bool]:
    """The share of intervals that cover, N × error, whether the model was rejected, and whether the fit converged."""
    torch.set_num_threads(1)
    truth, sde = problem("double-well", 2), snapsde.SDE("cubic")
    data = truth.observe(n, seed)
    fit = snapsde.fit(data, sde, seed=seed, device="cpu")
    found = fit.findings.parameters
    covered = [  # A parameter with no interval counts as a miss.
        found[name].identified and abs(found[name].value - true) <= 1.96 * found[name].stderr
        for name, true in truth.parameters(sde).items()
    ]
    return np.mean(covered), n * scores(fit, truth, pooled(data))["drift_rel_ise"], fit.p_value < 0.05, fit.converged


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=float, default=[1e3, 1e4])
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    options = parser.parse_args()
    seeds = range(options.first_seed, options.first_seed + options.fits)
    with ProcessPoolExecutor(mp_context=get_context("spawn")) as pool:
        for n in map(int, options.sizes):
            rows = np.array(list(pool.map(partial(one_fit, n), seeds)))
            (cover, error, rejected, converged), sem = rows.mean(0), rows.std(0, ddof=1) / len(rows) ** 0.5
            print(
                f"N = {n:,}, {len(rows)} fits: intervals cover {cover:.1%} ± {sem[0]:.1%}; N × drift_rel_ise "
                f"{error:.0f} ± {sem[1]:.0f}; rejected at 5%: {rejected:.1%}; converged: {converged:.1%}",
                flush=True,
            )


if __name__ == "__main__":
    main()
