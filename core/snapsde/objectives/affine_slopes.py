"""The Jacobian of the feature means for an affine drift with constant noise, from one draw for each snapshot.

A particle then ends at M x + b + L ξ, where ξ is standard normal. So the means depend on the many parameters only
through [M b L], whose derivatives are those of a matrix exponential (Van Loan, 1978).
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from snapsde.model.dynamics import Dynamics
from snapsde.model.term import as_matrix
from snapsde.objectives.ensemble import Ensemble
from snapsde.simulation.experiment import Experiment

FEWEST_COORDINATES = 4
"""In fewer, a simulation for each parameter costs no more."""
DIFFERENCE = 1e-6
JITTER = 1e-10
LONGEST = 4.0
"""The norm of the drift's matrix times a span. Over a longer one, the exponential of its opposite loses precision."""


def suits(experiment: Experiment) -> bool:
    dynamics, frame = experiment.dynamics, experiment.dynamics.frame
    plain = not (frame.jumps or frame.floors or frame.walls or frame.periodic or frame.hidden or frame.conditions.names)
    affine = dynamics.drift.affine and dynamics.diffusion.constant and len(dynamics.terms) == 2
    return plain and affine and frame.dim >= FEWEST_COORDINATES and not (experiment.start.learned or experiment.pairs)


def _maps(dynamics: Dynamics, theta: Tensor, span: float) -> Tensor:
    """[M b L] for each row of θ, (B, d, 2d + 1)."""
    d, pad = dynamics.frame.dim, torch.nn.functional.pad
    corners, now = pad(torch.eye(d).to(theta), (0, 1)).expand(len(theta), -1, -1), theta.new_zeros(())
    drift, diffusion = (field(corners, now) for field in dynamics.bind(theta, theta.dtype))
    a, g = drift[..., :d] - drift[..., d:], as_matrix(diffusion)[..., 0]
    doublings = int((torch.linalg.matrix_norm(a[0], 1) * span / LONGEST).nan_to_num().log2().ceil().clamp(0, 30))
    h = span / 2**doublings
    moved = torch.linalg.matrix_exp(h * pad(torch.cat([a, drift[..., d:]], 2), (0, 0, 0, 1)))
    both = torch.linalg.matrix_exp(h * torch.cat([torch.cat([a, g @ g.mT], 2), pad(-a.mT, (d, 0))], 1))
    spread = both[:, :d, d:] @ both[:, :d, :d].mT
    for _ in range(doublings):
        moved, spread = moved @ moved, spread + moved[:, :d, :d] @ spread @ moved[:, :d, :d].mT
    return torch.cat([moved[:, :d], torch.linalg.cholesky_ex(spread + JITTER * torch.eye(d).to(theta)).L], 2)


def affine_slopes(ensembles: Sequence[Ensemble], theta: Tensor, directions: Tensor) -> Tensor:
    """(ensembles, K, q), along the `directions` (size, q). They differ only in their starts and their noise."""
    experiment, rows = ensembles[0].experiment, theta + DIFFERENCE * torch.nn.functional.pad(directions.T, (0, 0, 1, 0))
    rngs, times, found = [own.seed.on(theta.device) for own in ensembles], experiment.grid.times, []
    starts = [
        experiment.start.place(theta, own.starts[: own.used], rng) for own, rng in zip(ensembles, rngs, strict=True)
    ]
    for k, phi in enumerate(ensembles[0].loss.features):
        first = min(k, len(starts[0]) - 1)
        maps, each = _maps(experiment.dynamics, rows, times[k + 1] - times[first]), []
        changes = ((maps[1:] - maps[0]) / DIFFERENCE).float()[:, phi.coordinates]
        for own, clouds, rng in zip(ensembles, starts, rngs, strict=True):
            cloud = clouds[first].map(lambda x, count=own.repeats: x.tile(count))  # type: ignore[misc]
            noise = torch.randn(cloud.x.shape, generator=rng, device=theta.device)
            causes = torch.cat([cloud.x, torch.ones_like(noise[:1]), noise])
            pulls = phi.slopes(maps[0].float() @ causes) @ (causes * cloud.shares).T
            each.append(torch.einsum("skj,qskj->kq", pulls, changes))
        found.append(torch.stack(each))
    return torch.cat(found, 1).double().nan_to_num(0, 0, 0)
