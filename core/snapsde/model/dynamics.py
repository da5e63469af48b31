"""A drift, a diffusion and any measurement noise in one frame, over one vector of parameters."""

from collections.abc import Callable
from itertools import combinations

import torch
from torch import Tensor

from snapsde.errors import InputError
from snapsde.model.formula import Formulas
from snapsde.model.frame import Frame
from snapsde.model.term import Field, Term

MAX_PARAMETERS = 2000


class Dynamics:
    """θ holds the named parameters first, then any weights. Formulas that use one name share that parameter.

    Anything after those `size` numbers is ignored. `blur` is the standard deviation of each measured coordinate.
    """

    def __init__(self, frame: Frame, drift: Term, diffusion: Term, blur: Term | None = None) -> None:
        self.frame, self.drift, self.diffusion, self.blur = frame, drift, diffusion, blur
        terms = [drift, diffusion, *([blur] if blur else [])]
        for a, b in combinations(terms, 2):
            if (shared := {*a.names} & {*b.names}) and not (isinstance(a, Formulas) and isinstance(b, Formulas)):
                raise InputError(f"The name {shared.pop()!r} belongs to a built-in term. Rename it in the formula.")
        self.names = tuple(dict.fromkeys(name for term in terms for name in term.names))
        self.size = len(self.names)
        if self.size > MAX_PARAMETERS:
            raise InputError(f"The model has {self.size:,} named parameters and the limit is {MAX_PARAMETERS:,}.")
        self.terms: list[tuple[Term, Tensor]] = []
        for term in terms:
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
        f, g = (term.bind(theta.index_select(1, slots), dtype) for term, slots in self.terms[:2])
        return f, g

    def measured(self, theta: Tensor, z: Tensor, t: float, rng: torch.Generator) -> Tensor:
        """Clouds (B, d, n) with the measurement noise added: Yang et al., eq. 11."""
        for blur, slots in self.terms[2:]:
            noise = torch.randn(z.shape[1:], generator=rng, device=z.device, dtype=torch.float32)
            z = z + blur.bind(theta.index_select(1, slots), z.dtype)(z, z.new_full((), t)) * noise
        return z

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """Each term's `whitening`, over all the weights."""
        networks = [(term, slots) for term, slots in self.terms if term.size > len(term.names)]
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
        if not (p := len(self.names)):
            return theta.new_zeros(0, 0)
        return torch.autograd.functional.jacobian(lambda named: self.report(torch.cat([named, theta[p:]])), theta[:p])

    def reporting(self, theta: Tensor, values: Tensor) -> Tensor:
        """Newton's method, from `theta`, for the θ whose named parameters have these values in the data's units."""
        theta = theta.clone()
        for _ in range(8):
            change = torch.linalg.solve_ex(self.report_jacobian(theta), values - self.report(theta)).result
            theta[: len(values)] += change.nan_to_num(0, 0, 0)
        return theta


def as_matrix(g: Tensor) -> Tensor:
    """A diffusion field's value as all of G, (B, d, d, n)."""
    return g if g.ndim == 4 else torch.diag_embed(g.mT, dim1=1, dim2=2)
