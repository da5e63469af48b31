"""How far a fit's matrices and tracks are from the truth, by the measures of Hathcock et al."""

from collections.abc import Callable

import numpy as np
import torch

from snapsde.analysis.fit import Fit
from snapsde.data.snapshots import Array, Snapshots
from snapsde.problems.followed import CirculatingOU, Followed
from snapsde.simulation import flow

DIFFERENCE = 0.01


def mean_jacobian(field: Callable[[Array], Array], points: Array) -> Array:
    """(d, d), over the points: what the paper compares with a linear drift's matrix."""
    steps = DIFFERENCE * np.eye(points.shape[1])
    return np.stack([(field(points + step) - field(points - step)).mean(0) for step in steps], 1) / (2 * DIFFERENCE)


def diffusivity(g: Array) -> Array:
    """D, from G."""
    return g @ g.swapaxes(-1, -2) / 2


def matrix_scores(fit: Fit, truth: Followed, points: Array) -> dict[str, float]:
    """docs/sweeps.md defines each. A diffusion that was given, or a fit that refused, has none."""
    if fit.findings.refusal:
        return {}
    found, slope = {}, mean_jacobian(fit.drift, points)
    pairs = {"drift": (slope[None], mean_jacobian(truth.drift, points)[None])}
    if fit.dynamics.diffusion.size:
        fitted, true = pairs["diffusion"] = diffusivity(fit.diffusion(points)), diffusivity(truth.noise(points))
        found["diffusion_trace"] = fitted.sum(0).trace() / true.sum(0).trace()
    for name, (fitted, true) in pairs.items():
        found[f"{name}_matrix"] = np.linalg.norm(fitted - true) / np.linalg.norm(true)
        found[f"{name}_entry"] = np.abs(fitted - true).mean(0).max() / np.linalg.norm(true.mean(0))
    if isinstance(truth, CirculatingOU):
        a, rest = truth.matrix, truth.covariance
        found["rotation_found"] = _share(rest @ slope.T - slope @ rest, a @ rest - rest @ a.T)
        pull = diffusivity(truth.diffusion()) @ np.linalg.inv(rest)
        found["prediction_bias"] = _share(mean_jacobian(lambda x: _expected_velocity(fit, x), points) + a, pull)
    return {name: float(value) for name, value in found.items()}


def _share(found: Array, true: Array) -> float:
    return float((found * true).sum() / (true**2).sum())


def _expected_velocity(fit: Fit, x: Array) -> Array:
    """How the method expects a particle to move: eq. 12 for the flow, in the middle of the record, or else eq. 13."""
    if fit.score is None:
        return fit.drift(x)
    frame = fit.dynamics.frame
    field = flow.velocity(fit.dynamics, fit.theta, fit.score, torch.float64)
    return (field(frame.inward(x)[None], frame.scale.new_tensor(0.5))[0] * frame.unit("drift")).T.numpy()


def links_found(fit: Fit, labelled: Snapshots) -> float:
    """The share of the true links between adjacent snapshots that are in the fit's tracks."""
    assert fit.tracks is not None
    first = np.cumsum([0, *labelled.counts])[np.searchsorted(labelled.times, fit.tracks.time)]
    particle = np.concatenate(labelled.ids)[first + fit.tracks.point]
    right = (np.diff(particle) == 0) & fit.tracks.probability.notna().to_numpy()[1:]
    return float(right.sum() / sum(np.isin(a, b).sum() for a, b in zip(labelled.ids, labelled.ids[1:], strict=False)))
