"""A model's terms in one frame, over one vector of parameters."""

import copy
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.data.particles import Particles
from snapsde.errors import InputError
from snapsde.model.observation import Observation
from snapsde.model.process import Process
from snapsde.model.term import Covariates, Field, Term
from snapsde.rng import generator

MAX_PARAMETERS = 2000
TRIAL_POINTS = 24
ROUNDING = 1e-4
"""As a share of a field. In single precision, a product's rounding depends a little on the number of points."""


class Dynamics:
    """θ holds the named parameters first, then any weights. Terms in the data's units that use one name share it.

    Anything after those `size` numbers is ignored. `terms` has each term with its slots in θ. A `mean` function adds to
    the drift, and `growth` is the net rate of birth less death.
    """

    def __init__(
        self,
        frame: Frame,
        drift: Term,
        diffusion: Term,
        observations: Sequence[Observation] = (),
        covariates: Covariates | None = None,
        mean: Term | None = None,
        growth: Term | None = None,
    ) -> None:
        self.frame, self.drift, self.diffusion, self.observations = frame, drift, diffusion, observations
        self.covariates, self.mean, self.growth = covariates or {}, mean, growth
        terms = [drift, diffusion, *observations, *filter(None, [mean, growth])]
        for a, b in combinations(terms, 2):
            if (shared := {*a.names} & {*b.names}) and (a.scaled or b.scaled):
                raise InputError(f"The name {shared.pop()!r} belongs to a built-in term. Rename it in the formula.")
        self.names = tuple(dict.fromkeys(name for term in terms for name in term.names))
        self.size = len(self.names)
        if self.size > MAX_PARAMETERS:
            raise InputError(f"The model has {self.size:,} named parameters and the limit is {MAX_PARAMETERS:,}.")
        self.terms: dict[Term, Tensor] = {}
        for term in terms:
            slots = [self.names.index(name) for name in term.names] or list(range(self.size, self.size + term.size))
            self.size += term.size - len(term.names)
            self.terms[term] = torch.tensor(slots, dtype=torch.long, device=frame.device)
        self.slots = self.terms[drift], self.terms[diffusion]
        self.named = {term: slots for term, slots in self.terms.items() if term.names}
        self.networks = {term: slots for term, slots in self.terms.items() if term.size > len(term.names)}
        self.processes = {term: slots for term, slots in self.terms.items() if isinstance(term, Process)}
        self.basis = next((term.basis for term in self.processes), None)
        self.breaks = sorted({time for term in terms for time in term.breaks})
        for term in (term for term in terms if term.interacts is None):
            term.interacts = True  # So that the trial gives it a population.
            term.interacts = self._interacts(term)
        self.interacts = any(term.interacts for term in terms)

    def start(self, rng: torch.Generator) -> Tensor:
        theta = torch.zeros(self.size, dtype=torch.float64, device=self.frame.device)
        for term, slots in self.terms.items():
            theta[slots] = term.start(rng).to(theta)
        return theta

    def bind(self, theta: Tensor, dtype: torch.dtype) -> tuple[Field, Field]:
        """The drift and the diffusion in the frame, at parameters `theta`, (B, size)."""
        f, g = (theta.index_select(1, slots) for slots in self.slots)
        drift, diffusion = self.field(self.drift, f, dtype), self.field(self.diffusion, g, dtype)
        if not self.mean:
            return drift, diffusion
        mean = self.bound(self.mean, theta, dtype)
        return lambda z, t, population=None: drift(z, t, population) + mean(z, t, population), diffusion

    def bound(self, term: Term, theta: Tensor, dtype: torch.dtype) -> Field:
        """One term's field, likewise."""
        return self.field(term, theta.index_select(1, self.terms[term]), dtype)

    def during(self, theta: Tensor, time: float) -> Tensor:
        """The parameters (..., size) that hold at that time, and until the next of the `breaks`."""
        for term, slots in self.terms.items():
            theta = theta.index_copy(-1, slots, term.during(theta[..., slots], time)) if term.breaks else theta
        return theta

    def without_growth(self) -> Self:
        """Of a growth rate that has only weights, so that θ is this one's beginning."""
        return type(self)(self.frame, self.drift, self.diffusion, self.observations, self.covariates, self.mean)

    def replacing(self, others: Mapping[Term, Term]) -> Self:
        """With other terms, of the same sizes, in place of the drift or the growth."""
        new = copy.copy(self)
        new.terms = {others.get(term, term): slots for term, slots in self.terms.items()}
        new.drift, new.growth = others.get(self.drift, self.drift), self.growth and others.get(self.growth, self.growth)
        return new

    def field(self, term: Term, own: Tensor, dtype: torch.dtype) -> Field:
        """One term's, in the frame, at its `own` parameters (B, term.size)."""
        if term.scaled:
            return term.bind(own.to(dtype), self.covariates)
        frame, inner, unit = self.frame, term.bind(own, self.covariates), self.frame.unit(term.role)

        def field(z: Tensor, t: Tensor, population: Particles | None = None) -> Tensor:
            if term.constant and not term.interacts:
                value = inner(z[..., :1], t, Particles(z[..., :1]))
            else:
                x, when = frame.centre + frame.scale * z, frame.origin + frame.span * torch.atleast_2d(t).double()
                others = population.moved(frame.centre + frame.scale * population.x) if population else Particles(x)
                value = inner(x, when[:, None], others)
            return (value / (unit[..., None] if value.ndim == 4 else unit)).to(dtype)

        return field

    def observe(self, theta: Tensor, cloud: Particles, t: float, rng: torch.Generator) -> Particles:
        """True particles (B, d, n) in the frame -> measured ones, through each observation in turn."""
        if not self.observations:
            return cloud
        frame = self.frame
        seen = cloud.moved(frame.centre + frame.scale * cloud.x)
        for each in self.observations:
            seen = each.observe(theta.index_select(1, self.terms[each]), seen, frame.date(t), rng)
        return seen.moved((seen.x - frame.centre) / frame.scale).map(lambda values: values.to(cloud.x.dtype))

    @torch.no_grad()
    def _interacts(self, term: Term) -> bool:
        """Whether some points' field changes among others, at parameters that are not special. It checks the shape."""
        d, rng, like = self.frame.dim, generator(0, torch.device("cpu")), self.frame.scale
        own, z = term.start(rng).to(like), torch.randn(1, d, TRIAL_POINTS, generator=rng).to(like)
        own = own + 0.3 * (own.abs() + 0.3) * torch.randn(len(own), generator=rng).to(like)
        field, t = self.field(term, own[None], z.dtype), z.new_full((), 0.5)
        alone, among = field(z, t), field(torch.cat([z, z + 0.01, z + 1], 2), t)[..., :TRIAL_POINTS]
        term.matrix, shape = alone.ndim == 4, tuple(alone.shape)
        rows = 1 if term.role == "growth" else d
        if shape[:-1] not in [(1, rows), (1, d, d)][: 1 + (term.role == "diffusion")] or shape[-1] not in (
            1,
            z.shape[2],
        ):
            raise InputError(f"{term.label} turned points of shape {tuple(z.shape)} into shape {shape}.")
        return bool((alone - among).nan_to_num().abs().max() > ROUNDING * alone.nan_to_num().abs().max())

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        """Each network's `whitening`, over all the weights."""
        maps = [term.whitening(theta[slots], z) for term, slots in self.networks.items()]
        sizes = [term.size for term in self.networks]
        return lambda change: torch.cat([to(part) for to, part in zip(maps, change.split(sizes), strict=True)])

    def report(self, theta: Tensor) -> Tensor:
        """The named parameters in the data's units."""
        values = theta.new_zeros(len(self.names))
        for term, slots in self.named.items():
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
