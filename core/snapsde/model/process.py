"""Gaussian processes: fields that are linear in many weights, whose prior variances the data choose."""

import math
from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from snapsde._accel.kernels import product
from snapsde.data.frame import Frame
from snapsde.data.series import Series
from snapsde.linalg import ridge_regression
from snapsde.model.basis import MANY, Basis, distinct
from snapsde.model.inputs import Inputs
from snapsde.model.term import Covariates, Field, ScaledTerm, Term

MOST_DIMENSIONS = 64
LEVEL = {"drift": 4.0, "growth": 1.0}
"""A first guess at a weight's variance, in the frame. Each further degree of a polynomial divides it by `DECAY`."""
DECAY = 6.0
LINEAR = 24.0
"""A linear drift's is raised by this, since people take snapshots about as often as the system relaxes. From a smaller
guess, a search can settle on a slow field whose bumps stand in for two fast terms that nearly cancel."""
FINER = 0.125
"""The fine bumps' share of the `LEVEL`."""
DETAIL = 0.03
SMOOTH = 3
"""The highest degree in a growth rate, which has no fine bumps either: those would stand in for any drift."""
UNLINKED = 2
"""In up to `MANY` dimensions, the highest power by which one coordinate acts on another that it is not linked to."""
GRADIENT_DIMENSIONS = 4
"""In more, the basis does not hold its own gradients nearly enough."""
SPREADS = {"drift": (1.5, 2.5, 1.2), "growth": (0.5, 0.7, 0.7)}
"""How far the logarithm of a variance may stray: for the whole field, for one kind of function, and for one link."""
DIFFERENCE = 3e-3

Groups = tuple[tuple[Hashable, float], ...]
"""The names of the groups that a weight belongs to, each with how far its log variance may stray."""


@dataclass(frozen=True)
class Weight:
    """The prior of one: a first guess at its `variance`, which each of its `groups` multiplies by a learned factor.

    It is `raised` by this for the field that all times share, and not for the deviations from that.
    """

    variance: float
    groups: Groups
    raised: float = 1.0


class Prior(Term):
    """A term that is linear in its `shared` weights, each of which has a `prior`."""

    basis: Basis
    prior: list[Weight]
    shared: int

    def start(self, rng: torch.Generator) -> Tensor:
        return torch.zeros(self.size, dtype=torch.float64)

    @cached_property
    def variances(self) -> Tensor:
        return self.frame.scale.new_tensor([weight.variance * weight.raised for weight in self.prior])


