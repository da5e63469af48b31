"""The evidence for `auto`'s choice of a method for a network."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context

import pandas as pd
import torch

import snapsde
from snapsde.problems import problem
from snapsde.problems.scores import pooled, scores

METHODS = ("moments", "transport")
PROBLEMS = (("double-well", 2), ("double-well", 10), ("oscillator", 2), ("toggle-switch", 2))
SIZES = (500, 3000, 20_000)


def generated(case: tuple[str, int], n: int, method: str, seed: int) -> dict[str, object]:
    truth = problem(*case)
    fit = snapsde.fit(data := truth.observe(n, seed), snapsde.SDE("neural"), method=method, seed=seed, device="cpu")
    errors = scores(fit, truth, pooled(data))
    found = {"drift": errors["drift_rel_mse_data"], "noise": errors["diffusion_abs_mean"]}
    return {
        "data": f"{case[0]} {case[1]}D, {n:6,}",
        "method": method,
        **found,
        "converged": fit.converged,
        "seconds": fit.findings.seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=METHODS, help="auto among them, if wanted")
    parser.add_argument("--seeds", nargs="+", type=int, default=[0])
    options = parser.parse_args()
    cases = product(PROBLEMS, SIZES, options.methods, options.seeds)
    with ProcessPoolExecutor(None, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        table = pd.DataFrame(pool.map(generated, *zip(*cases, strict=True)))
    print(table.groupby(["data", "method"]).mean().round(3).to_string())


if __name__ == "__main__":
    main()
