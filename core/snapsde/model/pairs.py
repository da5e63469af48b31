"""The force between pairs of particles, averaged over the population."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from snapsde.data.frame import Frame
from snapsde.data.particles import Particles
from snapsde.errors import InputError
from snapsde.model import naming, syntax
from snapsde.model.basis import Basis
from snapsde.model.formula import Formulas
from snapsde.model.process import Prior, Weight
from snapsde.model.symbolic import force
from snapsde.model.term import Covariates, Field, Term

PARTNERS = 64
"""In a population of no more, every pair counts. Of a larger one in three dimensions or more, so many for each."""
CELLS = (512, 96)
"""Along each side of the mesh, in one dimension and in two."""
REACH = 3.5
"""In the frame: half the side of the finest mesh."""
OUTSIDE = 2e-3
"""The share of the population that may lie off the mesh. Those act, and are acted on, as if at its edge."""
NEAREST = 1e-6
"""In spreads. Particles that are nearer are one and the same."""

RANGES = (0.1, 0.17, 0.3, 0.5, 0.85, 1.5, 2.5)
"""In spreads: the widths of the Gaussians that a potential with no formula adds up."""

Radial = Callable[[Tensor], Tensor]
"""Distances (B, 1, m) in the data's units -> -U'(r), which is positive for a repulsion."""


class PairForce(Term):
    """-∇ E U(|x - X|), over the population X. Distances are between the measured coordinates, in their own units."""

    role, interacts = "drift", True

    @abstractmethod
    def radial(self, theta: Tensor, covariates: Covariates) -> Radial: ...

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        frame, radial, m = self.frame, self.radial(theta, covariates), self.frame.measured
        mesh, nearest = _Mesh(frame.visible, radial), NEAREST * float(frame.scale[:m].min())

        def field(x: Tensor, t: Tensor, population: Particles | None = None) -> Tensor:
            others = population or Particles(x)
            z, others = (
                ((x - frame.centre) / frame.scale)[:, :m],
                others.moved(((others.x - frame.centre) / frame.scale)[:, :m]),
            )
            if m <= len(CELLS) and others.count > PARTNERS:
                found = mesh(z, others)
            else:
                found = _direct(frame, radial, z, others, nearest, t)
            return torch.nn.functional.pad(found, (0, 0, 0, frame.hidden))

        return field


def _pull(frame: Frame, radial: Radial, apart: Tensor, nearest: float) -> Tensor:
    """The force (B, d, m) from a particle that lies so far behind, in the frame."""
    apart = frame.domain.nearest(apart) * frame.scale[: apart.shape[1]]
    r = apart.square().sum(1, keepdim=True).clamp(min=nearest**2).sqrt()
    return (radial(r) / r).where(r > 2 * nearest, 0) * apart


def _direct(frame: Frame, radial: Radial, z: Tensor, others: Particles, nearest: float, t: Tensor) -> Tensor:
    """Over every pair or, by the random batch method (Jin, Li and Liu, 2020), over partners that change with time."""
    n, own = others.count, torch.arange(z.shape[2], device=z.device)
    rng = torch.Generator().manual_seed(hash(float(t.flatten()[0])) % 2**31)
    shifts, total, weight = torch.randperm(n, generator=rng)[:PARTNERS], z.new_zeros(()), z.new_zeros(())
    for shift in shifts.tolist():
        partner = others[(own + shift) % n]
        share = partner.weight[..., None, :]
        total, weight = total + share * _pull(frame, radial, z - partner.x, nearest), weight + share
    return total / weight.clamp(min=1e-300)


class _Mesh:
    """The particle-mesh method: weights go to the nearest nodes, are convolved with the force, and are read back.

    The mesh follows the population, and doubles its cells if that outgrows it. An angle's goes once round.
    """

    def __init__(self, frame: Frame, radial: Radial) -> None:
        self.frame, self.radial, self.cells = frame, radial, CELLS[min(frame.dim, len(CELLS)) - 1]
        self.periods = frame.domain.period[:, 0].tolist()
        self.shape = [self.cells * (1 if period else 2) for period in self.periods]
        self.kernels: dict[int, Tensor] = {}

    def _width(self, level: int) -> Tensor:
        return self.frame.scale.new_tensor([[period or 2 * REACH * 2**level] for period in self.periods]) / self.cells

    def _kernel(self, level: int) -> Tensor:
        """The force's transform, less the smoothing of the way to the nodes and back."""
        if level not in self.kernels:
            like, axes = self.frame.scale, tuple(range(2, 2 + self.frame.dim))
            turns = torch.stack(torch.meshgrid([torch.fft.fftfreq(n).to(like) for n in self.shape], indexing="ij"))
            apart = turns.flatten(1) * like.new_tensor(self.shape)[:, None] * self._width(level)
            pull = _pull(self.frame, self.radial, apart[None], 1e-3 * float((self._width(level) * like).min()))
            smoothing = turns.sinc().prod(0)[..., : self.shape[-1] // 2 + 1] ** 4
            transform = torch.fft.rfftn(pull.unflatten(2, self.shape).float(), dim=axes)
            self.kernels[level] = 1j * transform.imag / smoothing.float()  # A force is odd.
        return self.kernels[level]

    def _nodes(self, z: Tensor, low: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
        """The corners of each point's cell, and its share in each: (B, corners × n)."""
        index, share = z.new_zeros(len(z), 1, 1, dtype=torch.long), z.new_ones(len(z), 1, 1, dtype=torch.float32)
        for place, size, period in zip(
            ((z - low) / width).float().nan_to_num(0, 0, 0).split(1, 1), self.shape, self.periods, strict=True
        ):
            place = place if period else place.clamp(0, self.cells - 1)
            below = place.floor()
            sides = [below.long(), below.long() + 1]
            index = torch.cat([index * size + (side % size if period else side) for side in sides], 1)
            share = torch.cat([share * (1 - place + below), share * (place - below)], 1)
        return index.flatten(1), share

    def __call__(self, z: Tensor, others: Particles) -> Tensor:
        some = others.x[0, :, :: 1 + others.count // 2048].detach().nan_to_num(0, 0, 0).sort(1).values
        ends = some[:, [edge := int(OUTSIDE * some.shape[1]), -1 - edge]] * (self.frame.domain.period == 0)
        level = max(math.ceil(math.log2(float(ends.diff().max().clamp(min=1)) / (2 * REACH))), 0)
        width, axes = self._width(level), tuple(range(2, 2 + self.frame.dim))
        low = ((ends.mean(1, keepdim=True) / width).round() - self.cells // 2) * width
        index, share = self._nodes(others.x, low, width)
        weights = (share * others.shares.float()[..., None, :]).flatten(1)
        density = weights.new_zeros(len(weights), math.prod(self.shape)).scatter_add(1, index, weights)
        spectrum = torch.fft.rfftn(density.view(-1, 1, *self.shape), dim=axes) * self._kernel(level)
        forces = torch.fft.irfftn(spectrum, self.shape, axes).flatten(2)
        if not (z.shape == others.x.shape and z.equal(others.x)):
            index, share = self._nodes(z, low, width)
        at_nodes = forces.gather(2, index[:, None].expand(*forces.shape[:2], -1))
        return (at_nodes.unflatten(2, share.shape[1:]) * share[:, None]).sum(2).to(z)


class PairFormula(PairForce):
    """U is a formula of the distance `r`."""

    def __init__(self, potential: str, frame: Frame) -> None:
        super().__init__(frame)
        self.tree = naming.resolved(syntax.parse(potential)[0][0], ("r", *frame.columns, *frame.conditions.names))
        used = {*syntax.names(self.tree)}
        if "r" not in used or used & {"t", *map(naming.identifier, frame.columns)} - {"r"}:
            raise InputError("A pair potential is a formula of the distance r alone, as in 'A*exp(-(r/w)^2)', or gp.")
        spread = _spread(frame)
        line = Frame(("r",), 0 * spread, spread, frame.origin, frame.span, conditions=frame.conditions, vary=frame.vary)
        self.force = Formulas(force(potential, ("r",), frame.conditions.names), line, "drift")
        self.names, self.variation = self.force.names, self.force.variation

    def radial(self, theta: Tensor, covariates: Covariates) -> Radial:
        field = self.force.bind(theta, covariates)
        return lambda r: field(r, r.new_zeros(1, 1, 1))

    def text(self, values: Sequence[str]) -> list[str]:
        return [syntax.show(self.tree, self.force.variation.shown(values))]


class PairProcess(PairForce, Prior):
    """U is a sum of Gaussians of r, whose heights have a prior. The `basis` is that of the model's other processes."""

    def __init__(self, frame: Frame, basis: Basis) -> None:
        self.frame, self.basis, self.widths = (
            frame,
            basis.to(frame.device),
            _spread(frame) * frame.scale.new_tensor(RANGES),
        )
        self.prior = [Weight(1.0, (("pair", 2.0), (("pair", width), 1.5))) for width in RANGES]
        self.shared = self.weights = len(RANGES)

    def radial(self, theta: Tensor, covariates: Covariates) -> Radial:
        sizes = theta * _spread(self.frame) / self.frame.span

        def force(r: Tensor) -> Tensor:
            u = r / self.widths.T
            return sizes[:, None] @ (u * (-u * u / 2).clamp(min=-60).exp())

        return force

    def text(self, values: Sequence[str]) -> list[str]:
        return ["gp(r)"]


def _spread(frame: Frame) -> Tensor:
    return frame.scale[: frame.measured].square().mean().sqrt().view(1, 1)
