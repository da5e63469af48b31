"""A linear model with a Gaussian prior, whose variances maximise the evidence (MacKay, 1992), in the dual."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from snapsde._accel.kernels import product
from snapsde.linalg import triangular_inverse

STRONG = 100.0
"""The columns that say more than this, against their prior, are multiplied in double precision."""
SINGLE = 1e5
"""Up to this variance of a whitened y, single precision can count what the data determine."""
LONGEST_MOVE = 2.0
"""Of a log variance, in one step of Newton's method."""
NEWTON_STEPS = 2
PERTURBED_UPDATES = 3
STEEPEST = 0.3
"""A tilt, for each number that its group determines. At a half, the data could no longer hold the variance down."""
SEEN = 0.03
"""A direction that says less than this, against its prior, is left as it is by `denoised`."""


@dataclass(frozen=True, eq=False)
class Hyperprior:
    """Log variances are their `guess` (P,), plus a number for each of their `groups` (F, P).

    Those numbers η are Gaussian about zero, each with its own `spread`. Group 0 is for padding.
    """

    guess: Tensor
    groups: Tensor
    spread: Tensor
    names: tuple[Hashable, ...]

    @classmethod
    def of(cls, variances: Tensor, groups: Sequence[Sequence[tuple[Hashable, float]]]) -> Self:
        spreads: dict[Hashable, float] = {None: 1e-6} | {name: spread for own in groups for name, spread in own}
        places, depth = {name: k for k, name in enumerate(spreads)}, max(map(len, groups))
        index = [[places[name] for name, _ in own] + [0] * (depth - len(own)) for own in groups]
        table = torch.tensor(index, device=variances.device).T
        return cls(variances.log(), table, variances.new_tensor([*spreads.values()]), (*spreads,))

    def vector(self, known: Mapping[Hashable, float]) -> Tensor:
        """η, from those of its numbers that are known by name."""
        return self.spread.new_tensor([known.get(name, 0.0) for name in self.names])

    def variances(self, eta: Tensor) -> Tensor:
        return (self.guess + eta[self.groups].sum(0)).exp()

    def surprise(self, eta: Tensor) -> float:
        return float((eta / self.spread).square().sum() / 2)

    def total(self, values: Tensor) -> Tensor:
        """Over each group's members."""
        return torch.zeros_like(self.spread).index_add(0, self.groups.flatten(), values.repeat(len(self.groups)))

    def curvature(self, values: Tensor) -> Tensor:
        """Of the surprise, plus a sum whose curvature in each log variance is `values`."""
        n, depth = len(self.spread), len(self.groups)
        pairs = (self.groups[:, None] * n + self.groups).flatten()
        return (self.spread**-2).diag().flatten().index_add(0, pairs, values.repeat(depth**2)).view(n, n)

    def updated(self, eta: Tensor, squares: Tensor, seen: Tensor, tilt: Tensor | float = 0) -> Tensor:
        """MacKay's rule: each variance counts as measured by a sum of `squares`, on `seen` degrees of freedom."""
        for _ in range(NEWTON_STEPS):
            ratio = squares / self.variances(eta)
            slope = self.total(ratio - seen) / 2 - eta / self.spread**2 + tilt
            root = cholesky(self.curvature((ratio + seen) / 4))
            eta = eta + torch.cholesky_solve(slope[:, None], root)[:, 0].clamp(-LONGEST_MOVE, LONGEST_MOVE)
        return eta

    def perturbed(self, eta: Tensor, best: "Posterior", sign: int, rng: torch.Generator) -> "Posterior":
        """At a draw of the variances: the maximum, once the slope has been tilted by as much as chance would.

        That is exact for a Gaussian posterior (Oliver, He and Reynolds, 1996). Unlike Laplace's method, it also heeds
        a variance that may be as small as it likes, and no larger. The `best`'s first variances are fixed.
        """
        fixed, posterior = len(best.variances) - len(self.guess), best
        normal = torch.randn(len(best.root), 1, generator=rng).to(eta)
        chance = best.squares(torch.linalg.solve_triangular(best.root.T, normal, upper=True)[:, 0])
        tilt = sign * self.total((chance / best.variances - best.statistics[1])[fixed:]) / 2
        most = STEEPEST * self.total(best.statistics[1][fixed:])
        tilt = tilt.clamp(-most, most)
        for _ in range(PERTURBED_UPDATES):
            squares, seen = posterior.statistics
            eta = self.updated(eta, squares[fixed:], seen[fixed:], tilt)
            posterior = best.model.at(torch.cat([best.variances[:fixed], self.variances(eta)]))
        return posterior


@dataclass(frozen=True, eq=False)
class LinearModel:
    """y = `design` w + errors, with w (p,) independent. The errors' covariance is `noise` plus some `components`.

    Its variances are those of the weights, and then each component's multiple.
    """

    design: Tensor
    y: Tensor
    noise: Tensor
    components: Sequence[Tensor] = ()

    def at(self, variances: Tensor) -> "Posterior":
        own, multiples = variances.tensor_split([self.design.shape[1]])
        total = self.noise + gram(self.design * own.sqrt().float())
        for multiple, component in zip(multiples.tolist(), self.components, strict=True):
            total.add_(component, alpha=multiple)
        return Posterior(self, variances, cholesky(total))


