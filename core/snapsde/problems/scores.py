"""How far an equation is from the truth, by the measures of Yang et al."""

from functools import cache

import numpy as np
from torch.quasirandom import SobolEngine

from snapsde.analysis.fit import Fit
from snapsde.data.snapshots import Array, Snapshots
from snapsde.problems import circuits
from snapsde.problems.calibration import Forecast
from snapsde.problems.followed import Followed
from snapsde.problems.formless import Formless, Switch, committed
from snapsde.problems.matrices import matrix_scores
from snapsde.problems.problem import Problem
from snapsde.results.equation import Equation

SCORES = (
    "drift_rel_ise",
    "drift_rel_mse_data",
    "drift_rel_l2_mean",
    "drift_rel_l2_max",
    "diffusion_mse",
    "diffusion_abs_mean",
    "diffusion_abs_max",
)
OCCASIONAL = (
    "drift_rel_mse_dense",
    "drift_parameters_rel_rms",
    "drift_parameters_bias",
    "diffusion_rel_rms",
    "measurement_noise_rel",
    "density_ise",
    "kernel_ise",
    "forecast_ise",
    "p_value",
    "drift_matrix",
    "drift_entry",
    "diffusion_matrix",
    "diffusion_entry",
    "diffusion_trace",
    "rotation_found",
    "prediction_bias",
    "links_found",
    "band_coverage",
    "noise_ratio",
    "growth_correlation",
    "committed",
    "interval_coverage",
    "parameters_rel_max",
    "prediction_coverage",
    "rejected",
    "exact_terms",
    "average_precision",
    *circuits.SCORES,
    "held_out_energy",
    "forecast_energy",
    "w1",
    "stopped_at",
)
"""Scores that only some problems, models or methods have."""
DENSE = 0.05
CELL = 0.25
NODES = 4096
DATA_POINTS = 30_000
BAND_POINTS = 3000


def pooled(data: Snapshots) -> Array:
    """The same share of each snapshot, about `DATA_POINTS` in all."""
    stride = 1 + sum(data.counts) // (DATA_POINTS + 1)
    return np.concatenate([cloud[::stride] for cloud in data.clouds], dtype=np.float64)


