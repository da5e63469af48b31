"""A fitted system with some coordinates or genes held, or some parameters changed; and the shift that this makes."""

import warnings
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from snapsde.analysis.destinations import Chooser, Destinations
from snapsde.analysis.ensemble import Ensemble, scatter
from snapsde.data.particles import Particles
from snapsde.errors import InputError, number, unknown
from snapsde.model.clamp import Clamp
from snapsde.results.findings import Parameter
from snapsde.results.fit import BAND_DRAWS, Fitted
from snapsde.results.prediction import Z
from snapsde.rng import generator

DRAWS = 64
PATHS, DRAW_PATHS = 8192, 256
FAINT = 0.05
"""A gene with less of its variance in the principal components would drag them far beyond the data."""
ITERATIONS = 6


def perturbed[Changed: Fitted](fit: Changed, clamp: Mapping[str, float], params: Mapping[str, float]) -> Changed:
    if fit.findings.refusal:
        raise InputError(fit.findings.refusal)
    if not (isinstance(clamp, Mapping) and isinstance(params, Mapping) and (clamp or params)):
        raise InputError('Give a change, as clamp={"x": 0} or params={"k": 2}.')
    held = fit.findings.clamp | {name: number(f"The value of {name}", value) for name, value in clamp.items()}
    fit = _with_parameters(fit, _named(fit, params)) if params else fit
    return restored(replace(fit.extrapolating(), findings=replace(fit.findings, clamp=held)))


def restored[Changed: Fitted](fit: Changed) -> Changed:
    """With the dynamics that its findings describe."""
    held, how, frame = fit.findings.clamp, fit.preparation, fit.dynamics.frame
    if not (held or fit.findings.changed):
        return fit
    dynamics = fit.dynamics.extrapolating(fit.theta)
    if held:
        rows, offsets = map(torch.tensor, how.readout([*held], frame.columns))
        values = rows.new_tensor([_prepared(fit, name, value) for name, value in held.items()])
        dynamics = dynamics.holding(Clamp.of(rows, values - offsets, frame))
    return replace(fit, dynamics=dynamics)


def _prepared(fit: Fitted, name: str, value: float) -> float:
    """A value in the table's own units, as the fit has it."""
    how, frame = fit.preparation, fit.dynamics.frame
    own = name in how.columns and (how.axes is None or name not in frame.columns)
    if (
        own
        and how.axes is not None
        and how.captured is not None
        and (share := how.captured[how.columns.index(name)]) < FAINT
    ):
        raise InputError(
            f"The principal components hold only {share:.1%} of the variance of {name}, so this fit cannot say what "
            "holding it would do. Fit more components, or fewer genes."
        )
    low, high = next((ends for column, *ends in frame.walls if column == name), (None, None))
    low = max(low or 0, 0) if (own and how.log1p) or name in frame.floors else low
    value = number(f"The value of {name}", value, -np.inf if low is None else low, np.inf if high is None else high)
    return float(how.scaled(np.float64(value))) if own else value


def _named(fit: Fitted, params: Mapping[str, float]) -> dict[str, float]:
    """A name with a value in each condition sets them all."""
    dynamics, found = fit.dynamics, dict[str, float]()
    for name, value in params.items():
        if name not in dynamics.names and name not in dynamics.copies:
            raise unknown("parameter", name, dynamics.names)
        least = 0 if name in fit.findings.levels else -np.inf
        found |= dict.fromkeys([name] if name in dynamics.names else dynamics.copies[name], number(name, value, least))
    return found


def _set(fit: Fitted, thetas: Tensor, given: dict[str, float]) -> Tensor:
    """Each row with those values, and its other parameters as they were in the data's units."""
    if not given:
        return thetas
    dynamics = fit.dynamics
    wanted = torch.stack([*map(dynamics.report, thetas)])
    wanted[:, [*map(dynamics.names.index, given)]] = wanted.new_tensor([*given.values()])
    theta = dynamics.reporting(thetas[0], wanted[0])
    inverse, thetas = torch.linalg.pinv(dynamics.report_jacobian(theta)), thetas + theta - thetas[0]
    for _ in range(ITERATIONS):
        if (misfit := wanted - torch.stack([*map(dynamics.report, thetas)])).abs().le(1e-9 * wanted.abs()).all():
            break
        thetas[:, : len(inverse)] += misfit @ inverse.T
    return thetas


