"""The Kalman filter as a parallel scan (Särkkä and García-Fernández, 2021), whose work is linear in the steps.

Steps lie along the axis before a matrix's two, and a vector is a column. A step whose slope is zero begins afresh, so
any number of tracks can lie end to end.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.simulation.gaussian import inverse_root

Parts = Sequence[Tensor]


@dataclass(frozen=True, eq=False)
class Steps:
    """Each takes a state x to `slope` x + `offset`, and adds a Gaussian of covariance `scatter`.

    The first m coordinates are then measured as zero, with an error whose covariance is `error`, (m, m).
    """

    slope: Tensor
    offset: Tensor
    scatter: Tensor
    error: Tensor

    def after(self, mean: Tensor, covariance: Tensor) -> "Steps":
        """From these states, whatever came before."""
        scatter = self.slope @ covariance @ self.slope.mT + self.scatter
        return Steps(torch.zeros_like(self.slope), self.slope @ mean + self.offset, scatter, self.error)

    def forecast(self) -> tuple[Tensor, Tensor]:
        """From a state of zero: the measurement's mean, and the matrix that whitens it."""
        m = self.error.shape[-1]
        return self.offset[..., :m, :], inverse_root(self.scatter[..., :m, :m] + self.error)

    def updated(self) -> Parts:
        """Given the measurement: the slope, offset and scatter; then its information about the state before."""
        (mean, white), m = self.forecast(), self.error.shape[-1]
        gain, seen, residual = white @ self.scatter[..., :m, :], white @ self.slope[..., :m, :], -white @ mean
        ahead = self.slope - gain.mT @ seen, self.offset + gain.mT @ residual, self.scatter - gain.mT @ gain
        return *ahead, seen.mT @ residual, seen.mT @ seen

    def states(self) -> tuple[Tensor, Tensor]:
        """The mean and covariance before each step, given all that was measured until then."""
        mean, covariance = scanned(self.updated(), _filtered)[1:3]
        return mean.roll(1, -3), covariance.roll(1, -3)

    def kept(self) -> Tensor:
        """The slope of the `updated` offset by the offset."""
        white, m, eye = self.forecast()[1], self.error.shape[-1], torch.eye(self.slope.shape[-1]).to(self.slope)
        return eye - self.scatter[..., :m] @ white.mT @ white @ eye[:m]

    def response(self, states: tuple[Tensor, Tensor], follows: Tensor, shifts: Tensor) -> Tensor:
        """How far the whitened forecasts move, (n, m, p), for each column of `shifts` to the offsets, (n, d, p).

        A step that `follows` the one before feels that one's shift too.
        """
        ahead = self.after(*states)
        moved = scanned([follows * self.slope @ ahead.kept().roll(1, -3), shifts], _composed)[1]
        return ahead.forecast()[1] @ moved[..., : self.error.shape[-1], :]


def scanned(parts: Parts, join: Callable[[Parts, Parts], Parts]) -> Parts:
    """Each element joined to all those before it, by recursion on neighbouring pairs. `join` must be associative."""
    if (n := parts[0].shape[-3]) < 2:
        return parts

    def some(every: Parts, rows: slice) -> Parts:
        return [part[..., rows, :, :] for part in every]

    odd = scanned(join(some(parts, slice(0, n - 1, 2)), some(parts, slice(1, n, 2))), join)
    even = join(some(odd, slice((n - 1) // 2)), some(parts, slice(2, n, 2)))
    order = torch.cat([torch.arange(0, n, 2), torch.arange(1, n, 2)]).argsort()
    return [torch.cat(each, -3).index_select(-3, order) for each in zip(some(parts, slice(1)), even, odd, strict=True)]


def _composed(first: Parts, second: Parts) -> Parts:
    """Of two affine maps."""
    return second[0] @ first[0], second[0] @ first[1] + second[1]


def _filtered(first: Parts, second: Parts) -> Parts:
    """Two `updated` steps as one."""
    (a1, b1, c1, eta1, j1), (a2, b2, c2, eta2, j2) = first, second
    shrink = torch.linalg.inv_ex(torch.eye(a1.shape[-1]).to(a1) + c1 @ j2).inverse
    onward, back = a2 @ shrink, (shrink @ a1).mT
    ahead = onward @ a1, onward @ (b1 + c1 @ eta2) + b2, onward @ c1 @ a2.mT + c2
    return *ahead, back @ (eta2 - j2 @ b1) + eta1, back @ j2 @ a1 + j1
