"""What the data say about a model, as plain numbers in the data's units."""

from dataclasses import dataclass

from snapsde.methods.presets import Method
from snapsde.methods.task import GoodnessOfFit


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

    @property
    def undetermined(self) -> list[str]:
        return [name for name, parameter in self.parameters.items() if not parameter.identified]

    @property
    def verdicts(self) -> list[str]:
        """What a reader must know before using the numbers, the gravest first."""
        if self.refusal:
            return [self.refusal]
        found = []
        if self.test and self.test.rejected:
            widened = any(parameter.stderr for parameter in self.parameters.values())
            found.append(
                f"The model does not fit these data ({self.test}). This is the closest one found."
                + f" Its error bars are widened {self.test.misfit**0.5:.2g} times, and omit the model's own error."
                * widened
            )
        if self.undetermined:
            found.append(
                f"These data cannot determine {', '.join(self.undetermined)}. Use fewer parameters, or add "
                "snapshots at times when the population is still changing."
            )
        if not self.converged and self.steps:
            found.append(f"The fit did not converge in {self.steps:,} step(s). Allow more, or give starting values.")
        return [*found, *self.warnings]
