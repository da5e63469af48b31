"""What an estimator gives back."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from snapsde.inference.goodness import GoodnessOfFit
from snapsde.inference.uncertainty import Uncertainty
from snapsde.objectives.likelihood import Tracks
from snapsde.simulation.experiment import Experiment


@dataclass(frozen=True, eq=False)
class Estimate:
    """θ is the model's parameters, and the `experiment` holds the start that goes with them. `step` is in the frame.

    `errors` are the named parameters' standard errors, in the data's units. A `refusal` says why there is no answer,
    and `skipped` which checks were not made. `biased` says that the gaps are too long for a Gaussian transition.
    `too_simple` tests a learned initial distribution, which takes a simulation.
    `draws` (R, size) are from a posterior, and `intervals` (p, 2) from the profile likelihood. A bootstrap
    has `refits`. The rest are as in `Findings`.
    """

    experiment: Experiment
    theta: Tensor
    converged: bool = False
    step: float = 0.0
    test: GoodnessOfFit | None = None
    errors: Tensor | None = None
    uncertainty: Uncertainty | None = None
    undetermined: frozenset[str] = frozenset()
    combinations: tuple[tuple[str, float, float], ...] = ()
    advice: tuple[str, ...] = ()
    unseen: float | None = None
    warnings: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    hints: tuple[str, ...] = ()
    refusal: str = ""
    biased: bool = False
    too_simple: Callable[[], bool] | None = None
    tracks: Tracks | None = None
    draws: Tensor | None = None
    intervals: Tensor | None = None
    refits: int = 0
    inclusion: tuple[tuple[str, float], ...] = ()
    dropped: frozenset[str] = frozenset()
    deviance: float | None = None
    complexity: float | None = None
    growth_evidence: float | None = None
    steps: int = 0
    losses: tuple[tuple[int, float], ...] = ()

    @classmethod
    def at(cls, experiment: Experiment, theta: Tensor, converged: bool = False, step: float = 0.0) -> Self:
        """From a θ that ends with the start's weights."""
        own, weights = theta.tensor_split([experiment.dynamics.size])
        return cls(replace(experiment, start=experiment.start.at(weights)), own, converged, step)

    def warned(self, *warnings: str) -> Self:
        return replace(self, warnings=(*self.warnings, *warnings))

    def without(self, check: str) -> Self:
        return replace(self, skipped=(*self.skipped, check))
