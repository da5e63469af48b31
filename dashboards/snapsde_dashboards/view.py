"""What a figure is drawn from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

import snapsde
from snapsde import Fit
from snapsde.estimators.presets import PUBLISHED_STEPS
from snapsde.problems import OPTIONS, Problem, problem
from snapsde_dashboards.images import literal

MOST_PANELS = 60
MOST_ROWS = 12
MOST_COLUMNS = 7


@dataclass(frozen=True)
class View:
    """`trials` has every field and score of each trial. `artifact(key, name)` is a finished trial's file or folder."""

    trials: pd.DataFrame
    axes: tuple[str, ...]
    scores: tuple[str, ...]
    title: str
    artifact: Callable[[str, str], str]
    published: dict[str, dict[str, float]]

    @property
    def varied(self) -> list[str]:
        return [axis for axis in self.axes if axis != "seed"]

    @property
    def across(self) -> str:
        """The axis to lay out from left to right."""
        return next((axis for axis in ("dim", "arm") if axis in self.varied), "method")

    def heading(self, caption: str) -> str:
        """A figure's title. It owns up to any of the paper's methods that had fewer steps than the paper gave them."""
        text = f"{self.title}: {(self.trials.status == 'finished').sum()} of {len(self.trials)} trials. {caption}"
        if len(short := self.trials[cut_short(self.trials)]):
            steps = " to ".join(f"{count:,}" for count in sorted({short.steps.min(), short.steps.max()}))
            text += f"\nThe budget cuts {' and '.join(short.method.unique())} short: {steps} of the paper's "
            text += f"{PUBLISHED_STEPS:,} steps."
        return text

    def fit(self, trial: Any) -> Fit:
        return snapsde.load(self.artifact(trial.key, "model"))

    def sde(self, trial: Any) -> snapsde.SDE:
        level = trial.measurement_noise if pd.notna(trial.measurement_noise) else None
        return snapsde.SDE(trial.drift, trial.diffusion, measurement_noise=level)

    def curves(self, trial: Any) -> pd.DataFrame:
        return pd.read_csv(self.artifact(trial.key, "curves.csv"))

    def firsts(self) -> list[tuple[str, Any]]:
        """The first finished trial at each point of the grid, after that point's name."""
        done = self.trials[self.trials.status == "finished"]
        trials = done.drop_duplicates(self.varied) if self.varied else done.head(1)
        names = (
            label(self.varied, [getattr(trial, axis) for axis in self.varied], "\n", 18)
            for trial in trials.itertuples()
        )
        return list(zip(names, trials.itertuples(), strict=True))

    def rows[Row](self, figure: Figure, rows: Sequence[Row], columns: int) -> Iterator[tuple[list[Axes], Row]]:
        """Small panels on common scales, `columns` of them for each of `rows`."""
        count = min(max(len(rows), 1), MOST_ROWS)
        figure.set_size_inches(max(9, 1.7 * columns), 1.2 + 1.7 * count)
        return zip(
            map(list, figure.subplots(count, columns, squeeze=False, sharex=True, sharey=True)), rows, strict=False
        )

    def panels(self, figure: Figure, across: str, within: Sequence[str] = ()) -> Iterator[tuple[Axes, list[Any]]]:
        """A titled panel for each point of the grid, with its finished trials. The axes `within` share a panel."""
        by = [axis for axis in self.varied if axis not in within]
        by.sort(key=lambda axis: axis == across)
        groups = list(self.trials.groupby(by, sort=False, dropna=False)) if by else [((), self.trials)]
        order = {axis: self.trials[axis].factorize(use_na_sentinel=False)[0] for axis in by}
        groups.sort(key=lambda group: [order[axis][group[1].index[0]] for axis in by])
        groups = groups[:MOST_PANELS]
        columns = self.trials[by[-1]].nunique(dropna=False) if by else 1
        columns = 4 if columns > MOST_COLUMNS else columns
        rows = -(-len(groups) // columns)
        figure.set_size_inches(max(9, 3.2 * columns), 1.2 + 2.3 * rows)
        for place, (values, group) in enumerate(groups, 1):
            plot = figure.add_subplot(rows, columns, place)
            plot.set_title(label(by, values), fontsize=10)
            yield plot, list(group[group.status == "finished"].itertuples())


def cut_short(trials: pd.DataFrame) -> "pd.Series[bool]":
    return trials.method.isin(["sliced", "wgan"]) & (trials.steps < PUBLISHED_STEPS)


def label(axes: Sequence[str], values: Sequence[object], between: str = ", ", most: int = 30) -> str:
    parts = (
        value[:most] if isinstance(value, str) else f"no {axis}" if value != value else f"{axis} {value}"
        for axis, value in zip(axes, values, strict=True)
    )
    return literal(between.join(parts))


def truth(trial: Any) -> Problem:
    return problem(
        trial.problem, trial.dim, {name: value for name in OPTIONS if pd.notna(value := getattr(trial, name))}
    )


def mark_short(plot: Axes, trials: Sequence[Any]) -> None:
    if short := sum(not trial.converged for trial in trials):
        note = plot.text(0.97, 0.05, f"{short} not converged", transform=plot.transAxes, ha="right", color="#B00020")
        note.set_bbox({"facecolor": "white", "edgecolor": "none", "alpha": 0.8, "pad": 1})


def legend(figure: Figure) -> None:
    entries = {name: line for plot in figure.axes for line, name in zip(*plot.get_legend_handles_labels(), strict=True)}
    if entries:
        figure.legend(
            entries.values(),
            entries,
            loc="outside lower center",
            ncols=len(entries) if len(entries) < 6 else 4,
            frameon=False,
        )
