"""A model's terms in one frame, over one vector of parameters."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import combinations
from typing import Self

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.data.particles import Particles
from snapsde.errors import InputError
from snapsde.model.clamp import Clamp
from snapsde.model.extrapolation import Extrapolation
from snapsde.model.formula import Formulas
from snapsde.model.noise import ShotNoise
from snapsde.model.observation import Observation, PoissonCounts
from snapsde.model.process import Prior, Process
from snapsde.model.reactions import Reactions
from snapsde.model.term import Covariates, Field, Term
from snapsde.rng import generator

MAX_PARAMETERS = 2000
TRIAL_POINTS = 24
TANGENT = 1e-4
"""The share of a change of the parameters over which a field's slope is taken, in double precision."""
ROUNDING = 1e-4
"""As a share of a field. In single precision, a product's rounding depends a little on the number of points."""


class Dynamics:
    """θ holds the named parameters first, then any weights. Terms in the data's units that use one name share it.

    Anything after those `size` numbers is ignored. `terms` has each term with its slots in θ. A `mean` function and a
    `pair` force add to the drift, and `growth` is the net rate of birth less death. The `opening` terms are the mean
    and the deviation of the hidden coordinates' start. Fields are those in one condition, with its `covariates`.
    """

    chosen = False
    """Whether that condition was asked for. Until then it is the first."""
    discrete = False
    """Whether counts are whole numbers. Otherwise they diffuse, which a fit can differentiate."""
    system = 0
    """If not 0, particles interact only within runs of so many."""
    tangent: Tensor | None = None
    """A θ about which formulas are taken to be linear in their parameters."""
    population: Particles | None = None
    """In which its fields are shown, if that is not the points that they are asked at."""
    clamp: Clamp | None = None
    beyond: Term | None = None
    """A Gaussian process's error beyond the data, which adds to its drift."""

    def __init__(
        self,
        frame: Frame,
        drift: Term,
        diffusion: Term,
        observations: Sequence[Observation] = (),
        mean: Term | None = None,
        growth: Term | None = None,
        pair: Term | None = None,
        opening: Sequence[Term] = (),
    ) -> None:
        self.frame, self.drift, self.diffusion, self.observations = frame, drift, diffusion, observations
        self.covariates: Covariates = frame.conditions.covariates(frame.conditions.followed[0])
        self.mean, self.growth, self.pair, self.opening = mean, growth, pair, opening
        terms = [drift, diffusion, *observations, *filter(None, [mean, pair, *opening, growth])]
        for a, b in combinations(terms, 2):
            if (shared := {*a.names} & {*b.names}) and (a.scaled or b.scaled):
                raise InputError(f"The name {shared.pop()!r} belongs to a built-in term. Rename it in the formula.")
        self.names = tuple(dict.fromkeys(name for term in terms for name in term.names))
        self.copies = {name: own for term in terms if term.variation for name, own in term.variation.spelled.items()}
        """The names that each parameter of a formula, or noise level, has in the conditions."""
        self.nuisances = tuple(
            name
            for term in opening
            if isinstance(term, Formulas)
            for name in term.names
            if name.partition("[")[0] in term.own
        )
        """Those of a hidden coordinate's learned start, which nobody asked for."""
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
        self.priors = {term: slots for term, slots in self.terms.items() if isinstance(term, Prior)}
        self.basis = next((term.basis for term in self.priors), None)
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
        if added := [self.bound(term, theta, dtype) for term in (self.mean, self.pair, self.beyond) if term]:
            drift = _sum(drift, *added)
        return self.clamp.fields(drift, diffusion) if self.clamp else (drift, diffusion)

    def _with(self, **changes: object) -> Self:
        vars(new := copy.copy(self)).update(changes)
        return new

    def given(self, covariates: Covariates) -> Self:
        return self._with(covariates=covariates, chosen=True)

    def under(self, condition: int | None) -> Self:
        """In one of the frame's conditions."""
        design = self.frame.conditions
        if condition is None or not design.names:
            return self
        return self.given(design.covariates(design.acting(condition)))

    def exactly(self) -> Self:
        """With `discrete` counts, if it has any."""
        poisson = any(isinstance(each, PoissonCounts) for each in self.observations)
        return self._with(discrete=True) if poisson or self.counted.any() else self

    def among(self, population: Particles) -> Self:
        return self._with(population=population)

    def linear_about(self, theta: Tensor) -> Self:
        return self._with(tangent=theta)

    def holding(self, clamp: Clamp) -> Self:
        return self._with(clamp=clamp)

    def extrapolating(self, theta: Tensor) -> Self:
        """With the error `beyond` the data, if the drift is a Gaussian process. Its weights follow the rest of θ."""
        if self.beyond or not isinstance(self.drift, Process):
            return self
        term = Extrapolation(self.drift, theta[self.slots[0]])
        slots = torch.arange(self.size, self.size + term.size, device=theta.device)
        return self._with(beyond=term, terms=self.terms | {term: slots}, size=self.size + term.size)

    def in_systems(self, size: int) -> Self:
        return self._with(system=size)

    @cached_property
    def counted(self) -> Tensor:
        """The coordinates that can jump between whole numbers. That takes formulas, and a noise that can vary."""
        frame, noise, counts = self.frame, self.diffusion, self.frame.domain.lattice[:, 0] > 0
        sampled = any(isinstance(each, PoissonCounts) for each in self.observations)
        if sampled or self.interacts or self.networks or not isinstance(noise, Formulas | ShotNoise) or noise.constant:
            return counts & False
        if isinstance(noise, Reactions) and counts[: frame.measured].all():
            return counts | True
        return counts & (not noise.matrix)

    def hidden_start(self, theta: Tensor, z: Tensor, t: float = 0.0) -> tuple[Tensor, Tensor]:
        """The hidden coordinates' mean and deviation (B, hidden, n), given the measured ones (B, measured, n)."""
        frame, z = self.frame, torch.nn.functional.pad(z, (0, 0, 0, self.frame.hidden)).expand(len(theta), -1, -1)
        mean, spread = (self.bound(term, theta, z.dtype)(z, z.new_full((), t)) for term in self.opening)
        zero = (frame.centre / frame.scale)[frame.measured :].to(z)
        return (mean - zero).expand(-1, -1, z.shape[2]), spread.expand(-1, -1, z.shape[2])

    def completed(self, theta: Tensor, cloud: Particles, t: float, rng: torch.Generator) -> Particles:
        """Particles that set out, with any hidden coordinates that they lack, and within any walls."""
        z, frame = cloud.x, self.frame
        if z.shape[-2] < frame.dim:
            mean, spread = self.hidden_start(theta, z, t)
            noise = torch.randn(mean.shape[1:], generator=rng, device=z.device, dtype=torch.float32)
            z = torch.cat([z.expand(len(theta), -1, -1), mean + spread * noise], 1)
        return cloud.moved(frame.domain.reflected(self.clamp(z) if self.clamp else z))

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
        return type(self)(
            self.frame, self.drift, self.diffusion, self.observations, self.mean, None, self.pair, self.opening
        )

    def with_diffusion(self, other: Term) -> Self:
        if other is self.diffusion:
            return self
        return type(self)(
            self.frame, self.drift, other, self.observations, self.mean, self.growth, self.pair, self.opening
        )

    def replacing(self, others: Mapping[Term, Term]) -> Self:
        """With other terms, of the same sizes, in place of the drift or the growth."""
        new = copy.copy(self)
        new.terms = {others.get(term, term): slots for term, slots in self.terms.items()}
        new.drift, new.growth = others.get(self.drift, self.drift), self.growth and others.get(self.growth, self.growth)
        return new

    def field(self, term: Term, own: Tensor, dtype: torch.dtype) -> Field:
        """One term's, in the frame, at its `own` parameters (B, term.size)."""
        if term.interacts and self.system:
            return self._within_systems(term, own, dtype)
        domain, unit = self.frame.domain, self.frame.unit(term.role)
        if term.scaled:
            plain = term.bind(own.to(dtype), self.covariates)
            if not domain.periodic or term.constant:
                return plain
            return lambda z, t, population=None: plain(domain.wrapped(z), t, population)
        frame, inner = self.frame.visible if isinstance(term, Observation) else self.frame, self._in_units(term, own)

        def outward(z: Tensor) -> Tensor:
            return frame.centre + frame.scale * domain.wrapped(z if z.shape[-2] == frame.dim else z[:, : frame.dim])

        def field(z: Tensor, t: Tensor, population: Particles | None = None) -> Tensor:
            if term.constant and not term.interacts:
                value = inner(z[..., :1], t, Particles(z[..., :1]))
            else:
                x, when = outward(z), frame.origin + frame.span * torch.atleast_2d(t).double()
                others = (
                    population.moved(x if population.x is z else outward(population.x)) if population else Particles(x)
                )
                value = inner(x, when[:, None], others)
            return (value / (unit[..., None] if value.ndim == 4 else unit)).to(dtype)

        return field

    def _in_units(self, term: Term, own: Tensor) -> Field:
        if self.tangent is None or not term.names:
            return term.bind(own, self.covariates)
        about = self.tangent[self.terms[term]].expand_as(own)
        here, near = (term.bind(each, self.covariates) for each in (about, about.lerp(own, TANGENT)))
        return lambda x, t, population=None: here(x, t, population).lerp(near(x, t, population), 1 / TANGENT)

    def _within_systems(self, term: Term, own: Tensor, dtype: torch.dtype) -> Field:
        """For one θ. Each system is then a row."""

        def apart(values: Tensor) -> Tensor:
            return values.unflatten(-1, (-1, self.system)).movedim(-2, 0).flatten(0, int(values.ndim > 1))

        def field(z: Tensor, t: Tensor, population: Particles | None = None) -> Tensor:
            systems = (population or Particles(z)).moved(z).map(apart)
            value = self.in_systems(0).field(term, own.expand(len(systems.x), -1), dtype)(systems.x, t, systems)
            return value.expand(*value.shape[:-1], self.system).movedim(0, -2).flatten(-2)[None]

        return field

    def observe(self, theta: Tensor, cloud: Particles, t: float, rng: torch.Generator) -> Particles:
        """True particles (B, d, n) in the frame -> measured ones, through each observation in turn."""
        frame = self.frame.visible
        cloud = cloud.moved(cloud.x[:, : frame.dim]) if self.frame.hidden else cloud
        if not self.observations:
            return cloud
        seen = cloud.moved(frame.centre + frame.scale * frame.domain.wrapped(cloud.x))
        for each in self.observations:
            vars(here := copy.copy(each)).update(covariates=self.covariates, discrete=self.discrete)
            seen = here.observe(theta.index_select(1, self.terms[each]), seen, frame.date(t), rng)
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


def _sum(first: Field, *others: Field) -> Field:
    return lambda z, t, among=None: sum((f(z, t, among) for f in others), first(z, t, among))