def scores(equation: Equation, truth: Problem, points: Array) -> dict[str, float]:
    """docs/sweeps.md defines each. `points` are where the data lie."""

    def squares(x: Array, weights: Array) -> tuple[Array, Array]:
        true = truth.drift(x)
        return weights @ (equation.drift(x) - true) ** 2, weights @ true**2

    nodes, weights = _cube(truth.dim)
    inner, outer, near = squares(2 * nodes, weights), squares(3 * nodes, weights), squares(points, np.ones(len(points)))
    l2 = np.sqrt(outer[0] / outer[1])
    true, fitted = (g(points[:: 1 + len(points) // 256]) for g in (truth.noise, equation.diffusion))
    errors = np.abs(fitted - true)[:, true.any(0) | fitted.any(0)]
    drift = inner[0].sum() / inner[1].sum(), near[0].sum() / near[1].sum(), l2.mean(), l2.max()
    return dict(zip(SCORES, map(float, (*drift, np.mean(errors**2), errors.mean(), errors.mean(0).max())), strict=True))


def final_scores(fit: Fit, truth: Problem, points: Array) -> dict[str, float]:
    """`scores`, and those of the `OCCASIONAL` ones that need no densities."""
    found = scores(fit, truth, points) | ({} if fit.p_value is None else {"p_value": fit.p_value})
    if truth.dim <= 2 and len(dense := _dense(points)):
        found["drift_rel_mse_dense"] = scores(fit, truth, dense)["drift_rel_mse_data"]
    if isinstance(truth, Followed):
        found |= matrix_scores(fit, truth, points)
    if isinstance(truth, Formless):
        found |= _formless_scores(fit, truth, points[:: 1 + len(points) // BAND_POINTS])
    values, true = truth.relabel(fit.values), truth.parameters(fit.sde)
    scored = {
        "drift": "drift_parameters_rel_rms",
        "diffusion": "diffusion_rel_rms",
        "measurement noise": "measurement_noise_rel",
    }
    for term in (term for term in fit.dynamics.named if term.role in scored):
        if errors := [values[name] / true[name] - 1 for name in term.names if true.get(name)]:
            found[scored[term.role]] = float(np.sqrt(np.mean(np.square(errors))))
            if term is fit.dynamics.drift:
                found["drift_parameters_bias"] = float(np.mean(errors))
    return found


def interval_scores(fit: Fit, true: dict[str, float]) -> dict[str, float]:
    """A parameter that gets no interval is not covered."""
    ends = fit.intervals
    covered = {
        f"covered/{name}": float((own := ends.get(name)) is not None and own[0] <= value <= own[1])
        for name, value in true.items()
    }
    errors = [abs(fit.values[name] / value - 1) for name, value in true.items() if name in fit.values and value]
    return (
        covered | {"interval_coverage": float(np.mean([*covered.values()])), "parameters_rel_max": max(errors)}
        if true
        else {}
    )


def selection_scores(fit: Fit, true: dict[str, float]) -> dict[str, float]:
    """Whether a sparse fit has just the true terms, and how well it ranks those that link the columns."""
    kept = {*fit.inclusion} - {*fit.findings.dropped}
    own = {f"f_{column}[{term}]" for column in fit.columns for term in ("1", column)}
    links = sorted({*fit.inclusion} - own)
    precision = circuits.average_precision(np.array([*map(fit.inclusion.get, links)]), np.isin(links, [*true]))
    return {"exact_terms": float(kept == {*true} & {*fit.inclusion}), "average_precision": precision}


def prediction_scores(fit: Fit, truth: Forecast) -> dict[str, float]:
    """Whether the band of each coordinate's mean holds the true one, at each horizon. And the test's verdict."""
    if fit.findings.refusal:
        return {}
    bands, true = fit.bands(truth.horizons), truth.true_means().ravel()
    covered = ((bands.low <= true) & (true <= bands.high)).astype(float)
    each = {f"predicted/{t:g}": float(own.mean()) for t, own in covered.groupby(bands.time)}
    return each | {"prediction_coverage": float(covered.mean()), "rejected": float((fit.p_value or 0) < 0.05)}


def _formless_scores(fit: Fit, truth: Formless, x: Array) -> dict[str, float]:
    fitted, true = (np.square(g(x[:256])).sum((1, 2)).mean() for g in (fit.diffusion, truth.noise))
    found = {"noise_ratio": float(np.sqrt(fitted / true))}
    if np.isfinite(errors := fit.drift_stderr(x)).all():
        found["band_coverage"] = float(np.mean(abs(fit.drift(x) - truth.drift(x)) <= 1.96 * errors))
    if (rate := truth.growth(x)) is not None:
        found["growth_correlation"] = float(np.corrcoef(own, rate)[0, 1]) if np.ptp(own := fit.growth(x)) else 0.0
    if isinstance(truth, Switch):
        first = fit.dynamics.frame.outward(fit.seen[0])
        found["committed"] = committed(lambda starts: fit.simulate(starts, [truth.times[0], truth.times[-1]])[1], first)
    return found


def _dense(points: Array) -> Array:
    """Those where the density of them all, in cells of side `CELL`, is at least `DENSE`: section 4.3."""
    _, cell, counts = np.unique(np.floor(points / CELL), axis=0, return_inverse=True, return_counts=True)
    return points[counts[cell.ravel()] >= DENSE * len(points) * CELL ** points.shape[1]]


@cache
def _cube(dim: int) -> tuple[Array, Array]:
    """Nodes and weights on [-1, 1]ᵈ: Gauss-Legendre's up to 3D, and a Sobol sequence beyond."""
    if dim > 3:
        return 2 * SobolEngine(dim, scramble=True, seed=0).draw(NODES).double().numpy() - 1, np.ones(NODES)
    x, w = np.polynomial.legendre.leggauss(min(64, round(NODES ** (1 / dim))))
    index = np.indices([len(x)] * dim).reshape(dim, -1).T
    return x[index], w[index].prod(1)
