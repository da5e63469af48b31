"""Time and memory of `pairings`: at the size of Hathcock et al.'s experiment, and against N at equal density."""

import argparse
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context

import snapsde
from snapsde.problems import problem
from snapsde.problems.matrices import links_found, matrix_scores
from snapsde.problems.problem import followed
from snapsde.problems.scores import pooled

DENSITY = 0.6
"""N × the gap, in 2D. It sets how many particles lie within one's reach."""


def one_fit(dim: int, n: int, gap: float, drift: str) -> str:
    truth = problem("circulating-ou", dim, {"gap": gap})
    data, sde = truth.observe(n, 0, same_particles=True), replace(truth.model, drift=drift)
    method = "auto" if sde.parametric else replace(snapsde.preset("pairings", False), width=10)
    before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    fit = snapsde.fit(data, sde, method=method, same_particles=True)
    seconds, memory = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return (
        f"{dim}D, N = {n:,}, {drift}, by {fit.findings.method.name}: {seconds:.1f} s and {memory / 1024:.0f} MB more; "
        f"converged: {fit.converged}; trace of D {matrix_scores(fit, truth, pooled(data))['diffusion_trace']:.3f}; "
        f"{links_found(fit, followed(data, 0, 0)):.0%} of the links found"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=float, default=[2e3, 2e4])
    cases = [(6, 200, 0.1, "linear"), (6, 200, 0.1, "neural")]
    cases += [(2, int(n), DENSITY / n, "linear") for n in parser.parse_args().sizes]
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:  # Each has its own peak memory.
        for case in cases:
            print(pool.submit(one_fit, *case).result(), flush=True)


if __name__ == "__main__":
    main()
