"""Timings of one piece of work each, by snapsde or a baseline. Each has a process of its own, for its peak memory."""

import os
import resource
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import get_context

import numpy as np
import torch

import snapsde
from baselines import STEP, Libraries, Plain
from snapsde._accel.kernels import keep_freed_memory
from snapsde.data.frame import Frame
from snapsde.data.particles import Particles
from snapsde.model.network import Architecture
from snapsde.problems import problem
from snapsde.problems.scores import final_scores, pooled, scores
from snapsde.rng import generator
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.initial import Empirical
from snapsde.simulation.paths import Paths
from snapsde.simulation.propagator import Grid

BASELINES = {"plain": Plain, "libraries": Libraries}
WARM_UP = 3
"""Steps that are not timed. On a GPU, the last of them is captured."""
BLOCK = 0.1
"""Seconds. Shorter steps are timed in runs, so that waiting for a GPU adds nothing."""
REPEATS, SECONDS = 5, 3.0
"""A timing has at least so many blocks, over at least so long."""


@dataclass
class Timing:
    """`setup` is what the warm-up took beyond its steps: compiling, above all. Memory is in bytes."""

    seconds: list[float]
    setup: float
    memory: float = 0
    notes: dict[str, float] = field(default_factory=dict)

    @property
    def median(self) -> float:
        return float(np.median(self.seconds))

    @property
    def spread(self) -> float:
        """Half the range between the quartiles, over the median."""
        return float(np.subtract(*np.quantile(self.seconds, [0.75, 0.25]))) / 2 / self.median


class Enough(Exception):
    pass


class Stopwatch:
    """It is a fit's checkpoint too, because that is asked after every step whether it is due."""

    def __init__(self, device: str, warm_up: int = WARM_UP) -> None:
        self.device, self.warm_up, self.count, self.marks = device, warm_up, 0, [(time.perf_counter(), 0)]

    def load(self) -> None:
        self.marks = [(time.perf_counter(), 0)]

    def due(self) -> bool:
        self.count += 1
        if self.count == self.warm_up or (self.count > self.warm_up and self.count - self.marks[-1][1] >= self.run):
            if self.device == "cuda":
                torch.cuda.synchronize()
            self.marks.append((time.perf_counter(), self.count))
            if len(self.marks) >= REPEATS + 2 and self.marks[-1][0] - self.marks[1][0] > SECONDS:
                raise Enough
        return False

    @property
    def run(self) -> float:
        """The steps in the next block."""
        (began, before), (ended, after) = self.marks[-2:]
        return BLOCK * (after - before) / (ended - began) if before else 1

    def repeat(self, work: Callable[[], object]) -> Timing:
        with suppress(Enough):
            while True:
                work()
                self.due()
        seconds, counts = np.diff(self.marks, axis=0).T
        each = seconds[1:] / counts[1:]
        return Timing(each.tolist(), max(0, seconds[0] - counts[0] * float(np.median(each))))


def step(who: str, method: str, drift: str, dim: int, name: str, device: str) -> Timing:
    """Of the published recipe. Ours are the first steps of a whole fit."""
    truth = problem(name, dim)
    data, watch = truth.observe(10_000, 0), Stopwatch(device)
    if who == "snapsde":
        sde, options = snapsde.SDE(drift, truth.model.diffusion), {"budget": "paper", "t0": 0, "device": device}
        return watch.repeat(lambda: snapsde.fit(data, sde, method=method, checkpoint=watch, **options))
    clouds = [torch.tensor(cloud, dtype=torch.float32, device=device) for cloud in data.clouds]
    recipe = BASELINES[who](data.times, clouds, method, drift, truth.model.diffusion == "bidiagonal")
    watch.load()
    return watch.repeat(recipe.step)


@torch.no_grad()
def simulation(who: str, n: int, dim: int, device: str) -> Timing:
    """For each particle and Euler step, of the double well up to t = 1. `noise` only draws the normal numbers."""
    where, coefficients, grid = torch.device(device), [0.0, 1, 0, -1], Grid.over([0, 1], STEP)
    x, rng, watch = 0.2 * torch.randn(n, dim, device=where), generator(0, where), Stopwatch(device, 1)
    if who == "snapsde":
        dynamics = snapsde.SDE("cubic").build(
            Frame.identity(problem("double-well", dim).columns, where), Architecture()
        )
        theta = torch.tensor([coefficients * dim + [1] * dim], dtype=torch.float64, device=where)
        experiment = Experiment(dynamics, start := Empirical(0, Particles(x.T)), grid, Paths(euler=True))
        timing = watch.repeat(lambda: experiment.carry(theta, start.cloud, rng))
    elif who == "noise":
        timing = watch.repeat(lambda: [x.normal_(generator=rng) for _ in range(grid.steps)])
    else:
        recipe = BASELINES[who]([1.0], [x], "sliced", "cubic")
        recipe.drift.a.copy_(x.new_tensor(coefficients)[:, None])
        recipe.levels.fill_(np.log(np.e - 1))
        timing = watch.repeat(lambda: recipe.carry(x))
    timing.seconds = [seconds / (n * grid.steps) for seconds in timing.seconds]
    return timing


def moments(name: str, dim: int, n: int, same: bool, fits: int, device: str) -> Timing:
    """Whole fits, each on new data. The first is the warm-up. The errors are means."""
    truth, seconds, errors = problem(name, dim), [], []
    for seed in range(fits):
        data = truth.observe(n, seed, same)
        fit = snapsde.fit(data, truth.model, method="moments", seed=seed, same_particles=same, device=device)
        seconds.append(fit.findings.seconds)
        errors.append(scores(fit, truth, pooled(data)) | {"converged": fit.converged})
        size = sum(cloud.nbytes for cloud in data.clouds)
        del data, fit
    warm, notes = seconds[1:], {key: float(np.mean([each[key] for each in errors])) for key in errors[0]}
    return Timing(warm, max(0, seconds[0] - float(np.median(warm))), notes=notes | {"data": size})


def default(name: str, dim: int, n: int, device: str) -> Timing:
    """One fit with no options, after a small one as a warm-up. All the cores make its data."""
    truth, cores = problem(name, dim), os.cpu_count() or 1
    with ProcessPoolExecutor(cores, get_context("spawn")) as pool:
        parts = [*pool.map(truth.observe, [n // cores] * cores, range(cores))]
    data = snapsde.Snapshots(truth.times, [*map(np.concatenate, zip(*(part.clouds for part in parts), strict=True))])
    small = snapsde.fit(problem(name).observe(500, 0), steps=2, device=device)
    fit = snapsde.fit(data, device=device)
    found = final_scores(fit, truth, pooled(data))
    notes = {key: found[key] for key in ("drift_rel_mse_data", "band_coverage", "noise_ratio")}
    return Timing([fit.findings.seconds], small.findings.seconds, notes=notes | {"converged": fit.converged})


def measured(threads: int, work: Callable[..., Timing], *arguments: object) -> Timing:
    """Memory is the process's peak, with Python and PyTorch; on a GPU, the peak that PyTorch holds there."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_alone, threads, work, *arguments).result()


def _alone(threads: int, work: Callable[..., Timing], *arguments: object) -> Timing:
    torch.set_num_threads(threads)
    keep_freed_memory()  # As our commands do. The baselines gain from it too.
    torch.manual_seed(0)
    timing = work(*arguments)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    timing.memory = torch.cuda.max_memory_allocated() if "cuda" in arguments else peak
    return timing
