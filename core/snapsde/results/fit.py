"""A fitted equation, with its error bars, its predictions and its report."""

import math
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.data.series import orders
from snapsde.data.snapshots import MAX_SNAPSHOTS, Array, Snapshots, numbers
from snapsde.errors import MOST_LISTED, InputError, ReadOnly, whole
from snapsde.estimators.assembly import Options
from snapsde.estimators.estimator import Estimator
from snapsde.inference.estimate import Estimate
from snapsde.model.noise import Diagonal
from snapsde.model.pairs import PairForce
from snapsde.model.sde import SDE
from snapsde.model.term import Term
from snapsde.objectives.bounds import Bounds
from snapsde.results import folders, report, storage, tracks
from snapsde.results.equation import Condition, Equation
from snapsde.results.findings import Findings, Parameter
from snapsde.results.prediction import LEAVES, LEFT, Support, band
from snapsde.rng import Seed, Stream, even_normals, generator
from snapsde.simulation.flow import ProbabilityFlow
from snapsde.simulation.initial import Empirical, Several, together
from snapsde.simulation.paths import Paths

KEPT_POINTS = 100_000
"""Of the first snapshot, for `sample` to start from."""
SHOWN_POINTS = 5000
SHOWN_VALUES = 10**6
"""Of each snapshot and of them all, for the report."""
MOST_LOSSES = 500
DRAWS = 100
BAND_DRAWS, BAND_PATHS, CENTRE_PATHS = 256, 256, (2**13, 2**17)
"""For a band: its draws, the paths of each, and the fewest and most pairs of paths of the estimate."""
DIFFERENCE = 1e-4
"""As a share of a standard error."""
LEVEL_POINTS = 1000
"""Of each snapshot, for the mean growth rate."""
BAND_POINTS, BAND_TIMES = 600, 12
"""At which the summary measures the bands."""
ONE_GAP = 10.0
"""In spreads. Two snapshots show neither the way between them nor its speed, so all counts as this far beyond them."""
MAX_PREDICTED = 10**9
"""Times × points × coordinates."""