def _with_parameters[Changed: Fitted](fit: Changed, given: dict[str, float]) -> Changed:
    dynamics, findings = fit.dynamics, fit.findings
    if lost := ", ".join(name for name in findings.undetermined if name not in given):
        raise InputError(f"These data cannot determine {lost}, so the changed system is unknown. Set those too.")
    known = fit.draws is not None or fit.errors is not None
    thetas = _set(fit, torch.cat([fit.theta[None], *[fit.drawn(BAND_DRAWS, 0)] * known]), given)
    findings = replace(
        findings,
        parameters=findings.parameters | {name: Parameter(value, None) for name, value in given.items()},
        changed=findings.changed | given,
        profiles={name: ends for name, ends in findings.profiles.items() if name not in given},
        bounds={name: ends for name, ends in findings.bounds.items() if name not in given},
        dropped=tuple(name for name in findings.dropped if name not in given),
        differences={},
        combinations={},
    )
    errors = None
    if fit.errors is not None:
        kept = fit.errors.new_tensor([name not in given for name in dynamics.names])[:, None]
        errors = torch.linalg.pinv(dynamics.report_jacobian(thetas[0])) @ (
            kept * dynamics.report_jacobian(fit.theta) @ fit.errors
        )
    return replace(fit, theta=thetas[0], errors=errors, draws=thetas[1:] if known else None, findings=findings)


def shift(
    before: Ensemble,
    clamp: Mapping[str, float],
    params: Mapping[str, float],
    times: list[float],
    choose: Chooser | None,
) -> pd.DataFrame:
    """Of each column's mean, and of each fate's share. Both systems have the same draws and the same noise."""
    fit, frame, rows = before.fit, before.fit.dynamics.frame, []
    changed = perturbed(fit, clamp, params)
    after = Ensemble(changed, _set(fit, before.thetas, _named(fit, params)), before.seed)
    z, (start, *_) = fit.setting_out(times, PATHS, generator(before.seed, frame.device))
    when = [frame.date(start), *(max(t, frame.date(start)) for t in times)]
    steps = [own.steps(z, when[0], when[-1]) for own in (before, after)]
    grid = max((own.grid for own in steps), key=lambda grid: grid.steps)
    runs = [
        (
            own.alone.follow(step.on(grid), z[:, : PATHS // 2].repeat_interleave(2, 1), when),
            own.follow(step.on(grid), z[:, :DRAW_PATHS], when),
        )
        for own, step in zip((before, after), steps, strict=True)
    ]
    fates = choose(torch.cat([many[-1].x[0] for many, _ in runs], 1)) if choose else None
    names = [*((name, "mean") for name in fit.columns), *((name, "fate") for name in (fates.names if fates else ()))]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        for k, t in enumerate(times):
            (old, old_drawn), (new, new_drawn) = (
                [_means(own, clouds[k], fates) for clouds in run] for own, run in zip((fit, changed), runs, strict=True)
            )
            change, reach = (new - old)[0], Z * scatter(new_drawn - old_drawn)
            left = before.support.outside(frame.domain.wrapped(runs[1][1][k].x.permute(1, 2, 0).flatten(1)))
            numbers = torch.stack([old[0], new[0], change, change - reach, change + reach], 1).tolist()
            rows += [(t, *name, *own, left) for name, own in zip(names, numbers, strict=True)]
    return pd.DataFrame(rows, columns=["time", "name", "kind", "before", "after", "shift", "low", "high", "outside"])


def _means(fit: Fitted, cloud: Particles, fates: Destinations | None) -> Tensor:
    """(B, d + K), over the paths that have not escaped."""
    z, clamp = cloud.x.movedim(1, 0).flatten(1).double(), fit.dynamics.clamp
    x = fit.unprepared(fit.dynamics.frame.outward(clamp(z) if clamp else z))
    values = torch.tensor(x).view(len(cloud.x), cloud.count, -1)
    weights = (cloud.shares * values.isfinite().all(2))[..., None]
    values = torch.cat([values.nan_to_num(0, 0, 0), *([fates(cloud.x)] if fates else [])], 2)
    return (weights * values).sum(1) / weights.sum(1)
