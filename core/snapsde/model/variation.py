"""Parameters that have a value in each condition."""

from collections.abc import Sequence

from torch import Tensor

from snapsde.data.conditions import Covariates
from snapsde.data.frame import Frame
from snapsde.errors import InputError


class Variation:
    """A term's `base` names, of which those that the frame is to `vary` become `k[treated]` and so on in `names`.

    Each base name is `spelled` as some of those, whose places are its `copies`; `bases` is the reverse.
    """

    def __init__(self, base: Sequence[str], frame: Frame) -> None:
        self.base, self.conditions = tuple(base), frame.conditions
        self.varied = [name for name in base if name in frame.vary]
        self.labels = [self.conditions.label(self.conditions.covariates(c)) for c in self.conditions.followed]
        each = [[f"{name}[{label}]" for label in self.labels] if name in self.varied else [name] for name in base]
        self.names = tuple(name for own in each for name in own)
        self.spelled = dict(zip(base, each, strict=True))
        self.copies = [[*map(self.names.index, own)] for own in each]
        self.bases = [i for i, own in enumerate(each) for _ in own]

    def chosen(self, theta: Tensor, covariates: Covariates) -> Tensor:
        """(B, names) -> (B, base), in one condition."""
        if not self.varied:
            return theta
        if (label := self.conditions.label(covariates)) not in self.labels:
            raise InputError(
                f"{', '.join(self.varied)} has a value only where it was measured: {'; '.join(self.labels)}. To reach "
                f"{label}, write the condition into the formula in place of --vary."
            )
        return theta[:, [own[self.labels.index(label) % len(own)] for own in self.copies]]

    def shown(self, values: Sequence[str]) -> dict[str, str]:
        """In an equation, each base name's value. One that varies stays a name."""
        return {
            name: name if name in self.varied else values[own[0]]
            for name, own in zip(self.base, self.copies, strict=True)
        }
