"""BFGS, with Powell's damping."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.optimize.optimizer import Optimizer, Point, State

MOST_RETREATS = 6
FLATTEST = 0.2
"""One step lowers the curvature along it to no less than this share, so that a concave stretch does no harm."""


@dataclass(frozen=True, eq=False)
class Smooth:
    """`function` gives a value and its gradient, which may be NaN. The loss is that value over `count`.

    Along the `directions` (p, q), its curvature is at most about 1. Values are uncertain by their `noise`.
    """

    function: Callable[[Tensor], tuple[float, Tensor]]
    directions: Tensor
    noise: float = 0
    count: int = 1


@dataclass(frozen=True, eq=False)
class Reached(Point):
    """It has `moved` so far along each direction. There the function has that `value`, `slope` and `curvature`."""

    moved: Tensor
    value: float
    slope: Tensor
    curvature: Tensor

    @property
    def distance(self) -> float:
        return float(self.moved.norm())


@dataclass(frozen=True)
class BFGS(Optimizer[Smooth, Reached]):
    """No step is longer than `radius`. It ends once the next could gain only `negligible`."""

    radius: float
    negligible: float

    def steps(self, objective: Smooth, theta: Tensor, saved: State) -> Iterator[Reached]:
        directions = objective.directions

        def along(v: Tensor) -> tuple[float, Tensor]:
            value, gradient = objective.function(theta + directions @ v)
            return value, gradient @ directions

        if saved:
            last = Reached.restored(saved, theta.device)
            v, value, slope, curvature = last.moved, last.value, last.slope, last.curvature
        else:
            v = directions.new_zeros(directions.shape[1])
            (value, slope), curvature = along(v), torch.eye(len(v)).to(v)
        while True:
            yield Reached(theta + directions @ v, value / objective.count, v, value, slope, curvature)
            step = -torch.linalg.solve_ex(curvature, slope).result
            if not -slope @ step / 2 > self.negligible:
                return
            step = step * min(1, self.radius / float(step.norm()))
            for _ in range(MOST_RETREATS):
                tried, ahead = along(v + step)
                # Between values that differ by less than their noise, the gradients decide.
                rise = tried - value if not abs(tried - value) < objective.noise else (slope + ahead) @ step
                if rise < 0 and ahead.isfinite().all():
                    break
                step = step / 4
            else:
                return
            expected, change = curvature @ step, ahead - slope
            if (share := change @ step / (expected @ step)) < FLATTEST:
                change = expected.lerp(change, (1 - FLATTEST) / (1 - share))
            curvature = (
                curvature + change.outer(change) / (change @ step) - expected.outer(expected) / (expected @ step)
            )
            v, value, slope = v + step, tried, ahead
