"""Error bars from the Jacobian of the whitened residual, and which parameters deserve one."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

SIGNAL_TO_NOISE = 3.0
"""A direction is determined if its curvature is at least this many times what chance alone would give."""
LAW_REACH = 1.0
"""In the frame: about as far as a weight of an initial distribution can move, even if the data do not hold it."""


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """Independent errors of the named part of θ: (p, r) along directions that are `known`, and the `vague` rest.

    A `centre` has the θ at which they were taken, and the step that Gauss-Newton would still take from the estimate.
    """

    known: Tensor
    vague: Tensor
    centre: tuple[Tensor, Tensor] | None = None

    def of(self, slopes: Tensor) -> tuple[Tensor, Tensor]:
        """The standard errors of quantities with these slopes (m, p), and whether each is determined."""
        known, vague = ((slopes @ part).norm(dim=1) for part in (self.known, self.vague))
        return known.hypot(vague), vague <= known

    def complexity(self, metric: Tensor, size: float) -> float:
        """Twice the logarithm of Occam's factor, if each direction could have changed the fields by their `size`."""
        errors = torch.cat([self.known, self.vague], 1)
        squares = torch.linalg.eigvalsh(errors.T @ metric @ errors)
        return float((max(size, 1) ** 2 / squares[squares > 1e-12 * squares[-1:]]).log1p().sum())

    def widened(self, factor: float) -> "Uncertainty":
        return replace(self, known=self.known * factor, vague=self.vague * factor)


def signal_to_noise(halves: Tensor, vague: float) -> tuple[Tensor, Tensor]:
    """The curvature along each direction of a Jacobian, over what chance alone would give; and those directions.

    `halves` (2, K, q) are Jacobians from disjoint starts and independent noise. Chance gives any Jacobian full rank;
    their difference measures how much of JᵀJ is chance. A standard error of `vague` along one says nothing.
    """
    jacobian, noise = halves.mean(0), (halves[0] - halves[1]) / 2
    floor = torch.eye(jacobian.shape[1], dtype=halves.dtype, device=halves.device) / vague**2
    unmix = torch.linalg.inv(torch.linalg.cholesky(noise.T @ noise + floor))
    ratio, axes = torch.linalg.eigh(unmix @ (jacobian.T @ jacobian + floor) @ unmix.T)
    return ratio, unmix.T @ axes


def calibrated(halves: Tensor) -> Tensor:
    """Their mean, less the share of each direction that is chance (regression calibration)."""
    ratio, directions = signal_to_noise(halves, 1 / LAW_REACH)
    return halves.mean(0) @ (directions * (1 - 1 / ratio).clamp(min=0)) @ torch.linalg.inv(directions)


def along_directions(halves: Tensor, vague: float) -> Uncertainty:
    ratio, directions = signal_to_noise(halves, vague)
    determined = ratio > SIGNAL_TO_NOISE
    # Of the curvature `ratio`, 1 is chance: it adds to the estimate's scatter and not to the pull towards the truth.
    variance = torch.where(determined, ratio / (ratio - 1) ** 2, 1 / ratio)
    parts = directions * variance.sqrt()
    return Uncertainty(parts[:, determined], parts[:, ~determined])


def marginalised(halves: Tensor, wanted: int, vague: float) -> tuple[Tensor, int]:
    """The first `wanted` columns of `halves`, less what the rest can imitate; and how many directions those determine.

    An initial distribution has many weights that nothing determines. They matter only where they mimic the equation.
    """
    own, rest = halves.tensor_split([wanted], 2)
    if not (count := rest.shape[2]):
        return own, 0
    jacobian, prior = rest.mean(0), torch.eye(count).to(rest) / LAW_REACH**2
    noise = (rest[0] - rest[1]) / 2  # A direction that is mostly chance could imitate anything, at a huge weight.
    imitation = torch.linalg.solve(jacobian.T @ jacobian + noise.T @ noise + prior, jacobian.T @ own.mean(0))
    return own - rest @ imitation, along_directions(rest, vague).known.shape[1]
