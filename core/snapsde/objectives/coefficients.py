"""The fields at the probes for many values of θ at once, and steps of θ that are straight lines in the fields.

The data depend on θ only through the fields. A formula such as k*(m - x) bends a line of fields into a curve of
parameters (the parameter-effects curvature of Bates and Watts, 1980), and that bend takes no simulation to follow.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.term import NOISES, Term
from snapsde.objectives.space import ParameterSpace

POINTS, FEWEST = 128, 4
"""Of all the probes, and of each snapshot's."""
TINY = 1e-6
"""Along a direction, for a central difference in double precision."""
STRAIGHT = 0.01
"""A step whose fields end within this share of its length from the line is left as it is."""
CORRECTIONS = 4


@dataclass(frozen=True, eq=False)
class Coefficients:
    """The values of some `terms`. With `variances`, a noise gives G Gᵀ, in which the generator is linear."""

    space: ParameterSpace
    terms: tuple[Term, ...]
    variances: bool = False

    @classmethod
    def of_formulas(cls, space: ParameterSpace) -> "Coefficients":
        """The built-in terms are linear in their parameters already."""
        return cls(space, tuple(term for term in space.dynamics.named if not term.scaled))

    @cached_property
    def _groups(self) -> list[tuple[Dynamics, Tensor, Tensor]]:
        """Points (1, d, n) and times (1, n): for each condition or, where particles interact, each snapshot."""
        (z, t, k), dynamics, found = self.space.probes, self.space.dynamics, []
        stride = max(min(len(z) // POINTS, len(z) // (FEWEST * len(k.unique()))), 1)
        snapshots, conditions = k.tolist(), self.space.series.conditions
        for _, run in groupby(
            range(0, len(z), stride), lambda i: snapshots[i] if dynamics.interacts else conditions[snapshots[i]]
        ):
            rows = [*run]
            found.append((dynamics.under(conditions[snapshots[rows[0]]]), z[rows].permute(2, 1, 0), t[rows].T))
        return found

    def __call__(self, theta: Tensor) -> Tensor:
        """(B, size) -> (B, M), whose norm is a root mean square over the points."""
        parts, total = [theta[:, :0]], sum(t.shape[1] for _, _, t in self._groups)
        for term in self.terms:
            own = theta[:, self.space.dynamics.terms[term]]
            for model, z, t in self._groups:
                value = model.field(term, own, torch.float64)(z.expand(len(own), -1, -1), t)
                if self.variances and term.role in NOISES:
                    value = value**2 if value.ndim == 3 else torch.einsum("bikn,bjkn->bijn", value, value)
                scale = (t.shape[1] / total / value.shape[-1]) ** 0.5
                parts.append(scale * value.expand(len(own), *value.shape[1:]).flatten(1))
        return torch.cat(parts, 1)

    def slopes(self, theta: Tensor, directions: Tensor) -> Tensor:
        """(M, q), along `directions` (size, q) that each change the fields by about 1."""
        up, down = self(theta + TINY * torch.cat([directions.T, -directions.T])).tensor_split(2)
        return (up - down).nan_to_num(0, 0, 0).T / (2 * TINY)

    def bend(self, theta: Tensor, before: Tensor, after: Tensor) -> bool:
        """Whether the fields' differences between these changes of θ (B, size) stray from their slopes at θ."""
        if not (self.terms and after.numel()):
            return False
        linear = self.slopes(theta, (after - before).T * 100).T / 100
        missed = (self(theta + after) - self(theta + before) - linear).norm(dim=1)
        return not (missed <= STRAIGHT * linear.norm(dim=1) + 1e-9).all()

    def straight(self, theta: Tensor, directions: Tensor, steps: Tensor) -> Tensor:
        """The changes of θ (B, size) that move the fields as `steps` (B, q) along the directions do to first order."""
        changes = steps @ directions.T
        if not (self.terms and changes.numel()):
            return changes
        slopes, here = self.slopes(theta, directions), self(theta[None])
        goal, inverse = here + steps @ slopes.T, _inverse(slopes)
        missed = (self(theta + changes) - goal) @ inverse.T
        for _ in range(CORRECTIONS):
            if not (bent := missed.norm(dim=1) > STRAIGHT * steps.norm(dim=1)).any():
                break
            trial = changes - missed @ directions.T
            left = (self(theta + trial) - goal) @ inverse.T
            better = (bent & (left.norm(dim=1) < missed.norm(dim=1)))[:, None]
            changes, missed = trial.where(better, changes), left.where(better, 0)
        return changes

    def transported(self, directions: Tensor, before: Tensor, after: Tensor) -> Tensor:
        """Directions at one θ -> those at another near it that change the fields alike."""
        if not (self.terms and directions.numel()) or before.equal(after):
            return directions
        then, now = self.slopes(before, directions), self.slopes(after, directions)
        return directions + directions @ _inverse(now) @ (then - now)


def _inverse(slopes: Tensor) -> Tensor:
    """A direction of the other terms has no slope here but rounding's."""
    return torch.linalg.pinv(slopes, atol=1e-6)
