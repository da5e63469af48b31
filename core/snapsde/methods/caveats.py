"""Where a method that carries each snapshot to the next is known to mislead."""

from dataclasses import replace

from snapsde.methods.stationarity import still
from snapsde.methods.task import Estimate, Task

COLLAPSE = "From each previous snapshot, exact transport makes the diffusion too small, or zero if points are few."
BLIND = "The population is at rest, so any circulation in this drift is chance: fresh snapshots cannot show it."
COARSE = "The Fokker-Planck grid does not suit this equation. Change its cells, or use the transition refined."


def added(task: Task, found: Estimate) -> Estimate:
    method, dynamics, notes = task.method, task.dynamics, []
    if method.loss == "wasserstein" and method.start == "previous" and dynamics.diffusion.size:
        notes.append(COLLAPSE)
    if method.transition == "flow" and not task.same and dynamics.frame.dim > 1 and still(task).all():
        notes.append(BLIND)
    if task.carrier and (mesh := task.carrier.mesh):
        times = task.clouds[0].new_tensor(task.times)
        if not mesh.suits(dynamics, found.theta, mesh.deposit(task.origins(0)), times[:-1], times.diff()):
            notes.append(COARSE)
    return replace(found, converged=found.converged and COARSE not in notes, warnings=(*found.warnings, *notes))
