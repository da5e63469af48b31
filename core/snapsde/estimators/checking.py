"""The test for a method that has none of its own: the features of `moments`, at that method's estimate."""

import math
from dataclasses import replace

import torch

from snapsde.estimators.estimator import Estimator
from snapsde.estimators.method import Method
from snapsde.estimators.moments import Moments
from snapsde.inference.error_bars import WRONG
from snapsde.inference.estimate import Estimate
from snapsde.inference.goodness import GoodnessOfFit, located, tested
from snapsde.objectives import replicates
from snapsde.objectives.ensemble import Ensemble, feature_loss
from snapsde.optimize.monitor import Monitor
from snapsde.rng import Stream

PATHS, PER_POINT = (2**13, 2**17), 16
"""The fewest and the most, and how many for each point of a snapshot."""
SURE, LARGE = 4.0, 0.15
"""A parameter is off if it lies so many standard errors from the best fit, and that is this share of its term."""
MOST_NAMED = 3
OFF = "{} ended far from the best fit of this model: {}. Use --method moments."


def feature_test(ensemble: Ensemble, by: Estimator, theta: torch.Tensor, misfit: float | None) -> GoodnessOfFit:
    """At θ, with no degree of freedom spent. `misfit` is as for a forecast."""
    loss, series, ahead = ensemble.loss, by.space.series, ensemble.forecast(theta, misfit)
    white, deviations = ahead.white, replicates.of_residual(ensemble, series, theta)
    test = tested(ahead.chi2(loss), len(white), None if deviations is None else deviations @ white.T)
    shape = ensemble.experiment.matched(series), len(series.clouds[0].x)
    return located(test, loss.features, white, ahead.means - loss.target, deviations, *shape)


def checked(by: Estimator, found: Estimate) -> Estimate:
    """An estimate that is less exact than the data fails this test even if the model is right.

    So named parameters that fail it are refitted by `moments`. The test is then that fit's, and an estimate far from
    that one has not converged.
    """
    dynamics, series, law = by.space.dynamics, by.space.series, found.experiment.start
    if not found.theta.isfinite().all():
        return found.without("the goodness of fit, because the fit diverged")
    same = series.same and len({cloud.count for cloud in series.clouds}) == 1
    learned = law.learned and bool(dynamics.observations or not dynamics.size)
    method = Method("moments", "learned" if learned else "previous" if same else "first")
    space = replace(by.space, series=replace(series, same=same), pinned=())
    moments = Moments(method, space, Monitor(), by.seed, by.t0, by.init)
    experiment = moments.experiment(law if learned else None)
    theta, paths = experiment.start.after(found.theta), min(max(PER_POINT * series.clouds[0].count, PATHS[0]), PATHS[1])
    loss = feature_loss(experiment, space.series, method.order)
    ensemble = Ensemble.of(experiment.resolved(theta), loss, paths, by.seed.of(Stream.FORECAST))
    misfit = float((loss.regularised(paths).white @ (ensemble.means(theta[None])[0] - loss.target)).square().mean())
    if not math.isfinite(misfit):
        return found.without("the goodness of fit, because the paths of this fit are not finite")
    found = replace(found, test=(test := feature_test(ensemble, moments, theta, misfit if misfit > WRONG else None)))
    if not (test.rejected and found.converged and dynamics.size) or dynamics.networks:
        return found
    best = moments.attempt([found.theta])
    return found if best.refusal or not best.test else _beside(replace(found, test=best.test), best, moments, by.method)


def _beside(found: Estimate, best: Estimate, moments: Moments, method: Method) -> Estimate:
    space, dynamics = moments.space, moments.space.dynamics
    if best.errors is None or not best.converged:
        return found
    ours, theirs, sizes = dynamics.report(found.theta), dynamics.report(best.theta), torch.zeros_like(best.errors)
    for term, slots in dynamics.named.items():
        sizes[slots] = space.joined([space.field(term, best.theta[slots])]).norm()
    shares = (
        space.effects(best.theta)
        * (ours - theirs).abs()
        / dynamics.report_jacobian(best.theta).diagonal().abs()
        / sizes
    )
    off = [
        f"{name} is {ours[i]:.3g}, where moments gives {theirs[i]:.3g} ± {best.errors[i]:.2g}"
        for i, name in enumerate(dynamics.names)
        if shares[i] > LARGE and abs(ours[i] - theirs[i]) > SURE * best.errors[i] and name not in best.undetermined
    ]
    return (
        replace(found, converged=False).warned(OFF.format(method.name, "; ".join(off[:MOST_NAMED]))) if off else found
    )
