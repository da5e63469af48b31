"""The Jacobian of the feature means for an affine drift with constant noise, from one draw for each snapshot.

A particle then ends at M x + b + L ξ, where ξ is standard normal. So the means depend on the many parameters only
through [M b L], whose derivatives are those of a matrix exponential (Van Loan, 1978).
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from snapsde._accel.threads import shared
from snapsde.model.dynamics import Dynamics
from snapsde.model.term import as_matrix
from snapsde.objectives.ensemble import Ensemble
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.initial import Previous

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
    times, features = experiment.grid.times, ensembles[0].loss.features
    restarts = isinstance(experiment.start, Previous)
    spans = (times[k + 1] - times[k * restarts] for k in range(len(features)))
    each_map = [*shared(lambda span: _maps(experiment.dynamics, rows, span), spans)]

    def slopes(own: Ensemble) -> Tensor:
        clouds, found = experiment.start.place(theta, own.starts[: own.used], rng := own.seed.on(theta.device)), []
        for k, (phi, maps) in enumerate(zip(features, each_map, strict=True)):
            cloud = clouds[k * restarts].map(lambda x: x.tile(own.repeats))
            noise = torch.randn(cloud.x.shape, generator=rng, device=theta.device)
            causes = torch.cat([cloud.x, torch.ones_like(noise[:1]), noise])
            pulls = phi.summed_slopes(maps[0].float() @ causes, causes * cloud.shares)
            changes = ((maps[1:] - maps[0]) / DIFFERENCE).float()
            by_coordinate = one_hot(phi.coordinates, changes.shape[1]).to(pulls)
            found.append(torch.einsum("ski,skj->kij", by_coordinate, pulls).flatten(1) @ changes.flatten(1).T)
        return torch.cat(found)

    return torch.stack([*shared(slopes, ensembles)]).double().nan_to_num(0, 0, 0)
