"""Fates beside CellRank's RealTimeKernel on POT's couplings, which needs the extra `cells`; and their speed."""

import argparse
import time
import warnings

import anndata
import numpy as np
import ot
import pandas as pd

import snapsde
from snapsde._accel.kernels import keep_freed_memory
from snapsde.data.snapshots import Array
from snapsde.problems import problem
from snapsde.problems.circuits import CELLS, EARLY, Circuit, question_scores

SWITCHES = (
    ("lopsided-switch", 2),
    ("lopsided-switch", 10),
    ("three-fates", 3),
    ("three-fates", 8),
    ("turned-switch", 6),
)
EPSILONS = (0.01, 0.05, 0.2)
"""The entropy's weight, as a share of the mean cost. The best of them counts, though only the truth can tell which."""
N, TERMINAL = 2000, 30


def by_cellrank(data: snapsde.Snapshots, attractors: Array, epsilon: float) -> Array:
    """(times, N, fates). It is given the true terminal states: the last cells nearest each attractor."""
    import cellrank
    import scanpy

    cells = anndata.AnnData(np.concatenate(data.clouds))
    cells.obs["time"] = pd.Categorical(np.repeat(data.times, data.counts), ordered=True)
    scanpy.pp.neighbors(cells, 30, use_rep="X", transformer="sklearn")
    couplings = {}
    for k in range(len(data.times) - 1):
        cost = ot.dist(*(cloud.astype(float) for cloud in data.clouds[k : k + 2]))
        couplings[data.times[k : k + 2]] = ot.sinkhorn([], [], cost / cost.mean(), epsilon, stopThr=1e-6)
    kernel = cellrank.kernels.RealTimeKernel(cells, "time", couplings)
    estimator = cellrank.estimators.GPCCA(kernel.compute_transition_matrix(self_transitions="all", conn_weight=0.2))
    nearest = ot.dist(attractors, data.clouds[-1].astype(float)).argsort(1)[:, :TERMINAL]
    estimator.set_terminal_states({f"fate{k}": [*cells.obs_names[-N:][own]] for k, own in enumerate(nearest)})
    estimator.compute_fate_probabilities(use_petsc=False, show_progress_bar=False)
    return estimator.fate_probabilities[[f"fate{k}" for k in range(len(nearest))]].X.reshape(len(data.times), N, -1)


def compared(truth: Circuit, seed: int) -> dict[str, float]:
    data, began = truth.observe(N, seed), time.perf_counter()
    (fit := snapsde.fit(data, seed=seed)).fates()
    found = {"seconds": time.perf_counter() - began, "error": question_scores(fit, truth, data)["fate_error"]}
    true, tried = [truth.fates(data.clouds[k][:CELLS], data.times[k]) for k in range(EARLY)], []
    for epsilon in EPSILONS:
        began, theirs = time.perf_counter(), by_cellrank(data, truth.attractors(), epsilon)
        tried.append((abs(theirs[:EARLY, :CELLS] - true).mean(), time.perf_counter() - began, epsilon))
    return found | dict(zip(("CellRank's error", "its seconds", "its epsilon"), min(tried), strict=True))


def timed(seed: int) -> None:
    """On 10⁵ cells in 30 dimensions."""
    data, began = problem("lopsided-switch", 30).observe(20_000, seed), time.perf_counter()
    fit, x, when = snapsde.fit(data, seed=seed), np.concatenate(data.clouds), np.repeat(data.times, data.counts)
    questions = {
        "fit": lambda: None,
        "fates of all, with intervals": lambda: fit.fate_map(x, when).low,
        "fixed points": fit.fixed_points,
        "limit cycles": fit.limit_cycles,
        "influence": fit.influence,
        "the shift of a knock-out": lambda: fit.shift(data.times[-1], {"x1": 0.6}),
    }
    for name, ask in questions.items():
        ask()
        print(f"{name}: {time.perf_counter() - began:.1f} s", flush=True)
        began = time.perf_counter()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["cellrank", "speed"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[400])
    options = parser.parse_args()
    keep_freed_memory()
    warnings.simplefilter("ignore")
    if options.what == "speed":
        return timed(options.seeds[0])
    for name, dim in SWITCHES:
        truth = problem(name, dim)
        means = pd.DataFrame([compared(truth, seed) for seed in options.seeds]).mean()
        print(f"{name}, {dim}D: {means.round(3).to_dict()}", flush=True)


if __name__ == "__main__":
    main()
