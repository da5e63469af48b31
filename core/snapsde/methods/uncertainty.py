"""Error bars from the Jacobian of the whitened residual, and which parameters deserve one."""

import torch
from torch import Tensor

SIGNAL_TO_NOISE = 3.0
"""A direction is determined if its curvature is at least this many times what chance alone would give."""
LAW_REACH = 1.0
"""In the frame: about as far as a weight of an initial law can move, even if the data do not hold it."""


def standard_errors(halves: Tensor, to_reported: Tensor, vague: float) -> tuple[Tensor, Tensor, int]:
    """The reported parameters' errors (p,), whether each is determined (p,), and how many directions are.

    `halves` (2, K, q) are Jacobians from disjoint starts and independent noise. Chance gives any Jacobian full rank;
    their difference measures how much of JᵀJ is chance. `to_reported` is (p, q). A standard error of `vague` along a
    move says nothing.
    """
    jacobian, noise = halves.mean(0), (halves[0] - halves[1]) / 2
    floor = torch.eye(jacobian.shape[1], dtype=halves.dtype, device=halves.device) / vague**2
    unmix = torch.linalg.inv(torch.linalg.cholesky(noise.T @ noise + floor))
    ratio, axes = torch.linalg.eigh(unmix @ (jacobian.T @ jacobian + floor) @ unmix.T)
    determined = ratio > SIGNAL_TO_NOISE
    # Of the curvature `ratio`, 1 is chance: it adds to the estimate's scatter and not to the pull towards the truth.
    variance = torch.where(determined, ratio / (ratio - 1) ** 2, 1 / ratio)
    parts = to_reported @ unmix.T @ axes * variance.sqrt()
    return (
        parts.norm(dim=1),
        parts[:, ~determined].norm(dim=1) < parts[:, determined].norm(dim=1),
        int(determined.sum()),
    )


def profiled(halves: Tensor, wanted: int, vague: float) -> tuple[Tensor, int]:
    """The first `wanted` columns of `halves`, less what the rest can imitate; and how many directions those determine.

    An initial law has many weights that nothing determines. They matter only where they can mimic the equation.
    """
    own, rest = halves.tensor_split([wanted], 2)
    if not (count := rest.shape[2]):
        return own, 0
    jacobian, prior = rest.mean(0), torch.eye(count).to(rest) / LAW_REACH**2
    noise = (rest[0] - rest[1]) / 2  # A direction that is mostly chance could imitate anything, at a huge weight.
    imitation = torch.linalg.solve(jacobian.T @ jacobian + noise.T @ noise + prior, jacobian.T @ own.mean(0))
    return own - rest @ imitation, standard_errors(rest, prior, vague)[2]
