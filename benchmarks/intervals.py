"""How often the 95% intervals cover the truth, and how far the estimates scatter."""

import argparse
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing import get_context

import numpy as np
import pandas as pd
import torch

import snapsde
from snapsde.problems import Problem, problem
from snapsde.problems.double_well import DEVIATION_BOUNDS, DoubleWell
from snapsde.problems.problem import followed
from snapsde.problems.scores import pooled, scores

SHIFT = 0.1
"""Of each replicate at each time, in standard deviations of the snapshot."""


def one_fit(
    truth: Problem, options: argparse.Namespace, n: int, seed: int
) -> tuple[dict[str, float], dict[str, float]]:
    """Some measures of the fit, and each parameter's error."""
    torch.set_num_threads(1)
    same = options.same_particles or options.labelled
    data = followed(truth.observe(n, seed, same), options.missing, seed) if same else truth.observe(n, seed)
    data = data if options.labelled else snapsde.Snapshots(data.times, data.clouds)
    if options.replicates:
        rng, labels = np.random.default_rng([seed, 1]), np.arange(n) % options.replicates
        clouds = [x + rng.normal(0, SHIFT * x.std(0), (options.replicates, truth.dim))[labels] for x in data.clouds]
        data = snapsde.Snapshots(data.times, clouds, replicates=[labels] * len(clouds))
    sde = replace(
        truth.model, drift=options.drift or truth.model.drift, diffusion=options.diffusion or truth.model.diffusion
    )
    fit = snapsde.fit(data, sde, method=options.method, seed=seed, device="cpu", same_particles=same)
    values, aliases = truth.relabel(fit.values), truth.aliases(fit.values)
    ends = {name: fit.intervals[aliases.get(name, name)] or (0, 0) for name in values}
    errors = {name: values[name] - true for name, true in truth.parameters(sde).items()}
    return {
        "covered": np.mean([ends[name][0] <= true <= ends[name][1] for name, true in truth.parameters(sde).items()]),
        "ise": n * scores(fit, truth, pooled(data))["drift_rel_ise"],
        "rejected": (fit.p_value or 0) < 0.05,
        "converged": fit.converged,
    }, errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=float, default=[1e3, 1e4])
    parser.add_argument("--problem", default="double-well")
    parser.add_argument("--dim", type=int)
    parser.add_argument("--same-particles", action="store_true")
    parser.add_argument("--labelled", action="store_true")
    parser.add_argument("--missing", type=float, default=0)
    parser.add_argument("--speed", type=float)
    parser.add_argument("--replicates", type=int, help="so many batches, each with its own shift")
    parser.add_argument("--drift", help="in place of the true form")
    parser.add_argument("--diffusion", help="in place of the true form")
    parser.add_argument("--method", default="auto")
    parser.add_argument("--fits", type=int, default=200)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--workers", type=int)
    options = parser.parse_args()
    truth, seeds = (
        problem(options.problem, options.dim, vars(options)),
        range(options.first_seed, options.first_seed + options.fits),
    )
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        for n in map(int, options.sizes):
            rows = pool.map(partial(one_fit, truth, options, n), seeds)
            fits, errors = map(pd.DataFrame, zip(*rows, strict=True))
            mean, sem, scatter = fits.mean(), fits.sem(), (errors**2).mean() ** 0.5
            print(
                f"N = {n:,}, {len(fits)} fits: intervals cover {mean.covered:.1%} ± {sem.covered:.1%}; "
                f"N × drift_rel_ise {mean.ise:.0f} ± {sem.ise:.0f}; rejected at 5%: {mean.rejected:.1%}; "
                f"converged: {mean.converged:.1%}\n  root mean square errors: {scatter.round(4).to_dict()}",
                flush=True,
            )
            if truth == DoubleWell(1) and not options.same_particles:
                print(f"  over the Cramér-Rao bound: {(scatter * n**0.5 / list(DEVIATION_BOUNDS)).round(2).to_dict()}")


if __name__ == "__main__":
    main()