class Process(Prior, ScaledTerm):
    """Its numbers are the `shared` weights, and then any deviations from those: for each epoch, and for other times.

    A shared weight is one `free` entry of a matrix (outputs, functions), or the multiple of one of its `ties`.
    `bind` takes points in the frame. Every other method takes what `inputs(points, covariates)` makes of those.
    """

    def __init__(self, frame: Frame, basis: Basis, role: str, rows: Sequence[int] = (0,)) -> None:
        """Output k is the field's row `rows[k]`."""
        super().__init__(frame, role)
        self.basis, self.rows, self.inputs, width = basis.to(frame.device), rows, Inputs(frame), len(basis.mix)
        entries, ties = [*self._entries()], [*self._ties(basis.to(torch.device("cpu")))]
        self.free = torch.tensor([k * width + m for k, m, _ in entries], device=frame.device)
        self.ties = torch.cat([torch.zeros(0, len(rows) * width), *(tie.reshape(1, -1) for tie, _ in ties)])
        self.ties, self.prior = self.ties.double().to(frame.device), [w for _, _, w in entries] + [w for _, w in ties]
        self.shared, self.breaks = len(self.prior), tuple(basis.knots.tolist())
        self.weights = self.shared * (1 + len(self.breaks))

    @abstractmethod
    def _entries(self) -> Iterator[tuple[int, int, Weight]]:
        """The output and the function of each free entry."""

    def _ties(self, basis: Basis) -> Iterator[tuple[Tensor, Weight]]:
        return iter(())

    def _weight(self, variance: float, kind: Hashable, link: Hashable, linear: bool = False) -> Weight:
        groups = (*zip((self.role, (self.role, kind), (self.role, "link", link)), SPREADS[self.role], strict=True),)
        return Weight(LEVEL[self.role] * variance, groups, LINEAR if linear else 1)

    def _scalar(self, k: int = 0) -> Iterator[tuple[int, int, Weight]]:
        """Every function, for one number that treats the coordinates alike."""
        for m, monomial in enumerate(self.basis.monomials):
            axes, degree = tuple(a for a, _ in monomial), sum(p for _, p in monomial)
            kind = len(axes), degree, any(a >= self.basis.dim for a in axes)
            yield k, m, self._weight(DECAY**-degree / self.basis.dim ** len(axes), kind, axes)
        yield from self._bumps(k)

    def _bumps(self, k: int, own: int | None = None) -> Iterator[tuple[int, int, Weight]]:
        """For an output that is that coordinate's drift, or no one's."""
        first, d = len(self.basis.monomials), self.basis.dim
        for scale, count in enumerate(self.basis.scales.tolist()):
            if (axis := scale - 2) < 0:
                weight = self._weight(FINER**scale, ("bumps", scale), ("bumps", k))
            else:
                link = (axis,) if own is None else (own, (axis,))
                weight = self._weight(DETAIL / (1 if axis == own else d), ("detail", axis == own), link)
            if axis < 0 or own is None or own < 0 or axis in self.basis.linked(own):
                yield from ((k, m, weight) for m in range(first, first + count))
            first += count

    def table(self, shared: Tensor) -> Tensor:
        """(..., shared) -> (..., outputs, functions)."""
        own, tied = shared.tensor_split([len(self.free)], -1)
        return (tied @ self.ties.to(shared)).index_add(-1, self.free, own).unflatten(-1, (len(self.rows), -1))

    def epoch(self, time: float) -> int:
        """Which deviation holds then. The last is for all times outside the snapshots'."""
        if not self.breaks[0] - 1e-6 <= time <= self.breaks[-1] + 1e-6:
            return len(self.breaks) - 1
        return sum(knot <= time + 1e-7 for knot in self.breaks[1:-1])

    def during(self, theta: Tensor, time: float) -> Tensor:
        parts = theta.unflatten(-1, (-1, self.shared))
        return torch.cat([parts[..., 0, :] + parts[..., 1 + self.epoch(time), :], theta[..., self.shared :]], -1)

    def at(self, theta: Tensor) -> Tensor:
        """The `table` for each row of θ."""
        return self.table(theta[:, : self.shared])

    def bind(self, theta: Tensor, covariates: Covariates) -> Field:
        field, inputs = self.field(self.at(theta)), self.inputs
        return field if inputs.plain else lambda z, t, population=None: field(inputs(distinct(z), covariates), t)

    @abstractmethod
    def field(self, matrix: Tensor) -> Field:
        """At weights (B, outputs, functions)."""

    def slopes(self, matrix: Tensor) -> Callable[[Tensor], Tensor]:
        """For one θ: points (1, d, n) -> the field's derivatives by the coordinates, (rows, d, n)."""
        field, steps = self.field(matrix), DIFFERENCE * torch.eye(self.basis.dim).to(matrix)[..., None]
        now = matrix.new_zeros(())
        return lambda z: self.inputs.pulled(
            ((field(z + steps, now) - field(z, now)) / DIFFERENCE).transpose(0, 1), z[0]
        )

    @abstractmethod
    def pull(self, z: Tensor, by_field: Tensor, slopes: Tensor) -> Tensor:
        """K numbers' derivatives by the shared weights, (shared, K), summed over n paths.

        Each path takes the field at points z (d, n, E). Its O ends have derivatives `by_field` (n, E, rows, O) by
        those values, and the numbers have `slopes` (n, O, K) by its ends.
        """

    def _by_weight(self, by_entry: Tensor) -> Tensor:
        """Derivatives by the table's entries, (functions, outputs, K) -> by the shared weights."""
        width, ties = len(by_entry), self.ties.to(by_entry).unflatten(1, (len(self.rows), len(by_entry))).mT.flatten(1)
        tied = product(ties[None], by_entry.flatten(0, 1)[None])[0]
        return torch.cat([by_entry[self.free % width, self.free // width], tied])

    def extrapolation(self, theta: Tensor, z: Tensor, more: float = 0) -> Tensor:
        """The error (rows, n) that no function of the basis can show at points z, because they lie beyond the data.

        It is the field's usual slope, of at least 1, times that distance and so much `more`.
        """
        return self.usual_slope(theta) * (self.basis.beyond(z) + more)

    def usual_slope(self, theta: Tensor) -> Tensor:
        """Of each row of the field, (rows, 1)."""
        slopes = self.slopes(self.at(theta[None]))(self.basis.points[None])
        return self.acts_on * slopes.square().sum(1).mean(1, keepdim=True).sqrt().clamp(min=1)

    @property
    def acts_on(self) -> Tensor | float:
        """1 for each row of the field that it has a part in."""
        return 1.0

    @cached_property
    def deviations(self) -> Tensor:
        """Their variances (2, epochs + 1, shared), each up to a factor: of a shift of the whole field, and of the rest.

        Like noise, they average out over a longer epoch.
        """
        lengths, constant = self.basis.knots.diff(), self.free % len(self.basis.mix) == 0
        variances = lengths.new_tensor([weight.variance for weight in self.prior])
        each = torch.cat([lengths.mean() / lengths, lengths.new_ones(1)]).outer(variances)
        shifts = torch.nn.functional.pad(constant.to(each), (0, len(self.ties)))
        return torch.stack([each * shifts, each * (1 - shifts)])

    def whitening(self, theta: Tensor, z: Tensor) -> Callable[[Tensor], Tensor]:
        scale = torch.nn.functional.pad((self.variances / LEVEL[self.role]).sqrt(), (0, self.size - self.shared))
        return lambda change: change * scale

    def nearest(self, z: Tensor, values: Tensor, errors: Tensor) -> Tensor:
        """The shared weights whose field is near `values` (rows, n) at points z, if those have such `errors` (n,)."""
        scale = self.variances.sqrt()
        design = (self.at_points(z) / errors).flatten(1) * scale[:, None]
        return ridge_regression(design, (values / errors).reshape(1, -1), 1)[0] * scale

    def at_points(self, z: Tensor) -> Tensor:
        """Each shared weight's own field, (shared, rows, n)."""
        return self.field(self.table(torch.eye(self.shared).to(z)))(z.expand(self.shared, -1, -1), z.new_zeros(()))


class DirectProcess(Process):
    """One whose outputs are rows of the field, which has `height` of them."""

    height: int

    @property
    def acts_on(self) -> Tensor:
        return self._placed(self.variances.new_ones(1, len(self.rows), 1))[0]

    def _placed(self, matrix: Tensor) -> Tensor:
        index = torch.tensor(self.rows, device=matrix.device)
        return matrix.new_zeros(len(matrix), self.height, matrix.shape[2]).index_copy(1, index, matrix)

    def field(self, matrix: Tensor) -> Field:
        values = self.basis.combined(self._placed(matrix))
        return lambda z, t, population=None: values(z)

    def slopes(self, matrix: Tensor) -> Callable[[Tensor], Tensor]:
        gradient = self.basis.gradient(self._placed(matrix))
        return lambda z: self.inputs.pulled(gradient(z)[0], z[0])

    def pull(self, z: Tensor, by_field: Tensor, slopes: Tensor) -> Tensor:
        """The longer of the two sums, over the evaluations or over the ends, is taken first."""
        by_output = by_field if len(self.rows) == self.height else by_field[:, :, self.rows]
        (n, count, rows, ends), mix = by_output.shape, self.basis.mix.to(z)[None]
        functions = self.basis.unmixed(z.flatten(1))[None]
        if early := n * count < rows * slopes.shape[2]:  # They are mixed wherever they are fewer.
            functions = product(mix, functions)
        if ends < count:
            each = by_output.permute(0, 3, 2, 1).flatten(1, 2) @ functions.view(-1, n, count).permute(1, 2, 0)
            found = product(slopes.flatten(0, 1).T[None], each.view(1, n * ends, -1))
            found = found.view(slopes.shape[2], rows, -1).permute(2, 1, 0).flatten(1)[None]
        else:
            found = product(functions, (by_output.flatten(1, 2) @ slopes).view(1, n * count, -1))
        return self._by_weight((found if early else product(mix, found))[0].unflatten(1, (rows, -1)))

    def nearest(self, z: Tensor, values: Tensor, errors: Tensor) -> Tensor:
        """Row by row, and with no ties."""
        functions, width, found = self.basis(z) / errors, len(self.basis.mix), z.new_zeros(self.shared)
        for k, row in enumerate(self.rows):
            own = (self.free // width == k).nonzero()[:, 0]
            scale = self.variances[own].sqrt()
            design = functions[self.free[own] % width] * scale[:, None]
            found[own] = ridge_regression(design, values[row : row + 1] / errors, 1)[0] * scale
        return found


class DriftProcess(DirectProcess):
    """Each coordinate's drift has functions of itself, of each other one, of pairs, and of the whole position.

    Ties add motion along each independent component by that component alone, and gradients of the bumps.
    """

    circulates = True

    def __init__(self, frame: Frame, basis: Basis, rows: Sequence[int]) -> None:
        self.height = frame.dim
        super().__init__(frame, basis, "drift", rows)

    def _entries(self) -> Iterator[tuple[int, int, Weight]]:
        d = self.basis.dim
        for k, row in enumerate(self.rows):
            i = row if row < self.frame.measured else -1 - row  # A hidden coordinate is no input.
            linked = self.basis.linked(i) if i >= 0 else {*range(d)}
            for m, monomial in enumerate(self.basis.monomials):
                axes, degree = tuple(a for a, _ in monomial), sum(p for _, p in monomial)
                if axes in ((), (i,)):
                    yield k, m, self._weight(DECAY**-degree, ("own", degree), (i, axes), degree == 1)
                elif len(axes) == 2:
                    yield k, m, self._weight(DECAY**-degree / d**2, ("product", degree), (i, monomial))
                elif axes[0] in (others := range(d) if d <= MANY and degree <= UNLINKED else linked):
                    yield k, m, self._weight(DECAY**-degree / len(others), ("cross", degree), (i, axes), degree == 1)
            yield from self._bumps(k, i)

    def _ties(self, basis: Basis) -> Iterator[tuple[Tensor, Weight]]:
        d, eye = self.frame.dim, torch.eye(len(basis.mix)).double()
        if len(self.rows) < d or d == 1 or self.frame.hidden or len(self.inputs.angles):
            return
        for m, monomial in enumerate(basis.monomials):
            if len(monomial) == 1 and (axis := monomial[0][0]) >= basis.dim:
                weight = self._weight(DECAY ** -monomial[0][1], ("component", monomial[0][1]), axis)
                yield basis.directions[axis - basis.dim, :d].outer(eye[m]), weight
        if d <= GRADIENT_DIMENSIONS:
            z, first = basis.points, len(basis.monomials)
            counts = basis.scales[:2].tolist()
            forces = (
                basis.gradient(eye[None, first : first + sum(counts)])(z[None])[0, :, :d] * _metric(self.frame).cpu()
            )
            ties = ridge_regression(basis(z), forces.flatten(0, 1), 1e-5 * z.shape[1]).unflatten(0, (-1, d))
            for scale, own in enumerate(ties.split(counts)):
                weight = self._weight(FINER**scale, ("gradient", scale), "gradient")
                yield from ((tie / (own.square().sum() / d / counts[scale]).sqrt(), weight) for tie in own)

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"gp{i + 1}(x)" if i in self.rows else "0" for i in range(self.frame.dim)]


class GrowthProcess(DirectProcess):
    """With a growth prior, that is its mean, and a tie rescales it."""

    height = 1

    def __init__(self, frame: Frame, basis: Basis) -> None:
        super().__init__(frame, basis, "growth")

    def _entries(self) -> Iterator[tuple[int, int, Weight]]:
        monomials, broad = self.basis.monomials, int(self.basis.scales[0])
        for k, m, weight in self._scalar():
            if m < len(monomials) + broad and all(
                p <= SMOOTH and a < self.basis.dim for own in monomials[m:][:1] for a, p in own
            ):
                yield k, m, weight

    def _ties(self, basis: Basis) -> Iterator[tuple[Tensor, Weight]]:
        if len(basis.rate):
            yield basis.rate, Weight(0.25, (("growth prior", 3.0),))

    def at(self, theta: Tensor) -> Tensor:
        matrix = super().at(theta)
        return matrix + self.basis.rate.to(matrix) if len(self.basis.rate) else matrix

    def begun(self, series: Series) -> Tensor:
        """Shared weights to start from: the prior's rate, tamed if it is steep, at the level that any sizes give."""
        shared, z = self.variances * 0, self.basis.points[None]

        def rates() -> Tensor:
            return self.field(self.at(shared[None]))(z, z.new_zeros(()))

        if len(self.basis.rate):
            shared[-1] = 1 / rates().std().clamp(min=1) - 1
        level = math.log(series.sizes[-1] / series.sizes[0]) if series.sizes else 0
        shared[0] = level - rates().mean()
        return shared

    def text(self, values: Sequence[str]) -> list[str]:
        return ["gp(x)"]


class PotentialProcess(Process):
    """Minus the gradient of one, by the data's own coordinates, which the frame stretches."""

    def __init__(self, frame: Frame, basis: Basis) -> None:
        eye, z = torch.eye(len(basis.mix)).to(basis.mix), basis.points
        self.forces = basis.gradient(eye[None])(z[None])[0].square().sum(1).mean(1).tolist()
        super().__init__(frame, basis, "drift")
        self.metric = -_metric(frame)

    def _entries(self) -> Iterator[tuple[int, int, Weight]]:
        """A polynomial's force has the size that a drift of one degree less would."""
        d = self.frame.dim
        for k, m, weight in [*self._scalar()][1:]:
            degree = sum(p for own in self.basis.monomials[m:][:1] for _, p in own)
            scale = DECAY * d / max(self.forces[m], 0.1) if degree else 1
            yield k, m, replace(weight, variance=weight.variance * scale, raised=LINEAR if degree == 2 else 1)

    def field(self, matrix: Tensor) -> Field:
        gradient, metric = self.basis.gradient(matrix), self.metric.to(matrix)
        return lambda z, t, population=None: metric * self.inputs.pulled(gradient(z)[:, 0], z)

    def pull(self, z: Tensor, by_field: Tensor, slopes: Tensor) -> Tensor:
        (n, count, d, ends), eye = by_field.shape, torch.eye(self.basis.mix.shape[1]).to(z)[None]
        by_input = self.basis.gradient(eye, mixed=False)(z.flatten(1)[None])[0]
        forces = self.metric.to(z) * self.inputs.pulled(by_input, z.flatten(1))
        each = by_field.flatten(1, 2).mT @ forces.view(-1, d, n, count).permute(2, 3, 1, 0).flatten(1, 2)
        found = product(slopes.flatten(0, 1).T[None], each.view(1, n * ends, -1))[0]
        return self._by_weight((self.basis.mix.to(z) @ found.T)[:, None])

    def text(self, values: Sequence[str]) -> list[str]:
        return [f"-gradient{i + 1}(gp(x))" for i in range(self.frame.dim)]


def _metric(frame: Frame) -> Tensor:
    return (frame.scale.log().mean().exp() / frame.scale) ** 2
