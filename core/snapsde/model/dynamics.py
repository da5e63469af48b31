"""A drift and a diffusion in one frame, over one vector of parameters."""

from collections.abc import Callable

import torch
from torch import Tensor

from snapsde.errors import InputError
from snapsde.model.formula import Formulas
from snapsde.model.frame import Frame
from snapsde.model.term import Field, Term

MAX_PARAMETERS = 2000


class Dynamics:
    """θ holds the named parameters first, then any weights. Formulas that use one name share that parameter."""

    def __init__(self, frame: Frame, drift: Term, diffusion: Term) -> None:
        self.frame, self.drift, self.diffusion = frame, drift, diffusion
        shared = {*drift.names} & {*diffusion.names}
        if shared and not (isinstance(drift, Formulas) and isinstance(diffusion, Formulas)):
            raise InputError(f"The name {shared.pop()!r} belongs to a built-in term. Rename it in the formula.")
        self.names = tuple(dict.fromkeys(drift.names + diffusion.names))
        self.size = len(self.names)
        if self.size > MAX_PARAMETERS:
            raise InputError(f"The model has {self.size:,} named parameters and the limit is {MAX_PARAMETERS:,}.")
        self.terms: list[tuple[Term, Tensor]] = []
        for term in (drift, diffusion):
            slots = [self.names.index(name) for name in term.names] or list(range(self.size, self.size + term.size))
            self.size += term.size - len(term.names)
            self.terms.append((term, torch.tensor(slots, dtype=torch.long, device=frame.device)))

    @property
    def has_weights(self) -> bool:
        return self.size > len(self.names)

    def start(self, rng: torch.Generator) -> Tensor:
        theta = torch.zeros(self.size, dtype=torch.float64, device=self.frame.device)
        for term, slots in self.terms:
            theta[slots] = term.start(rng).to(theta.device)
        return theta

    def bind(self, theta: Tensor, dtype: torch.dtype) -> tuple[Field, Field]:
        """The drift and the diffusion at parameters `theta`, (B, size)."""
        f, g = (term.bind(theta[:, slots], dtype) for term, slots in self.terms)
        return f, g

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """Each term's `whitening`, over all the weights."""
        networks = [(term, slots) for term, slots in self.terms if not term.names]
        maps, sizes = [term.whitening(theta[slots], z) for term, slots in networks], [len(s) for _, s in networks]
        return lambda change: torch.cat([to(part) for to, part in zip(maps, change.split(sizes), strict=True)])

    def report(self, theta: Tensor) -> Tensor:
        """The named parameters in the data's units."""
        values = theta.new_zeros(len(self.names))
        for term, slots in self.terms:
            if term.names:
                values = values.index_copy(0, slots, term.report(theta[slots]))
        return values

    def report_jacobian(self, theta: Tensor) -> Tensor:
        """Of `report`, by the named part of θ."""
        p = len(self.names)
        return torch.autograd.functional.jacobian(lambda named: self.report(torch.cat([named, theta[p:]])), theta[:p])


def as_matrix(g: Tensor) -> Tensor:
    """A diffusion field's value as all of G, (B, d, d, n)."""
    return g if g.ndim == 4 else torch.diag_embed(g.mT, dim1=1, dim2=2)