@dataclass(frozen=True, eq=False, repr=False)
class Fitted(storage.Stored):
    """A fitted equation with its initial distribution, and what the data say about it. It lives on the CPU."""

    @classmethod
    def of(
        cls, estimate: Estimate, by: Estimator, sde: SDE, data: Snapshots, options: Options, why: str, seconds: float
    ) -> Self:
        experiment, series, frame = estimate.experiment, by.space.series, by.space.dynamics.frame
        start = experiment.start
        parts = start.parts if isinstance(start, Several) else [start]
        if start.learned:
            initial = together([part.at(part.after(estimate.theta[:0]).cpu()) for part in parts])  # type: ignore[misc]
        else:
            given = [part for part in parts if isinstance(part, Empirical)]
            firsts = given or [Empirical(series.times[k], series.clouds[k]) for k in series.design.starts]
            initial = together(
                [replace(law, cloud=law.cloud[:KEPT_POINTS].map(lambda x: x.cpu().clone())) for law in firsts]
            )
        values = Equation(experiment.dynamics, estimate.theta).values
        errors = [None] * len(values) if estimate.errors is None else [*map(_finite, estimate.errors.tolist())]
        parameters = {name: Parameter(values[name], error) for name, error in zip(values, errors, strict=True)}
        parameters |= dict.fromkeys(estimate.dropped, Parameter(0.0, None))
        undetermined = values if estimate.refusal else estimate.undetermined
        findings = Findings(
            method=by.method,
            why=why,
            budget=options.budget,
            seed=options.seed,
            device=frame.device.type,
            times=data.times,
            counts=data.counts,
            converged=estimate.converged,
            steps=estimate.steps,
            time_step=estimate.step * frame.span,
            seconds=seconds,
            parameters=parameters | dict.fromkeys(undetermined, Parameter(None, None)),
            test=estimate.test,
            warnings=estimate.warnings,
            refusal=estimate.refusal,
            linked=estimate.tracks.linked if estimate.tracks else None,
            columns=frame.columns,
            combinations={text: Parameter(value, error) for text, value, error in estimate.combinations},
            advice=estimate.advice,
            unseen=estimate.unseen,
            replicates=1 + max((int(own.max()) for own in data.replicates), default=-1),
            weighted=bool(data.weights),
            bounds={name: (_finite(low), _finite(high)) for name, (low, high) in options.bounds.items()},
            losses=estimate.losses[:: 1 + len(estimate.losses) // MOST_LOSSES],
            skipped=estimate.skipped,
            growth_evidence=estimate.growth_evidence,
            sizes=data.sizes,
            levels=noise.names if isinstance(noise := experiment.dynamics.diffusion, Diagonal) else (),
            conditions=data.conditions,
            differences={} if estimate.refusal else dict(_differences(estimate, values)),
            hints=estimate.hints,
            nuisances=experiment.dynamics.nuisances,
            profiles={} if estimate.refusal else dict(_profiles(estimate)),
            bootstrap=estimate.refits,
            inclusion=dict(estimate.inclusion),
            dropped=tuple(name for name in values if name in estimate.dropped),
            deviance=_finite(estimate.deviance),
            complexity=_finite(estimate.complexity),
        )
        on_cpu = replace(frame, centre=frame.centre.cpu(), scale=frame.scale.cpu())
        sde = sde if experiment.dynamics.growth or sde.grows == "none" else replace(sde, growth="none")
        dynamics, links = (
            sde.build(on_cpu, by.method.architecture, data.times, experiment.dynamics.basis),
            estimate.tracks,
        )
        found = tracks.table(links, data, [*orders(data, frame, options.seed, together=False)]) if links else None
        shown = min(SHOWN_POINTS, 1 + SHOWN_VALUES // (data.dim * len(data.times)))
        seen = tuple(z[:, :: 1 + (z.shape[1] - 1) // shown].cpu().clone() for z in series.points)
        score = flow.score.cpu() if isinstance(flow := experiment.propagator, ProbabilityFlow) else None
        known = estimate.uncertainty.known.cpu() if estimate.uncertainty and not _weights_drawn(estimate) else None
        draws = (
            None if estimate.draws is None else estimate.draws.to("cpu", torch.float32 if dynamics.networks else None)
        )
        theta = estimate.theta.cpu()
        fit = cls(dynamics, theta, sde, initial, findings, data.preparation, seen, found, score, known, draws)
        return replace(fit, findings=fit._with_bands()) if draws is not None and sde.flexible else fit

    def _with_bands(self) -> Findings:
        frame, times = self.dynamics.frame, self.findings.times
        kept = range(0, len(times), 1 + len(times) // BAND_TIMES)
        each = [(self.at_snapshot(k), self.places(k)[: BAND_POINTS // len(kept)], times[k]) for k in kept]
        shared, own = (np.concatenate([fit.drift(x, t if timed else None) for fit, x, t in each]) for timed in (0, 1))
        errors, unit = np.concatenate([fit.drift_stderr(x, t) for fit, x, t in each]), frame.unit("drift")[:, 0].numpy()
        size, error, deviation = (np.sqrt(np.mean((each / unit) ** 2, 0)) for each in (own, errors, own - shared))
        share = math.hypot(*deviation) / max(math.hypot(*size), 1e-300) if self.dynamics.breaks else None
        return replace(self.findings, bands=(*zip(size.tolist(), error.tolist(), strict=True),), deviation=share)

    def at_snapshot(self, k: int) -> Self:
        """In the condition of one of the data's snapshots."""
        design = self.dynamics.frame.conditions
        return replace(self, dynamics=self.dynamics.under(design.members[k])) if design.names else self

    @property
    def snapshots(self) -> list[int]:
        """The numbers of the data's snapshots: all, or those of the condition that it is `under`."""
        design = self.findings.conditions
        chosen = design.names and self.dynamics.chosen
        return design.snapshots(self.dynamics.covariates) if chosen else [*range(len(self.findings.times))]

    def places(self, k: int) -> Array:
        """Some of that snapshot's points (n, d). Where coordinates are hidden, they are the model's own."""
        if not self.dynamics.frame.hidden:
            return self.dynamics.frame.outward(self.seen[k])
        if k not in self._simulated:  # One simulation serves a condition's snapshots, unless they are a film.
            own, times = self.at_snapshot(k), self.findings.times
            together = own.snapshots if k in own.snapshots and len(own.snapshots) <= MAX_SNAPSHOTS else [k]
            n = max(self.seen[j].shape[1] for j in together)
            clouds = own.population([times[j] for j in together], n, 0, rough=True)
            self._simulated.update(zip(together, clouds, strict=True))
        points = self._simulated[k][: self.seen[k].shape[1]]
        return points[np.isfinite(points).all(1)]

    @cached_property
    def _simulated(self) -> dict[int, Array]:
        return {}

    @property
    def params(self) -> dict[str, float | None]:
        """The named parameters. One that the data cannot determine is None."""
        return ReadOnly({name: parameter.value for name, parameter in self.findings.parameters.items()})

    @property
    def stderr(self) -> dict[str, float | None]:
        """Their standard errors: None where the method has none."""
        return ReadOnly({name: parameter.stderr for name, parameter in self.findings.parameters.items()})

    @property
    def intervals(self) -> dict[str, tuple[float, float] | None]:
        """Their 95% intervals, which may be lopsided or infinite: None where the method has no error bars."""
        return ReadOnly({name: self.findings.interval(name) for name in self.findings.estimates})

    @property
    def inclusion(self) -> dict[str, float]:
        """For each term of a sparse fit, the probability that it belongs."""
        return ReadOnly(self.findings.inclusion)

    @property
    def converged(self) -> bool:
        return self.findings.converged

    @property
    def p_value(self) -> float | None:
        """Of the goodness of fit: small if the model is wrong, and None where the method has no test."""
        return self.findings.test.p_value if self.findings.test else None

    def drift_stderr(self, x: ArrayLike, t: float | None = None, condition: Condition = None) -> Array:
        """The standard error of `drift`, (n, d). It is NaN where the fit has no error bars to give."""
        return self.under(condition)._stderr("drift", x, t)

    def growth_stderr(self, x: ArrayLike, t: float | None = None, condition: Condition = None) -> Array:
        """The standard error of `growth`, (n,)."""
        return self.under(condition)._stderr("growth", x, t)[:, 0]

    @torch.no_grad()
    def pair_force(self, r: ArrayLike, condition: Condition = None) -> tuple[Array, Array]:
        """-U'(r) of the pair potential at some distances, which is positive for a repulsion; and its standard error."""
        if not isinstance(term := self.dynamics.pair, PairForce):
            raise InputError("This fit has no pair potential.")
        rows, distances = self._nearby(term), torch.tensor(numbers(r, "The distances")).double().view(1, 1, -1)
        radial = term.radial(rows[:, self.dynamics.terms[term]], self.under(condition).dynamics.covariates)
        forces = radial(distances.expand(len(rows), -1, -1))[:, 0].expand(len(rows), distances.shape[2])
        return forces[0].numpy(), ((forces[1:] - forces[0]).norm(dim=0) / DIFFERENCE).numpy()

    def _nearby(self, term: Term | None) -> Tensor:
        """θ, and then each of some independent errors of it, shrunk to a `DIFFERENCE`."""
        theta = self.theta
        if self.draws is not None and self.errors is None:
            changes = (self.draws - theta) / len(self.draws) ** 0.5
        elif self.errors is not None and not self.findings.undetermined:
            changes = self.errors.T
        else:
            changes = theta.new_full((1, len(theta)), math.nan if term and term.size else 0)
        return theta + torch.nn.functional.pad(DIFFERENCE * changes, (0, 0, 1, 0))

    def _stderr(self, role: str, x: ArrayLike, t: float | None) -> Array:
        """To first order, or else the scatter of refits, whose weights have nothing in common."""
        if self.draws is not None and self.findings.bootstrap:
            return self._rates(role, x, t, self.draws.double(), lambda values: values.std(0))
        theta, rows = self.theta, self._nearby(term := getattr(self.dynamics, role))
        errors = self._rates(role, x, t, rows, lambda values: (values[1:] - values[0]).norm(dim=0) / DIFFERENCE)
        if term not in self.dynamics.processes or (role == "drift" and self.dynamics.beyond):
            return errors
        frame = self.dynamics.frame
        more = ONE_GAP * (self.findings.one_gap and role == "drift")
        inputs = term.inputs(frame.inward(self._points(x)), self.dynamics.covariates)
        beyond = term.extrapolation(theta[self.dynamics.terms[term]], inputs, more)
        return np.hypot(errors, (beyond * frame.unit(role)).T.numpy())

    def _level(self, theta: Tensor, time: float) -> Tensor:
        """Without sizes, a growth rate that was learned is given relative to its mean over the snapshots."""
        dynamics, growth = self.dynamics, self.dynamics.growth
        if not (growth and growth.size) or self.findings.sizes:
            return super()._level(theta, time)
        field, times = dynamics.bound(growth, dynamics.during(theta, time), theta.dtype), self.findings.times
        pad = 0, 0, 0, dynamics.frame.hidden
        clouds = {
            times[k]: torch.nn.functional.pad(self.seen[k][:, :LEVEL_POINTS], pad).to(theta) for k in self.snapshots
        }
        each = [
            field(z.expand(len(theta), -1, -1), theta.new_tensor(dynamics.frame.time(t))) for t, z in clouds.items()
        ]
        return torch.stack([values.mean(2, keepdim=True) for values in each]).mean(0)

    @property
    def _facts(self) -> list[str]:
        return report.facts_of(self.dynamics, self.findings, self.sde.window, self.initial, self.preparation)

    def summary(self) -> str:
        """The verdict, the equation, the estimates with their error bars, and the goodness of fit."""
        return report.summary(self.dynamics, self.findings, self._facts)

    def latex(self) -> str:
        """The equation. A parameter that the data cannot determine is a question mark."""
        return report.typeset(self.dynamics, self.findings)

    def __repr__(self) -> str:
        return self.summary()

    def _repr_html_(self, figures: bool = True, template: str = "fit.html") -> str:
        images = report.figures(self) if figures and not self.findings.refusal else {}
        return report.html(template, self.dynamics, self.findings, self._facts, images)

    def sample(self, t: float, n: int, seed: int = 0, condition: Condition = None) -> Array:
        """The population at time t -> (n, d). t cannot precede the initial distribution, from which it is carried."""
        return self.under(condition).population([float(numbers(t, "t"))], whole("n", n, 1), seed)[0]

    def population(
        self,
        times: list[float],
        n: int,
        seed: int,
        draws: Tensor | None = None,
        observed: bool = False,
        rough: bool = False,
    ) -> list[Array]:
        """n particles from the initial distribution, at each of some rising times."""
        rng = generator(whole("seed", seed, 0), self.theta.device)
        clouds = self._carry(*self.setting_out(times, n, rng), rng, Paths(branching=True), draws, observed, rough)
        return [self._outward(cloud.thinned(rng)) for cloud in clouds]

    def setting_out(self, times: list[float], n: int, rng: torch.Generator) -> tuple[Tensor, list[float]]:
        """n points (d, n) of the initial distribution; and its time and then those, in the frame."""
        frame, law = self.dynamics.frame, self.initial
        if isinstance(law, Several):
            law = law.parts[frame.conditions.origin(self.under(None).dynamics.covariates)]
        if frame.time(times[0]) < law.time - 1e-6:
            raise InputError(
                f"t = {times[0]:g} is before this fit's initial distribution, at t = {frame.date(law.time):g}."
            )
        if (size := len(times) * n * frame.dim) > MAX_PREDICTED:
            raise InputError(f"That would be {size:,} values and the limit is {MAX_PREDICTED:,}.")
        return law.sample(n, rng)[0].x.double(), [law.time, *(max(law.time, frame.time(t)) for t in times)]

    def _asked(self, times: ArrayLike, condition: Condition) -> tuple[list[float], list[Self]]:
        """The times in order; and the fit in that condition, or in each one that was measured."""
        when, design = np.unique(numbers(times, "The times")).tolist(), self.dynamics.frame.conditions
        if not when or self.findings.refusal:
            raise InputError(self.findings.refusal or "Give at least one time.")
        every = design.names and not (condition or self.dynamics.chosen)
        return when, [self.under(own) for own in (map(design.covariates, design.followed) if every else [condition])]

    def unprepared(self, points: Array) -> Array:
        """In the data's own units, or in their principal components."""
        how, measured = self.preparation, self.dynamics.frame.measured
        return points if how.axes is not None else np.hstack([how.undo(points[:, :measured]), points[:, measured:]])

    def _with_conditions(self, table: pd.DataFrame) -> pd.DataFrame:
        for place, (name, value) in enumerate(self.dynamics.covariates.items(), 1):
            table.insert(place, apart(name, "condition", table.columns), value)
        return table

    def predict(self, times: ArrayLike, n: int = 10_000, seed: int = 0, condition: Condition = None) -> pd.DataFrame:
        """n particles at each time, as a long table in the data's own units, or in their principal components.

        Each follows one `draw` of the parameters from their error bars. A fit with no error bars has one draw.
        With no `condition`, each one that was measured has its own rows.
        """
        (when, each), n, tables, left = self._asked(times, condition), whole("n", n, 1), [], []
        draws, support = self.drawn(min(n, DRAWS), seed), Support.of(self.seen)
        which = np.arange(len(draws)).repeat([*map(len, np.array_split(np.arange(n), len(draws)))])
        for own in each:
            clouds = own.population(when, n, seed, draws)
            left += [(support.outside(self.dynamics.frame.inward(x)), t) for x, t in zip(clouds, when, strict=True)]
            names = [apart(name, "coordinate", ("time", "draw")) for name in self.columns]
            table = pd.DataFrame(self.unprepared(np.concatenate(clouds)), columns=names)
            table.insert(0, "time", np.repeat(when, n))
            tables.append(own._with_conditions(table.assign(draw=np.tile(which, len(when)))))
        if (worst := max(left))[0] > LEFT:
            warnings.warn(LEAVES.format(*worst), RuntimeWarning, stacklevel=2)
        return pd.concat(tables, ignore_index=True)

    def bands(self, times: ArrayLike, seed: int = 0, condition: Condition = None) -> pd.DataFrame:
        """For each time and `column`: the population's `mean`, and the `low` and `high` ends of its 95% band.

        Those are NaN if the fit has no error bars. `outside` is the share of the population that has left the data.
        """
        when, each = self._asked(times, condition)
        tables = [own._with_conditions(own._bands(when, seed)) for own in each]
        return pd.concat(tables, ignore_index=True)

    @torch.no_grad()
    def _bands(self, when: list[float], seed: int) -> pd.DataFrame:
        rng, points = generator(whole("seed", seed, 0), self.theta.device), self.findings.counts[self.snapshots[0]]
        z, times = self.setting_out(when, min(max(8 * points, CENTRE_PATHS[0]), CENTRE_PATHS[1]), rng)
        experiment, draws, support = self.experiment(z, times)[0], self.drawn(BAND_DRAWS, seed), Support.of(self.seen)
        z = z.float() if self.dynamics.networks else z  # Twice as fast.
        both = experiment.carry(self.theta[None], Particles(z.tile(2)), rng)
        some = experiment.simulate(torch.cat([self.theta[None], draws]), Particles(z[:, :BAND_PATHS]), rng)

        def weighed(cloud: Particles) -> Array:
            """(..., d, n) -> (..., n, d), whose plain mean is the population's."""
            x = self.unprepared(self._outward(cloud.x.movedim(-2, 0).flatten(1))).reshape(*cloud.x.mT.shape)
            share = (cloud.weight / cloud.weight.mean(-1, keepdim=True)).numpy()[..., None]
            mean = np.nanmean(share * x, -2, keepdims=True)
            return np.asarray(mean + share * (x - mean))

        rows = []
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # Of paths that have all escaped.
            stops = [(a, b) for a, b, t in zip(both, some, experiment.times, strict=True) if t in times]
            for t, (pairs, drawn) in zip(when, stops, strict=True):
                ends = band(weighed(pairs).reshape(2, z.shape[1], -1), np.nanmean(weighed(drawn), 1), points)
                ends[1:] *= 1 if len(draws) > 1 else np.nan
                left = support.outside(self.dynamics.frame.domain.wrapped(drawn.x.permute(1, 2, 0).flatten(1)))
                rows += [(t, name, *own, left) for name, own in zip(self.columns, ends.T, strict=True)]
        return pd.DataFrame(rows, columns=["time", "column", "mean", "low", "high", "outside"])

    def extrapolating(self) -> Self:
        """The same, where each draw of a Gaussian process also has an error of its own beyond the data."""
        dynamics = self.dynamics.extrapolating(self.theta)
        if not (added := dynamics.size - self.dynamics.size):
            return self
        theta, draws = torch.nn.functional.pad(self.theta, (0, added)), self.draws
        if draws is not None:
            draws = torch.cat([draws, even_normals(len(draws), added, Seed(0).of(Stream.POSTERIOR)).to(draws)], 1)
        return replace(self, dynamics=dynamics, theta=theta, draws=draws)

    def drawn(self, count: int, seed: int) -> Tensor:
        """Opposite pairs, so that their mean is the estimate, less any that lie out of bounds."""
        rng = generator(whole("seed", seed, 0) + 1, self.theta.device)
        if self.draws is not None:
            even = self.errors is not None  # Any first few of a formula's are evenly spread already.
            return self.draws[slice(count) if even else torch.randperm(len(self.draws), generator=rng)[:count]].double()
        if self.errors is None:
            return self.theta[None]
        normals = even_normals(
            count * (10 if self.findings.bounds else 1), self.errors.shape[1], Seed(seed).of(Stream.POSTERIOR)
        )
        draws = self.theta + normals @ self.errors.T
        if self.findings.bounds:
            bounds, values = (
                Bounds.of(self.dynamics, self.findings.bounds),
                torch.stack([*map(self.dynamics.report, draws)]),
            )
            draws = torch.cat([draws[((bounds.low <= values) & (values <= bounds.high)).all(1)], self.theta[None]])
        return draws[:count]

    def observe(self, t: float, n: int, seed: int = 0, condition: Condition = None) -> Array:
        """What a snapshot of n particles would show at one of the data's times: with its noise, in its window."""
        if t not in (times := self.findings.times):
            listed = ", ".join(map(repr, dict.fromkeys(times[:MOST_LISTED])))
            raise InputError(f"There was no snapshot at t = {t!r}. Choose from: {listed}.")
        return self.under(condition).population([t], whole("n", n, 1), seed, observed=True)[0]

    def save(self, folder: str | Path, figures: bool = True) -> None:
        """Writes the fit's folder. The report's `figures` take a few seconds, and the fit is safe before they begin."""
        folder = Path(folder).expanduser()

        def page(drawn: bool) -> dict[str, bytes]:
            return {folders.REPORT: self._repr_html_(drawn, "page.html").encode()}

        folders.write(folder, storage.encode(self) | page(False))
        if figures:
            folders.write(folder, page(True))


def _differences(estimate: Estimate, values: dict[str, float]) -> Iterator[tuple[str, Parameter]]:
    """Their errors count what the two values share."""
    dynamics = estimate.experiment.dynamics
    slopes = (
        dict(zip(dynamics.names, dynamics.report_jacobian(estimate.theta), strict=True)) if dynamics.frame.vary else {}
    )
    for first, *others in (dynamics.copies[name] for name in dynamics.frame.vary):
        for other in others:
            slope, error = slopes[other] - slopes[first], None
            if estimate.draws is not None and _weights_drawn(estimate):
                error = float(((estimate.draws - estimate.theta)[:, : len(slope)] @ slope).square().mean().sqrt())
            elif estimate.uncertainty:
                error = _finite(float(estimate.uncertainty.of(slope[None])[0]))
            known = not {first, other} & estimate.undetermined
            yield (
                f"{other} - {first}",
                Parameter(values[other] - values[first], error) if known else Parameter(None, None),
            )


def _weights_drawn(estimate: Estimate) -> bool:
    """Whether its draws are its only errors. A formula's lie on a curve, so a field's error is not taken from them."""
    return estimate.draws is not None and bool(estimate.refits or estimate.experiment.dynamics.networks)


def _profiles(estimate: Estimate) -> Iterator[tuple[str, tuple[float | None, float | None]]]:
    ends = [] if estimate.intervals is None else estimate.intervals.tolist()
    for name, (low, high) in zip(estimate.experiment.dynamics.names, ends, strict=False):
        yield name, (_finite(low), _finite(high))


def apart(name: str, kind: str, taken: Iterable[str]) -> str:
    """A column's name in a table that has those too."""
    return f"{name} ({kind})" if name.casefold() in taken else name


def _finite(end: float | None) -> float | None:
    return float(end) if end is not None and math.isfinite(end) else None
