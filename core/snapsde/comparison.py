"""Several models of one data set, weighed by their evidence on the same features and with the same weights."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from snapsde.analysis.fit import Fit
from snapsde.data.readers import Source, read
from snapsde.data.snapshots import Snapshots
from snapsde.errors import InputError
from snapsde.estimators.scoring import common_misfits
from snapsde.fitting import fit, usable
from snapsde.model.sde import SDE
from snapsde.results import folders
from snapsde.results.tables import Table

MOST_MODELS = 50
POINTS = 2000
OUTSIDE, MUCH = 1.96, 0.1
"""In standard errors; and the share of the data beyond that at which a formula is said to differ."""
CLEAR = 0.9
"""A weight."""
_SHARED = ("window", "observation", "periodic")


@dataclass(frozen=True, eq=False)
class Candidate:
    """Its `misfit` is a χ², or twice the negative log likelihood. Its `complexity` is what its unknowns cost."""

    fit: Fit
    name: str
    weight: float
    misfit: float
    complexity: float

    @property
    def drift(self) -> str:
        return str(self.fit.sde.drift)

    @property
    def p_value(self) -> float | None:
        return self.fit.p_value

    @property
    def rejected(self) -> bool:
        return bool((test := self.fit.findings.test) and test.rejected)


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Table):
    """The `models`, the best first."""

    models: tuple[Candidate, ...]
    title, file = "snapsde compare", folders.COMPARISON

    @property
    def best(self) -> Fit:
        return self.models[0].fit

    @cached_property
    def differences(self) -> dict[str, pd.DataFrame]:
        """For each formula, where a Gaussian process was compared too: their drifts, at some of the data.

        A row is one `column`'s drift at one point: the `formula`'s, the `gp`'s, and `z`, their difference in errors.
        """
        answered = [own for own in self.models if not own.fit.findings.refusal]
        process = next((own.fit for own in answered if own.fit.sde.flexible), None)
        formulas = [own for own in answered if not own.fit.sde.flexible and not own.fit.sde.hidden]
        return (
            {own.name: _differences(own.fit, process) for own in formulas} if process and not process.sde.hidden else {}
        )

    @property
    def verdicts(self) -> list[str]:
        best, found = self.models[0], []
        if not best.weight:
            return [f"No model gave an answer. {best.fit.findings.refusal}"]
        if all(own.rejected or not own.weight for own in self.models):
            found.append("None of these models fits the data: the test rejects each. The weights only rank them.")
        elif best.rejected:
            found.append(f"The test rejects {best.name}, though it has the most weight. The others have more freedom.")
        if best.weight < CLEAR:
            found.append(f"The data do not decide between {best.name} and {self.models[1].name}.")
        else:
            found.append(f"The best is {best.name}, with a weight of {best.weight:.1%}.")
        for own in self.models:
            if refusal := own.fit.findings.refusal:
                found.append(f"{own.name} gave no answer. {refusal}")
            elif not own.fit.converged:
                found.append(f"{own.name} did not converge, so it may deserve more weight.")
        return [*found, *self._wrong()]

    def _wrong(self) -> Iterator[str]:
        for name, table in self.differences.items():
            if (share := (table.z.abs() > OUTSIDE).groupby(level=0).any().mean()) > MUCH:
                worst = table.iloc[int(table.z.abs().argmax())]
                where = ", ".join(f"{str(column)[3:]} = {value:.3g}" for column, value in worst.iloc[:-4][:6].items())
                yield (
                    f"{name} lies outside the Gaussian process's band at {share:.0%} of the data. Its drift of "
                    f"{worst.iloc[-4]} is most surely too {'high' if worst.iloc[-1] > 0 else 'low'} near {where}: "
                    f"{worst.iloc[-3]:.3g}, against {worst.iloc[-2]:.3g}."
                )

    @property
    def rows(self) -> list[list[str]]:
        least = min(own.misfit for own in self.models) * self.best.findings.method.likelihood
        rows = [["model", "weight", "p-value", "misfit", "complexity"]]
        for own in self.models:
            p = "" if own.p_value is None else f"{own.p_value:.2g}" if own.p_value > 1e-15 else "< 1e-15"
            rows.append([own.name, f"{own.weight:.3f}", p, f"{own.misfit - least:,.1f}", f"{own.complexity:.1f}"])
        return rows

    @property
    def facts(self) -> list[str]:
        misfit = "chi-squared, on the same features and with the same weights"
        if self.best.findings.method.likelihood:
            misfit = "twice the log likelihood below the best"
        return [
            "A weight is the probability of a model if one of these is right, and its p-value tests whether it is.",
            f"The misfit is {misfit}. The complexity is what its unknowns cost. The least sum wins.",
        ]

    def record(self) -> dict[str, Any]:
        def each(k: int, own: Candidate) -> dict[str, Any]:
            sde, scores = own.fit.sde, {"misfit": own.misfit, "complexity": own.complexity}
            found = {"drift": own.drift, "diffusion": sde.diffusion, "noise": sde.noise, "weight": own.weight}
            found |= {"p_value": own.p_value, "rejected": own.rejected, "converged": own.fit.converged}
            found |= {name: value if math.isfinite(value) else None for name, value in scores.items()}
            return found | {"parameters": own.fit.params, "folder": f"model-{k}"}

        return {"models": [each(k, own) for k, own in enumerate(self.models, 1)]}

    def save(self, folder: str | Path) -> None:
        """With each model's fit in a folder of its own: model-1 is the best."""
        places = [Path(folder).expanduser() / f"model-{k}" for k in range(1, len(self.models) + 1)]
        for place in places:
            folders.check_free(place)
        super().save(folder)
        for own, place in zip(self.models, places, strict=True):
            own.fit.save(place, figures=own is self.models[0])