@dataclass(frozen=True, eq=False)
class Posterior:
    """`root` is Cholesky's, of y's covariance C with the weights integrated out."""

    model: LinearModel
    variances: Tensor
    root: Tensor
    _roots: dict[int, Tensor] = field(default_factory=dict)

    def partial_root(self, count: int) -> Tensor:
        """Of the errors' covariance, with only so many components."""
        if count not in self._roots:
            multiples, model = self.variances[self.model.design.shape[1] :], self.model
            self._roots[count] = cholesky(sum(map(torch.mul, multiples[:count], model.components), model.noise))
        return self._roots[count]

    @cached_property
    def dual(self) -> Tensor:
        return self.solved(self.model.y)

    def solved(self, y: Tensor) -> Tensor:
        """C⁻¹ y, for one y or for rows of them."""
        return torch.cholesky_solve(torch.atleast_2d(y).T, self.root).T.reshape(y.shape)

    @cached_property
    def mean(self) -> Tensor:
        return self.weights(self.dual[None])[0]

    def weights(self, duals: Tensor) -> Tensor:
        """(R, K) -> (R, p)."""
        design = self.model.design
        return duals @ design.double() * self.variances[: design.shape[1]]

    def variance(self, row: int) -> float:
        """Of what one row of the design makes of the weights."""
        design = self.model.design.double()
        shared = design @ (design[row] * self.variances[: design.shape[1]])
        return max(float(shared[row] - shared @ self.solved(shared)), 1e-12)

    def simulated(self, count: int, components: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        """Weights (count, p) from the prior, and a y (count, K) for each, with errors of so many `components`."""
        design = self.model.design
        weights, errors = (torch.randn(count, size, generator=rng).to(self.root) for size in design.T.shape)
        weights *= self.variances[: design.shape[1]].sqrt()
        return weights, (weights.float() @ design.T).double() + errors @ self.partial_root(components).T

    def squares(self, dual: Tensor) -> Tensor:
        """For each variance, the sum of squares that it accounts for in the y of this `dual`."""
        more = [dual @ each @ dual for each in self.model.components]
        return torch.hstack([(dual @ self.model.design.double()).square(), *more]).clamp(min=0) * self.variances**2

    @cached_property
    def statistics(self) -> tuple[Tensor, Tensor]:
        """For each variance: its `squares`, and how many numbers the data determine."""
        components, exact = self.model.components, self.root.square().sum(1).max() > SINGLE
        root = self.root if exact else self.root.float()
        white = triangular_inverse(root)
        inverse = product(white.T[None], white[None])[0].double() if components else white
        own = product(white[None], self.model.design[None].to(root))[0].square().sum(0).double()
        seen = torch.hstack([own, *(torch.vdot(inverse.flatten(), each.flatten()) for each in components)])
        return self.squares(self.dual), seen.clamp(min=0) * self.variances


def cholesky(matrix: Tensor) -> Tensor:
    """Rounding can leave a covariance a little short of positive, so its diagonal is raised until it has a root."""
    for power in range(-12, 1):
        root, failed = torch.linalg.cholesky_ex(matrix)
        if not failed:
            return root
        matrix = matrix + (10.0**power * matrix.diag().abs().max()).expand(len(matrix)).diag()
    raise FloatingPointError("A covariance is not finite.")


def inverse_root(covariance: Tensor) -> Tensor:
    return triangular_inverse(cholesky(covariance))


def gram(columns: Tensor) -> Tensor:
    """A Aᵀ in double precision, of A in single."""
    strength = columns.square().sum(0)
    strong, weak = columns[:, strength > STRONG].double(), columns[:, (strength <= STRONG) & (strength > 1e-6)]
    return product(weak[None], weak.T[None])[0].double().addmm_(strong, strong.T)


def denoised(groups: Tensor, variances: Tensor) -> Tensor:
    """The mean of independent estimates (G, K, p) of a whitened design, with its noise taken out.

    Noise looks like information, most of all where there is none. So each direction shrinks by the share of its
    precision that the groups' scatter explains: regression calibration (Carroll et al., 2006).
    """
    scale, mean, count = variances.sqrt().float(), groups.mean(0), len(groups)
    used = ((mean * scale).square().sum(0) > SEEN / 10).nonzero()[:, 0]
    a = (mean[:, used] * scale[used])[None]
    wide = len(used) > len(mean)
    squares, axes = torch.linalg.eigh((product(a, a.mT) if wide else product(a.mT, a))[0])
    squares, axes = squares[keep := squares > SEEN + 1e-6 * squares[-1:].sum()], axes[None][..., keep]
    axes = product(a.mT, axes) / squares.sqrt() if wide else axes
    along = product(groups[..., used].flatten(0, 1)[None], axes * scale[used, None])[0].view(count, len(mean), -1)
    whitened = along / (1 + squares).sqrt()
    scatter = (whitened - whitened.mean(0)).flatten(0, 1)[None] / (count * (count - 1)) ** 0.5
    shares, turn = torch.linalg.eigh(product(scatter.mT, scatter)[0])
    lost = whitened.mean(0) @ ((turn * shares.clamp(0, 1)) @ turn.T * (1 + squares).sqrt())
    return mean.index_add(1, used, product(lost[None], axes.mT)[0] / scale[used], alpha=-1)
