"""A user's module, whose losses go wrong on request."""

import os
import sys
import time
from pathlib import Path

import numpy as np

from snapsde import SDE
from snapsde.losses.loss import Loss
from snapsde.problems import Problem

STRETCH = 25

if worker := sys.modules.get("snapsde_sweeps.worker"):  # The GPUs that the tests' nodes offer are only logical.
    worker.gpu_fault = lambda: None


class Relaxing(Problem):
    dims = range(1, 2)
    times = (0.0, 0.5)
    model = SDE("-k*x1", "s")
    step = 0.05

    def start(self, n, rng):
        return rng.normal(2, 0.3, (n, 1))

    def drift(self, x):
        return -np.asarray(x)

    def drift_parameters(self):
        return {"k": 1.0}


class Sorted(Loss):
    def __call__(self, clouds, rng):
        seen = self.batches(clouds[0].shape[1], rng).sort().values
        return sum((cloud.sort().values - own).square().mean() for cloud, own in zip(clouds, seen, strict=True))


class Gated(Sorted):
    """While the folder $GATE has a file `shut`, each attempt takes `STRETCH` steps and waits. It logs every step."""

    calls = 0

    def __call__(self, clouds, rng):
        gate, self.calls = Path(os.environ["GATE"]), self.calls + 1
        with (gate / "steps").open("a") as log:
            log.write(".")
        if self.calls > STRETCH and (gate / "shut").exists():
            (gate / f"waiting-{os.getpid()}").touch()
            while (gate / "shut").exists():
                time.sleep(0.05)
        return super().__call__(clouds, rng)


class Raising(Loss):
    def __call__(self, clouds, rng):
        raise ArithmeticError("<b>no</b> good")


class Diverging(Loss):
    def __call__(self, clouds, rng):
        return clouds[0].sum() * float("nan")


class Greedy(Loss):
    def __call__(self, clouds, rng):
        return np.ones(2**57)


class Hoarding(Loss):
    def __call__(self, clouds, rng):
        self.hoard = [np.ones(2**26) for _ in range(14)]  # 7 GiB.
        time.sleep(30)


class Stuck(Loss):
    def __call__(self, clouds, rng):
        time.sleep(600)


class Dying(Loss):
    def __call__(self, clouds, rng):
        os.kill(os.getpid(), 9)
