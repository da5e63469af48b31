"""From snapshots, a model, a method and `fit`'s options to an estimator. What does not go together is refused."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch

from snapsde.data.frame import Frame
from snapsde.data.series import Series
from snapsde.data.snapshots import FRESH_ONLY, MAX_SNAPSHOTS, Snapshots
from snapsde.errors import InputError
from snapsde.estimators.bayes import Bayes
from snapsde.estimators.estimator import Estimator
from snapsde.estimators.framing import framed
from snapsde.estimators.likelihood import Likelihood
from snapsde.estimators.method import CARRIED, Method
from snapsde.estimators.moments import Moments
from snapsde.estimators.presets import preset
from snapsde.estimators.regression import EnsembleRegression
from snapsde.estimators.sparse import SparseLikelihood, SparseMoments
from snapsde.inference.estimate import Estimate
from snapsde.model.basis import Basis
from snapsde.model.dynamics import Dynamics
from snapsde.model.inputs import Inputs
from snapsde.model.process import MOST_DIMENSIONS
from snapsde.model.sde import SDE
from snapsde.model.window import regions
from snapsde.objectives.bounds import Bounds, Limits
from snapsde.objectives.space import ParameterSpace
from snapsde.optimize.monitor import Monitor
from snapsde.rng import Seed

MIN_POINTS = 10
SHARING_DIMENSIONS = 10
"""In more, a full diffusion is not tried unasked: each of its entries costs a Jacobian one more simulation."""
LIKELIHOOD_DIMENSIONS = 24
FEW_COLUMNS = 3
PACE = 20
"""A likelihood's unit of time is at most this many gaps, so that a long record's fields are of about unit size."""


@dataclass(frozen=True)
class Options:
    """As for `fit`. `settings` replace those of whichever method runs.

    `unseen_start` says that the initial distribution is what is sought, or lies before the snapshots.
    """

    budget: str
    settings: Mapping[str, Any]
    seed: int
    device: torch.device
    same: bool
    t0: float
    unseen_start: bool
    init: Mapping[str, float]
    bounds: Limits


def assembled(data: Snapshots, sde: SDE, method: str | Method, options: Options, monitor: Monitor) -> Estimator:
    """`data` lie within any window."""
    if isinstance(method, str):
        method = preset(method, not sde.networks, options.budget, sum(data.counts) / len(data.counts), data.dim)
        method = method.suited(sde, options.same, data.labelled, options.unseen_start)
    elif options.same and (method.start == "first" or options.settings.get("transition") in CARRIED):
        method = replace(method, start="previous")
    if sde.hidden and not method.likelihood and (method.start == "previous" or sde.processes):
        method = replace(method, start="learned")  # A later snapshot does not show where they are.
    method = replace(method, **options.settings)
    either = method.transition == "flow" or method.loss == "transport"
    same = options.same or method.pairs or (method.start == "previous" and not either)
    sde = method.model(sde, same, bool(data.sizes or data.growth_prior))
    _check_design(data, sde, method, same, options.t0)
    if sde.sparse and options.bounds:
        raise InputError("--sparse chooses among terms that may take any value. Leave out --bounds.")
    _check(data, sde, method, same, options.t0)

    where = torch.device("cpu") if method.likelihood else options.device  # Searches for neighbours run there.
    frame = Frame.identity(data.columns, where) if method.published else Frame.around(data, where)
    if method.likelihood and sde.drift != "neural-time":
        frame = replace(
            frame,
            span=min(
                frame.span, PACE * float(np.median([data.times[b] - data.times[a] for a, b in data.conditions.gaps]))
            ),
        )
    frame = framed(data, sde, frame)
    series = series_of(data, sde, frame, options.seed, same, method.pairs)
    for t, cloud in zip(data.times, series.clouds, strict=True):
        if data.weights and (worth := cloud.effective_count) < MIN_POINTS - 1e-6:
            raise InputError(f"At t = {t:g}, the weights leave {worth:.1f} points of the {MIN_POINTS} needed.")
    bayes = sde.processes and method.optimiser == "gauss-newton"
    epochs = bayes and method.start != "learned" and len(data.times) > 2 and not data.conditions.names
    basis = Basis.of(series, Inputs(frame), epochs) if sde.processes else None
    dynamics = sde.build(frame, method.architecture, data.times, basis)
    if not dynamics.size and method.start != "learned":
        raise InputError("The equation has no unknowns. Name a parameter in it, or use start=learned.")
    space = ParameterSpace(dynamics, series, Bounds.of(dynamics, options.bounds) if options.bounds else None)
    simpler = _simpler(sde, method, dynamics, same, options)
    pilot = partial(_piloted, data, simpler, options) if simpler else None
    parts = method, space, monitor, Seed(options.seed), frame.time(options.t0), options.init, pilot
    if bayes:
        optional = sde.grows == "auto" and not (data.sizes or data.growth_prior)
        sharing = sde.diffusion == "auto" and not method.published and _may_share(space)
        return Bayes(*parts, optional=optional, sharing=sharing)
    if sde.sparse:
        return (SparseLikelihood if method.likelihood else SparseMoments)(*parts)
    return (Likelihood if method.likelihood else EnsembleRegression if method.optimiser == "adam" else Moments)(*parts)


def _may_share(space: ParameterSpace) -> bool:
    """Whether a full G can stand in for the diagonal one."""
    frame = space.dynamics.frame
    apart = frame.counts or frame.hidden or frame.jumps or frame.walls or frame.vary or space.bounds
    return 1 < frame.dim <= SHARING_DIMENSIONS and not apart


def series_of(data: Snapshots, sde: SDE, frame: Frame, seed: int, same: bool, pairs: bool) -> Series:
    windows = regions(sde.window, data.columns, data.times)
    tapers = [region.taper(cloud, frame.visible) for region, cloud in zip(windows, data.clouds, strict=False)]
    return Series.of(data, frame.visible, seed, same, pairs, tapers)


def _piloted(data: Snapshots, sde: SDE, options: Options) -> Estimate:
    return assembled(data, sde, "moments", replace(options, settings={}), Monitor()).estimate()


def _simpler(sde: SDE, method: Method, dynamics: Dynamics, same: bool, options: Options) -> SDE | None:
    """The model for a pilot, if there is to be one.

    Formulas are first fitted with no growth. A network's noise comes from a Gaussian process wherever snapshots hold
    it only weakly: training prefers a gentle field, and that needs no noise to hold a cloud together.
    """
    if method.optimiser == "gauss-newton":
        formulas = replace(
            sde, growth="none", pair_potential=None if sde.pair_potential == "gp" else sde.pair_potential
        )
        return formulas if sde.processes and not sde.flexible and dynamics.names else None
    weak = method.loss == "transport" or (method.loss == "features" and dynamics.frame.dim > FEW_COLUMNS)
    plain = not (same or options.init or options.bounds or method.published) and dynamics.frame.dim <= MOST_DIMENSIONS
    return (
        replace(sde, drift="gp", growth=sde.grows)
        if sde.neural and dynamics.diffusion.names and weak and plain
        else None
    )


def _check_design(data: Snapshots, sde: SDE, method: Method, same: bool, t0: float) -> None:
    """Conditions, hidden coordinates, domains and pair potentials."""
    design, simulated = data.conditions, method.optimiser == "gauss-newton"
    if len(data.times) > MAX_SNAPSHOTS and not method.likelihood:
        raise InputError(
            f"There are {len(data.times):,} snapshots, and {method.name} takes at most {MAX_SNAPSHOTS}. Is the time "
            "column right? For a film, give --id or --same-particles. Otherwise round the times into bins."
        )
    uses = {"--condition": design.names, "--hidden": sde.hidden, "--periodic": sde.periodic}
    for option in (option for option, given in uses.items() if given):
        if sde.networks:
            raise InputError(f"A network cannot be used with {option}. Use --drift gp, or formulas.")
        if not (simulated or method.likelihood):
            raise InputError(f"{method.name} cannot be used with {option}. Use moments.")
    if sde.walls and method.transition in CARRIED and not method.likelihood:
        raise InputError(f"The transition {method.transition} has no walls. Use moments.")
    if sde.pair_potential == "gp" and not simulated:
        raise InputError("A pair potential with no formula needs --method moments, and a drift that is no network.")
    if sde.hidden and method.start == "previous" and not method.likelihood:
        raise InputError("Hidden coordinates are not known at a later snapshot. Use start=first or start=learned.")
    if design.names and t0 < data.times[0]:
        raise InputError("With conditions, particles start at the snapshots' own times. Leave out --t0.")
    if same and design.shared:
        raise InputError("The same particles cannot start two conditions. Give --no-shared-start.")
    if design.names and method.pairs and method.start == "learned":
        raise InputError(
            f"With conditions, {method.name} cannot match pairs from a learned start. Use --method pairings, or "
            "--same-particles in place of --id."
        )


def _check(data: Snapshots, sde: SDE, method: Method, same: bool, t0: float) -> None:
    if same and (data.weights or data.replicates or data.sizes or data.growth_prior or sde.grows != "none"):
        raise InputError(FRESH_ONLY)
    method.check(sde, data.columns, data.times)
    if data.growth_prior and sde.grows not in ("auto", "gp"):
        raise InputError("A growth prior is the mean of a Gaussian process. Use --growth gp, or leave the prior out.")
    if data.sizes and sde.grows != "none" and (sde.window or sde.observation or t0 < data.times[0]):
        raise InputError(
            "Sizes count the whole population from the first snapshot on, so they cannot be used with a window, an "
            "observation of your own or an earlier t0."
        )
    if method.likelihood and sde.flexible and data.dim > LIKELIHOOD_DIMENSIONS:
        raise InputError(
            f"By {method.name}, a Gaussian process takes at most {LIKELIHOOD_DIMENSIONS} coordinates, and there are "
            f"{data.dim}. Use --method moments, or another --drift."
        )
    for t, count in zip(data.times, data.counts, strict=True):
        if count < MIN_POINTS and not method.likelihood:
            raise InputError(f"The snapshot at t = {t:g} has {count} point(s), and each needs at least {MIN_POINTS}.")
    if t0 < data.times[0] and method.start != "learned":
        raise InputError("These settings start from the snapshots. For an earlier t0, use start=learned.")
    if method.pairs and not data.labelled:
        raise InputError("Matching pairs needs labelled particles. Name their column with --id (in Python, id=).")
    if method.pairs and data.ragged and not method.likelihood:
        raise InputError(
            f"With ids, {method.name} needs every particle at every time. pairings does not. Otherwise leave out --id."
        )
    if (
        same
        and method.loss == "features"
        and sde.window is None
        and sde.observation is None
        and len({*data.counts}) > 1
    ):
        raise InputError(
            f"For moments these cannot be the same particles: the snapshots' sizes differ, {[*data.counts]}."
        )
