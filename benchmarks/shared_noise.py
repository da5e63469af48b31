"""The default fit beside one with a diagonal diffusion, where noise is shared and where not. See docs/evidence.md."""

import argparse
import time
from itertools import product

import numpy as np
import pandas as pd

import snapsde
from snapsde.problems import formless
from snapsde.problems.scores import pooled

CASES = {
    "double wells, 2D": (formless.Wells, 2, 3000),
    "double wells, 5D, 1,000 points": (formless.Wells, 5, 1000),
    "van der Pol oscillator": (formless.VanDerPol, 2, 3000),
    "genes with three stable states": (formless.Tristable, 2, 3000),
    "switch, 2D": (formless.Switch, 2, 3000),
}


def scores(case: str, correlation: float, diffusion: str, seed: int) -> dict[str, float]:
    kind, dim, n = CASES[case]
    root = kind.level * np.linalg.cholesky((1 - correlation) * np.eye(dim) + correlation)
    truth = type("Shared", (kind,), {"diffusion": lambda self: root})(dim)
    data, began = truth.observe(n, seed), time.process_time()
    fit = snapsde.fit(data, snapsde.SDE(diffusion=diffusion), seed=seed)
    seconds, x = time.process_time() - began, pooled(data)[::10]
    error = fit.drift(x) - truth.drift(x)
    return {
        "error": np.square(error).sum() / np.square(truth.drift(x)).sum(),
        "coverage": np.mean(abs(error) < 1.96 * fit.drift_stderr(x)),
        "full": fit.sde.diffusion == "full",
        "seconds": seconds,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs=2, type=int, default=[20, 22], metavar=("FIRST", "END"))
    keys = product(CASES, (0, 0.8), ("diagonal", "auto"), range(*parser.parse_args().seeds))
    table = pd.DataFrame({key: scores(*key) for key in keys}).T.astype(float)
    print(table.groupby(level=[0, 1, 2], sort=False).mean().round(4).to_string())


if __name__ == "__main__":
    main()
