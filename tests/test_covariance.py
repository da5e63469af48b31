"""The sampling covariance of the features' residual, against its scatter over many data sets."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from conftest import estimator
from snapsde import SDE, Particles, Snapshots
from snapsde.linalg import whitener
from snapsde.losses.features import means
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.rng import Seed
from snapsde.simulation.initial import Empirical, Mixture, Previous
from snapsde.simulation.propagator import Grid

TIMES, N, PATHS, REPEATS = (0, 0.5, 1), 300, 900, 500


def snapshots(kind, rng, n=N):
    """Of dx = dt + 0.7 dB from N(0, 1), for which one time step is exact."""
    same = kind in ("same", "labelled", "same in a window")
    paths = np.cumsum(rng.normal([[[0]], [[0.5]], [[0.5]]], [[[1]], *[[[0.7 * 0.5**0.5]]] * 2], (3, 3, n)), 0)
    clouds = [paths[k, 0 if same else k] for k in range(3)]
    if kind == "weighted":  # A wider sample, weighted back to the population.
        scores = [1.3 * rng.normal(size=n) for _ in TIMES]
        clouds = [t + u * (1 + 0.49 * t) ** 0.5 for t, u in zip(TIMES, scores, strict=True)]
        return Snapshots(TIMES, clouds, "x", weights=[np.exp(-(1 - 1.3**-2) * u**2 / 2) for u in scores])
    clouds = [x[x < 1.2] for x in clouds] if "window" in kind else clouds
    return Snapshots(TIMES, clouds, "x", labelled=kind == "labelled")


@pytest.mark.parametrize("kind", ["fresh", "weighted", "same", "labelled", "in a window", "same in a window"])
@torch.no_grad()
def test_whitened_residuals_have_unit_covariance(kind):
    """With 500 data sets, chance alone spreads the variances of 6 or so directions from about 0.8 to 1.25."""
    rng, sde = np.random.default_rng(0), SDE("v", "0.7", window="x < 1.2" if "window" in kind else None)
    own = estimator(snapshots(kind, rng), sde, same="same" in kind)
    frame, series, theta = own.space.dynamics.frame, own.space.series, torch.ones(1).double()
    law = Mixture.of(0.0, theta, -frame.centre / frame.scale, 1 / frame.scale[None]) if sde.window else None
    experiment = own.experiment(law)
    experiment, theta = experiment.on(Grid.over(experiment.grid.times, 1, fixed=True)), experiment.start.after(theta)
    loss, omegas, residuals = feature_loss(experiment, series, 2), [], []
    for repeat in range(REPEATS):
        data = snapshots(kind, rng)
        logarithms = [torch.tensor(each).log().float() for each in data.weights] or [None] * 3
        clouds = tuple(map(Particles, (frame.inward(x).float() for x in data.clouds), logarithms))
        start = law or (Previous(0, clouds[:-1], True, False) if series.same else Empirical(0, clouds[0]))
        ensemble = Ensemble.of(replace(experiment, start=start), loss, PATHS, Seed(repeat))
        seen = means(loss.sums(experiment.targets(replace(series, clouds=clouds))))
        residuals.append(ensemble.means(theta[None])[0] - seen)
        omegas += [ensemble.covariances(theta)[0]] if repeat < 40 else []
    white = whitener(torch.stack(omegas).mean(0))
    variances = torch.linalg.eigvalsh((white @ torch.stack(residuals, 1)).cov())
    assert 0.72 < variances.min() < variances.max() < 1.35
    assert variances.mean() == pytest.approx(1, abs=0.1)
