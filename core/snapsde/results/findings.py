"""What the data say about a model, as plain numbers in the data's units."""

import math
from dataclasses import dataclass, field, replace

from snapsde.data.conditions import Conditions
from snapsde.estimators.method import Method
from snapsde.inference.goodness import JOINT, GoodnessOfFit

UNSURE, MOST_NAMED = 0.2, 6
"""A term whose probability is further than this from 0 and 1 is named, if it is among the first so many."""
WIDE = 0.7
"""A drift whose standard error is this share of its size could, within its 95% band, be nothing or its opposite."""


@dataclass(frozen=True)
class Parameter:
    """One that the data cannot determine has no value."""

    value: float | None
    stderr: float | None

    @property
    def identified(self) -> bool:
        return self.value is not None


@dataclass(frozen=True)
class Findings:
    """`why` is the reason for the method if `auto` chose it. `steps` counts the optimiser's.

    A `refusal` says why there is no answer. `linked` is the share of unlabelled points that are seen again.
    `combinations` of undetermined parameters are determined, and `advice` says what would help the rest. `unseen` is
    the share of the smooth changes to a network's drift that the data would not notice. `losses` are (step, loss), and
    `skipped` are the checks that were not made. A new field needs a default, which older folders are read with.
    """

    method: Method
    why: str
    budget: str
    seed: int
    device: str
    times: tuple[float, ...]
    counts: tuple[int, ...]
    converged: bool
    steps: int
    time_step: float
    seconds: float
    parameters: dict[str, Parameter]
    test: GoodnessOfFit | None
    warnings: tuple[str, ...]
    refusal: str = ""
    linked: float | None = None
    columns: tuple[str, ...] = ()
    combinations: dict[str, Parameter] = field(default_factory=dict)
    advice: tuple[str, ...] = ()
    unseen: float | None = None
    replicates: int = 0
    weighted: bool = False
    bounds: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    losses: tuple[tuple[int, float], ...] = ()
    skipped: tuple[str, ...] = ()
    growth_evidence: float | None = None
    """The logarithm of the odds that the data give for growth, if they were asked."""
    sizes: tuple[float, ...] = ()
    levels: tuple[str, ...] = ()
    """The names of noise levels, which cannot be negative."""
    bands: tuple[tuple[float, float], ...] = ()
    """For each coordinate, the root mean squares at the data of a Gaussian process's drift and its standard error, in
    its own spread over the span of the times."""
    deviation: float | None = None
    """That of the gaps' deviations, as a share of the drift's."""
    conditions: Conditions = Conditions()  # noqa: RUF009
    differences: dict[str, Parameter] = field(default_factory=dict)
    """Of each parameter that varies, from its value in the first condition."""
    hints: tuple[str, ...] = ()
    """What may have made the test reject the model."""
    nuisances: tuple[str, ...] = ()
    """Parameters that were not asked for. It is no fault if the data leave them open."""
    profiles: dict[str, tuple[float | None, float | None]] = field(default_factory=dict)
    """The intervals that are no Gaussian's. None is an infinite end."""
    bootstrap: int = 0
    """How many refits gave the error bars."""
    inclusion: dict[str, float] = field(default_factory=dict)
    """In a sparse fit, the probability that each term belongs."""
    dropped: tuple[str, ...] = ()
    """The terms that it has left out."""
    deviance: float | None = None
    """Twice a likelihood's negative logarithm."""
    complexity: float | None = None
    """Twice the logarithm of Occam's factor: what the unknowns cost when models are compared."""

    clamp: dict[str, float] = field(default_factory=dict)
    changed: dict[str, float] = field(default_factory=dict)
    """After a perturbation: the columns that are held, and the parameters that were set."""

    @property
    def estimates(self) -> dict[str, Parameter]:
        return self.parameters | self.differences | self.combinations

    def snapshot(self, k: int) -> str:
        """Its time, and any condition."""
        design = self.conditions
        return f"t = {self.times[k]:.10g}" + (f" with {design.title(design.members[k])}" if design.names else "")

    def interval(self, name: str) -> tuple[float, float] | None:
        """A parameter's or a combination's 95% interval, within its bounds. None if the method gives no error bar.

        One that the data cannot determine has at most one finite end.
        """
        p, (low, high) = self.estimates[name], self.bounds.get(name, (None, None))
        low = max(low or 0, 0) if name in self.levels else low
        ends = self.profiles.get(name, (None, None))
        if p.value is None:
            ends = ends if None in ends else (None, None)
        elif name not in self.profiles:
            if p.stderr is None:
                return None
            ends = p.value - 1.96 * p.stderr, p.value + 1.96 * p.stderr
        lows, highs = ([end for end in each if end is not None] for each in zip(ends, (low, high), strict=True))
        return max(lows, default=-math.inf), min(highs, default=math.inf)

    @property
    def misfits(self) -> list[tuple[float, str | None, float]]:
        """(time, column, p-value), the worst first. With no column, it is of how the columns vary together."""
        return [(self.times[k], column, p) for k, column, p in self.places]

    @property
    def places(self) -> list[tuple[int, str | None, float]]:
        """Likewise, by the snapshot's number."""
        places = sorted(self.test.places if self.test else (), key=lambda place: (place[2], -place[3]))
        return [(k, None if i == JOINT else self.columns[i], p) for k, i, p, _ in places]

    @property
    def undetermined(self) -> list[str]:
        return [
            name for name, parameter in self.parameters.items() if not (parameter.identified or name in self.nuisances)
        ]

    @property
    def band_share(self) -> float:
        """The standard error of the drift over its size, with each coordinate in its own spread."""
        sizes, errors = (math.hypot(*each) for each in zip(*self.bands, strict=True))
        return errors / max(sizes, 1e-300)

    @property
    def one_gap(self) -> bool:
        """Whether there are only two snapshots, with no particle followed from one to the other."""
        once = (
            len(self.conditions.gaps) == len(self.conditions.followed)
            if self.conditions.names
            else len(self.times) == 2
        )
        return once and not (self.method.pairs or self.method.likelihood)

    @property
    def grows(self) -> bool | None:
        """Whether the evidence is for growth, if it was asked."""
        return None if self.growth_evidence is None else self.growth_evidence > 0

    @property
    def verdicts(self) -> list[str]:
        """What a reader must know before using the numbers, the gravest first."""
        if self.refusal:
            return [self.refusal]
        changes = [f"{name} held at {value:g}" for name, value in self.clamp.items()]
        changes += [f"{name} set to {value:g}" for name, value in self.changed.items()]
        changed = f"This is the fitted system with {', '.join(changes)}. Any goodness of fit is the unchanged system's."
        found = [changed] * bool(changes)
        if self.test and self.test.rejected:
            widened = any(parameter.stderr for parameter in self.parameters.values()) and not self.bands
            widened = widened and replace(self.test, edge=1).rejected
            widened = widened and self.method.optimiser != "adam" and not self.bootstrap
            found.append(
                f"The model does not fit these data ({self.test}). This is the closest one found."
                + "".join(
                    f" It misses most at {self.snapshot(k)}, in {column or 'how the columns vary together'}."
                    for k, column, _ in self.places[:1]
                )
                + f" Its error bars are widened {self.test.misfit**0.5:.2g} times, and omit the model's own error."
                * widened
                + " Its bands omit the model's own error." * bool(self.bands)
            )
            found += self.hints
        if self.undetermined:
            known = f"They do determine {', '.join(self.combinations)}." * bool(self.combinations)
            lost = f"These data cannot determine {', '.join(self.undetermined)}."
            found.append(" ".join(filter(None, [lost, known, *self.advice])))
        if unbounded := [
            name for name, ends in self.profiles.items() if None in ends and self.parameters[name].identified
        ]:
            found.append(f"These data bound {', '.join(unbounded)} on one side only. Quote the interval.")
        if unsure := [name for name, chance in self.inclusion.items() if UNSURE < chance < 1 - UNSURE]:
            more = f", and {len(unsure) - MOST_NAMED} more" * (len(unsure) > MOST_NAMED)
            listed = ", ".join(f"{name} ({self.inclusion[name]:.0%})" for name in unsure[:MOST_NAMED])
            found.append(f"The data cannot tell whether these terms belong: {listed}{more}.")
        if self.bands and self.one_gap:
            found.append(
                "Two snapshots cannot determine a drift with no formula: many fields, each with its own noise, carry "
                "the one to the other. This is the simplest, and its bands are wide. Measure between the two times."
            )
        elif self.bands and self.band_share > WIDE:
            found.append(
                f"These data leave most of the drift open: its standard error is {self.band_share:.0%} of its size. "
                "Read it only beside its bands. More times help more than more points do."
            )
        if not self.converged and self.steps:
            found.append(f"The fit did not converge in {self.steps:,} step(s). Allow more, or give starting values.")
        return [*found, *self.warnings]
