"""Error bars for any method, from refits to resampled data."""

from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import replace
from functools import cache, partial

import pandas as pd
import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.data.series import Series
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.method import Method
from snapsde.inference.error_bars import Z, student
from snapsde.inference.estimate import Estimate
from snapsde.optimize.monitor import Monitor
from snapsde.rng import Seed, Stream

FEWEST, MOST = 5, 10_000
PERCENTILES = 100
"""With so many refits, an interval is their middle 95%. With fewer, it is Student's."""
CPU = torch.device("cpu")


@torch.no_grad()
def bootstrapped(
    estimator: Estimator, found: Estimate, count: int, executor: Executor | None, remade: Callable[[], Estimator]
) -> Estimate:
    """Each refit has a seed of its own, so the chance in the method counts too.

    An `executor`'s workers have the estimator `remade`, since it cannot be sent to them.
    """
    if found.refusal:
        return found
    dynamics, monitor = found.experiment.dynamics, Monitor()
    monitor.report = estimator.monitor.report
    if executor:
        refits = [*executor.map(partial(_refit_elsewhere, remade, found.theta), range(count))]
    else:
        own = replace(estimator, monitor=monitor, pilot=estimator.pilot and cache(estimator.pilot))
        refits = [estimator.monitor.once(f"refit-{k}", partial(_refit, own, found.theta, k)) for k in range(count)]
    thetas = [  # A Gaussian process may gain or lose its growth.
        torch.nn.functional.pad(theta, (0, dynamics.size - len(theta))).to(found.theta.device)
        for theta in refits
        if theta.isfinite().all()
    ]
    if len(thetas) < FEWEST:
        return found.warned(f"Only {len(thetas)} of the {count} refits gave an answer, so the bootstrap was not used.")
    values, each = dynamics.report(found.theta), torch.stack([*map(dynamics.report, thetas)])
    errors = each.std(0) if len(values) else values
    if estimator.pilot and found.errors is not None:  # What the pilot fixed is the same in every refit.
        errors = errors.fmax(found.errors)
    reach = Z * student(len(thetas)) ** 0.5 * errors
    intervals = torch.stack([values - reach, values + reach], 1)
    if len(thetas) >= PERCENTILES and len(values) and not estimator.pilot:
        intervals = each.quantile(each.new_tensor([0.025, 0.975]), 0).T
    return replace(found, errors=errors, intervals=intervals, draws=torch.stack(thetas), refits=len(thetas))


@torch.no_grad()
def _refit(estimator: Estimator, theta: Tensor, turn: int) -> Tensor:
    """It is NaN if there is no answer."""
    seed = Seed(int(estimator.seed.of(Stream.BOOTSTRAP, turn)))
    space = replace(estimator.space, series=_resampled(estimator, theta, seed.on(CPU)))
    again = replace(estimator, space=space, seed=seed)
    with again.threads():
        refit = again.within_bounds(again.attempt(again.starts))
    return theta.new_full((1,), torch.nan) if refit.refusal else refit.theta


def _refit_elsewhere(remade: Callable[[], Estimator], theta: Tensor, turn: int) -> Tensor:
    return _refit(remade(), theta, turn).cpu()


def _resampled(estimator: Estimator, theta: Tensor, rng: torch.Generator) -> Series:
    """Whole tracks, whole replicates, or else single points, drawn with replacement."""
    series = estimator.space.series
    if series.same and not series.ids:
        return _simulated(estimator, theta, rng)
    if units := series.ids or series.groups:
        known = torch.cat(units).unique().cpu()
        chosen = pd.Series(known[torch.randint(len(known), known.shape, generator=rng)].numpy(), name="unit")
        rows, labels = map(list, zip(*(_rows(own, chosen, rng, bool(series.ids)) for own in units), strict=True))
        series = replace(series, **{"ids" if series.ids else "groups": (*labels,)})  # type: ignore[arg-type]
    else:
        rows = [torch.randint(cloud.count, (cloud.count,), generator=rng) for cloud in series.clouds]
    clouds = tuple(cloud[own.to(cloud.x.device)] for cloud, own in zip(series.clouds, rows, strict=True))
    return replace(series, clouds=clouds, rates=tuple(map(Tensor.__getitem__, series.rates, rows)))


def _rows(units: Tensor, chosen: pd.Series, rng: torch.Generator, in_line: bool) -> tuple[Tensor, Tensor]:
    """One snapshot's rows of the `chosen` units, with their new labels. If it has none of them, it stays as it is."""
    table = chosen.reset_index().merge(pd.Series(units.cpu().numpy(), name="unit").reset_index(), on="unit")
    if table.empty:
        return torch.arange(len(units)), units
    labels, rows = torch.tensor(table[["index_x", "index_y"]].to_numpy()).T
    order = torch.arange(len(rows)) if in_line else torch.randperm(len(rows), generator=rng)
    return rows[order], labels[order].to(units.device)


def _simulated(estimator: Estimator, theta: Tensor, rng: torch.Generator) -> Series:
    """Unlabelled particles cannot be drawn again, so the fit carries the first ones on (a parametric bootstrap)."""
    series = estimator.space.series
    experiment = replace(estimator, method=Method("moments")).experiment().resolved(theta)
    noise, clouds = Seed(rng.initial_seed()).of(Stream.BOOTSTRAP).on(theta.device), [*series.clouds]
    made = experiment.simulate(theta[None], experiment.pool(0), noise)
    for k, cloud in zip(experiment.matched(series), made, strict=True):
        z = estimator.space.dynamics.frame.visible.domain.wrapped(cloud.single().thinned(noise))
        clouds[k] = Particles(z[:, torch.randperm(z.shape[1], generator=rng).to(z.device)])
    return replace(series, clouds=(*clouds,))