def compare(
    data: Snapshots | Source,
    models: Sequence[SDE | str],
    announce: Callable[[str], None] | None = None,
    *,
    executor: Executor | None = None,
    **options: Any,
) -> Comparison:
    """Each of the `models` is an `SDE`, or a drift. `announce` is told each one's name before it is fitted.

    `options` are `fit`'s. Each model takes those of `init` and `bounds` that name its own parameters.
    An `executor` fits them side by side.
    """
    data = data if isinstance(data, Snapshots) else read(data)
    sdes = [
        own if isinstance(own, SDE) else SDE(own) for own in ([models] if isinstance(models, str | SDE) else models)
    ]
    names, given = _names(sdes), {name: options.pop(name, None) or {} for name in ("init", "bounds")}
    _check(sdes, options.get("method", "auto"))
    parameters = [sde.outline(data.columns, data.times, data.conditions).names for sde in sdes]
    for name in {*given["init"], *given["bounds"]}.difference(*parameters):
        raise InputError(f"None of the models has a parameter {name}.")
    calls = []
    for sde, known in zip(sdes, parameters, strict=True):
        init, bounds = ({key: value for key, value in each.items() if key in known} for each in given.values())
        calls.append(partial(fit, data, sde, init=init, bounds=bounds, **options))
    fits: list[Fit] = []
    ahead = executor.map(operator.call, [partial(call, progress=None) for call in calls]) if executor else None
    for k, call in enumerate(calls):
        if announce:
            announce(names[k])
        done = next(ahead) if ahead else None
        if fits and not (done and done.findings.method.name == fits[0].findings.method.name):
            done = call(method=fits[0].findings.method.name)  # What auto chose for one must score them all.
        fits.append(done or call())
    same = bool(options.get("same_particles"))
    misfits, dispersion = _misfits(usable(data if same else data.with_one_start(), sdes[0])[0], fits, same)
    costs = [own.findings.complexity or 0.0 for own in fits]
    scores = torch.tensor(misfits) / dispersion + torch.tensor(costs)
    weights = (-scores / 2).double().softmax(0).nan_to_num().tolist()
    found = map(Candidate, fits, names, weights, misfits, costs)
    return Comparison(
        tuple(own for _, own in sorted(zip(scores.tolist(), found, strict=True), key=lambda pair: pair[0]))
    )


def _misfits(data: Snapshots, fits: list[Fit], same: bool) -> tuple[list[float], float]:
    """With the factor by which they overstate the evidence, if the data scatter more than any model expects."""
    answered = [own for own in fits if not own.findings.refusal and own.findings.test]
    if not answered or answered[0].findings.method.likelihood:
        found = {own: own.findings.deviance or 0.0 for own in answered}
        dispersion = min((own.findings.test.misfit for own in answered if own.findings.test), default=1.0)
    else:
        values, features = common_misfits(data, answered, answered[0].findings.method, answered[0].findings.seed, same)
        found = dict(zip(answered, values, strict=True))
        scattered = data.replicates or all(own.findings.test and own.findings.test.rejected for own in answered)
        dispersion = max(min(values) / features, 1) if scattered else 1
    return [found.get(own, math.inf) for own in fits], dispersion


def _check(sdes: list[SDE], method: object) -> None:
    if not 2 <= len(sdes) <= MOST_MODELS:
        raise InputError(f"Give from 2 to {MOST_MODELS} models to compare, as in --drift A --drift B.")
    if any(sde.networks for sde in sdes):
        raise InputError("A network has no evidence to compare. Use gp in its place, or validate.")
    if method not in ("auto", "moments", "pairings"):
        raise InputError("Models are compared by moments or pairings. Leave out --method.")
    for name in (name for name in _SHARED if len({getattr(sde, name) for sde in sdes}) > 1):
        raise InputError(f"The models must have the same {name}, or they are not models of the same data.")
    if len({sde.distorted or bool(sde.hidden and sde.processes) for sde in sdes}) > 1:
        raise InputError(
            "Only some of these models learn their initial distribution, so they do not explain the same snapshots. "
            "Give measurement noise to all or to none, and with hidden coordinates compare formulas alone."
        )


def _names(sdes: list[SDE]) -> list[str]:
    """By the drift, and whatever else differs."""
    options = [sde.options for sde in sdes]
    varied = [name for name in options[0] if name != "drift" and len({str(own[name]) for own in options}) > 1]
    if all(sde.diffusion == replace(sde, diffusion="auto").diffusion for sde in sdes):  # Each has its default.
        varied = [name for name in varied if name != "diffusion"]
    names = [
        ", ".join([str(own["drift"]), *(f"{name} {own[name]}" for name in varied if own[name])]) for own in options
    ]
    for name in (name for name in names if names.count(name) > 1):
        raise InputError(f"The model {name} is given twice.")
    return names


def _differences(formula: Fit, process: Fit) -> pd.DataFrame:
    count, tables, columns = len(process.findings.times), list[pd.DataFrame](), process.columns
    for k in range(0, count, 1 + count // 50):
        x, t = process.places(k)[: max(POINTS // count, 10)], process.findings.times[k]
        a, b = formula.at_snapshot(k), process.at_snapshot(k)
        ours, theirs = a.drift(x, t), b.drift(x, t)
        z = (ours - theirs) / np.hypot(b.drift_stderr(x, t), np.nan_to_num(a.drift_stderr(x, t))).clip(1e-300)
        rows = sum(map(len, tables)) // len(columns) + np.arange(len(x)).repeat(len(columns))
        table = pd.DataFrame(x.repeat(len(columns), 0), rows, [f"at {name}" for name in columns])
        tables.append(table.assign(column=columns * len(x), formula=ours.ravel(), gp=theirs.ravel(), z=z.ravel()))
    return pd.concat(tables)
