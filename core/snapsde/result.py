"""What a fit returns."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import pandas as pd
import torch
from torch import Tensor

from snapsde import report, storage, tracks
from snapsde.equation import Equation
from snapsde.errors import InputError, whole
from snapsde.findings import Findings, Parameter
from snapsde.methods.task import Estimate, Task, orders
from snapsde.model.initial import Empirical, InitialLaw
from snapsde.model.sde import SDE
from snapsde.model.stepping import generator
from snapsde.model.window import windows
from snapsde.snapshots import Array, Snapshots, numbers

KEPT_POINTS = 100_000
"""Of the first snapshot, for `sample` to start from."""


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Equation):
    """A fitted equation with its initial law, and what the data say about it. It lives on the CPU."""

    sde: SDE
    initial: InitialLaw
    findings: Findings
    tracks: pd.DataFrame | None = None
    score: Tensor | None = None
    """The weights of the network that `flow` learned for ∇ log P."""

    @classmethod
    def of(
        cls, estimate: Estimate, task: Task, sde: SDE, data: Snapshots, budget: str, why: str, seconds: float
    ) -> Self:
        frame, initial = task.dynamics.frame, estimate.initial
        if isinstance(initial, Empirical):
            initial = replace(initial, points=task.clouds[0][:, :KEPT_POINTS].cpu().clone())
        else:
            initial = replace(initial, weights=initial.weights.cpu())
        values = Equation(task.dynamics, estimate.theta).values
        errors = [None] * len(values) if estimate.errors is None else estimate.errors.tolist()
        parameters = {name: Parameter(values[name], error) for name, error in zip(values, errors, strict=True)}
        undetermined = values if estimate.refusal else estimate.undetermined
        findings = Findings(
            method=task.method,
            why=why,
            budget=budget,
            seed=task.seed,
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
        )
        dynamics = sde.build(
            replace(frame, centre=frame.centre.cpu(), scale=frame.scale.cpu()), task.method.architecture
        )
        links, shuffles = estimate.tracks, orders(data, frame, task.seed, together=False)
        found = tracks.table(links, data, list(shuffles)) if links else None
        score = None if task.score is None else task.score.cpu()
        return cls(dynamics, estimate.theta.cpu(), sde, initial, findings, found, score)

    @property
    def params(self) -> dict[str, float | None]:
        """The named parameters. One that the data cannot determine is None."""
        return {name: parameter.value for name, parameter in self.findings.parameters.items()}

    @property
    def stderr(self) -> dict[str, float | None]:
        """Their standard errors: None where the method has none."""
        return {name: parameter.stderr for name, parameter in self.findings.parameters.items()}

    @property
    def converged(self) -> bool:
        return self.findings.converged

    @property
    def p_value(self) -> float | None:
        """Of the goodness of fit: small if the model is wrong, and None where the method has no test."""
        return self.findings.test.p_value if self.findings.test else None

    def summary(self) -> str:
        """The verdict, the equation, the estimates with their error bars, and the goodness of fit."""
        return report.summary(self.dynamics, self.findings, self.sde.window, self.initial)

    def __repr__(self) -> str:
        return self.summary()

    def sample(self, t: float, n: int, seed: int = 0) -> Array:
        """The population at time t -> (n, d). It is carried forward from the initial law, so t cannot precede that."""
        frame, rng = self.dynamics.frame, generator(whole("seed", seed, 0), self.theta.device)
        begin, end = self.initial.time, frame.time(float(numbers(t, "t")))
        if end < begin and not math.isclose(end, begin, abs_tol=1e-6):
            raise InputError(
                f"t = {t:g} is before this fit's initial law, at t = {frame.origin + frame.span * begin:g}."
            )
        return self._carry(self.initial.draw(whole("n", n, 1), rng).double(), [begin, max(begin, end)], rng)[0]

    def observe(self, t: float, n: int, seed: int = 0) -> Array:
        """What a snapshot of n particles would show at one of the data's times: with its noise, in its window."""
        frame, times = self.dynamics.frame, self.findings.times
        if t not in times:
            raise InputError(f"There was no snapshot at t = {t!r}. Choose from: {', '.join(map(repr, times))}.")
        z, rng = frame.inward(self.sample(t, n, seed))[None], generator(seed + 1, frame.device)
        cloud = frame.outward(self.dynamics.measured(self.theta[None], z, frame.time(t), rng)[0])
        each = windows(self.sde.window, self.columns, times)
        return cloud[each[times.index(t)].holds(cloud)] if each else cloud

    def save(self, folder: str | Path, figures: Mapping[str, bytes] | None = None) -> None:
        """Writes the fit's folder. `figures` are the report's PNGs, by caption."""
        files = storage.encode(
            self.sde, self.dynamics, self.theta, self.initial, self.findings, self.tracks, self.score
        )
        storage.write(Path(folder), {**files, storage.REPORT: report.fit_page(self.summary(), figures or {}).encode()})


def load(folder: str | Path, drift: torch.nn.Module | None = None, diffusion: torch.nn.Module | None = None) -> Fit:
    """Opens a saved fit. If it was made with your own module, pass one of the same architecture: no code is stored."""
    return Fit(*storage.read(Path(folder), drift, diffusion))
