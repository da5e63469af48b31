"""What can act on what in an equation."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from snapsde.linalg import closure
from snapsde.model.dynamics import Dynamics
from snapsde.model.term import Row


@dataclass(frozen=True, eq=False)
class Sparsity:
    """`reach` (p, d) marks the coordinates whose paths each named parameter can change.

    `linked` (d, d) marks those that read one another, or feel the same noise.
    """

    reach: Tensor
    linked: Tensor

    @classmethod
    def of(cls, dynamics: Dynamics) -> Self:
        d = dynamics.frame.dim
        enters, acts, kicks = torch.zeros(len(dynamics.names), d), torch.eye(d), torch.zeros(d, d)
        for term, slots in dynamics.terms.items():
            places = slots.tolist()
            for i, row in enumerate(term.sparsity or [Row(range(len(term.names)), range(d))] * d):
                enters[[places[k] for k in row.uses], i] = acts[list(row.reads), i] = kicks[list(row.kicks), i] = 1
        # After a jump, the stiffest coordinate sets the sub-steps of all.
        onward = torch.ones(d, d) if dynamics.frame.jumps else closure(acts > 0).float()
        return cls(
            *((each > 0).to(dynamics.frame.device) for each in (enters @ onward, acts + acts.T + kicks.T @ kicks))
        )
