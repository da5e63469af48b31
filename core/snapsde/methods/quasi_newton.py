"""BFGS: maximises a function whose curvature is at most about 1 in every direction."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

MOST_RETREATS = 6
FLATTEST = 0.2
"""One step lowers the curvature along it to no less than this share, so that a convex stretch does no harm."""


def ascend(
    function: Callable[[Tensor], tuple[float, Tensor]], first: Tensor, radius: float, negligible: float, blur: float
) -> Iterator[tuple[Tensor, float]]:
    """Yields the point and its value, first and after each step. It ends once the next could gain only `negligible`.

    `function` gives a value and a gradient, which may be NaN. No step is longer than `radius`. Between values that
    differ by less than their `blur`, the gradients decide.
    """
    x, (value, slope), curvature = first, function(first), torch.eye(len(first)).to(first)
    while True:
        yield x, value
        step = torch.linalg.solve_ex(curvature, slope).result
        if not slope @ step / 2 > negligible:
            return
        step = step * min(1, radius / float(step.norm()))
        for _ in range(MOST_RETREATS):
            tried, ahead = function(x + step)
            gain = tried - value if not abs(tried - value) < blur else (slope + ahead) @ step
            if gain > 0 and ahead.isfinite().all():
                break
            step = step / 4
        else:
            return
        expected, change = curvature @ step, slope - ahead
        if (share := change @ step / (expected @ step)) < FLATTEST:  # Powell's damping.
            change = expected.lerp(change, (1 - FLATTEST) / (1 - share))
        curvature = curvature + change.outer(change) / (change @ step) - expected.outer(expected) / (expected @ step)
        x, value, slope = x + step, tried, ahead
