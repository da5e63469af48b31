"""Carrying each snapshot to the next by its transition, with no simulated paths: Hathcock et al., eqs. 6 to 8."""

from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.model import flow, gaussian
from snapsde.model.dynamics import Dynamics
from snapsde.model.mesh import Mesh
from snapsde.model.stepping import Grid

GAUSSIAN = ("refined", "gaussian")
CARRIED = (*GAUSSIAN, "fokker-planck", "flow")


@dataclass(frozen=True, eq=False)
class Carrier:
    """Stands in for a stepper. `fokker-planck` needs the `mesh`, and `flow` the weights of the `score`."""

    dynamics: Dynamics
    transition: str
    wall: float
    mesh: Mesh | None = None
    score: Tensor | None = None

    def carry(self, theta: Tensor, z: Tensor, grid: Grid, rng: torch.Generator) -> Tensor:
        """From points (intervals, d, n), as many at the end of each interval, differentiable in θ (size,)."""
        dynamics, times, count, (_, d, n) = self.dynamics, z.new_tensor(grid.times), max(grid.counts), z.shape
        if mesh := self.mesh:
            mass = mesh.evolve(dynamics, theta, mesh.deposit(z), times[:-1], times.diff(), count)
            return mesh.sample(mass, torch.rand(z.shape, generator=rng, device=z.device))
        points, t, gap = (
            z.transpose(0, 1).flatten(1),
            times[:-1].repeat_interleave(n),
            times.diff().repeat_interleave(n),
        )
        if self.score is not None:
            field = flow.velocity(dynamics, theta, self.score, z.dtype)
            ends = flow.carry(field, points[None], t, gap, count, self.wall)[0]
        else:
            setting_out = dynamics, theta[None], points.double(), t.double(), gap.double()
            one_step = self.transition == "gaussian"
            mean, spread = (
                gaussian.one_step(*setting_out) if one_step else gaussian.refined(*setting_out, count, self.wall)
            )
            noise = torch.randn(len(t), d, 1, generator=rng, device=z.device, dtype=torch.float32)
            ends = (mean[0] + (gaussian.root(spread[0]) @ noise.double())[..., 0].T).nan_to_num().to(z.dtype)
        return ends.unflatten(1, (-1, n)).transpose(0, 1)
