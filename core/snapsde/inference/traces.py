"""Profile traces by simulation: χ² along the weakest directions of the coefficients, with the rest refitted."""

import math
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

from snapsde.inference.error_bars import Minimum
from snapsde.inference.surrogate import Bend, Surrogate

WEAK = 0.1
"""A standard error that changes the coefficients by this share is worth a trace."""
MOST_TRACES, MOST_NODES, MOST_STEPS = 4, 8, 3
NEAR, FAR = 0.3, 3.0
"""As a share of the coefficients: where the minimum's own Jacobian ends, and where a trace does."""
FIRST, END, STRIDE = 2.0, 2.7, 1.5
"""In standard errors: the first node, the last, and the most between two."""
QUADRATIC, ROUGHLY = 0.12, 0.35
"""A first node whose root of χ² is within this share of the expected one ends its trace. Along an axis that is
not weak, the second share will do: that only guards against a flat direction which an inexact Jacobian has hidden."""


@dataclass(frozen=True, eq=False)
class Node:
    """The parameters' `values`, their surrogate residual `w`, an initial `law`'s weights, and the root of χ²'s rise."""

    values: Tensor
    w: Tensor
    law: Tensor
    root: float


@dataclass(frozen=True, eq=False)
class Trace:
    """From the minimum outwards. It is `open` if χ² had not risen when the coefficients had changed beyond measure."""

    axis: int
    nodes: list[Node]
    open: bool


class Tracer:
    """It works in the surrogate's residual, and then an initial distribution's weights."""

    def __init__(self, minimum: Minimum, surrogate: Surrogate, values: Tensor) -> None:
        self.minimum, self.surrogate, self.model = minimum, surrogate, minimum.model.within(minimum.model.space)
        self.size, self.r = float(surrogate.centre.norm()), len(surrogate.sizes)
        law = minimum.theta[len(values) :]
        self.ridge = torch.cat([surrogate.sizes, torch.ones_like(law)]).diag()
        self.slopes = self._jacobian(surrogate.values, law, own=True)
        self.least = self._refitted(minimum.forecast.white @ minimum.residual, self.slopes, None)[1]
        self.first = Node(values, values.new_zeros(self.r), law, 0.0)

    def _theta(self, values: Tensor, law: Tensor) -> Tensor:
        return torch.cat([self.surrogate.theta(values), law])

    def _jacobian(self, values: Tensor, law: Tensor, own: bool = False) -> Tensor:
        slopes = (self.minimum.model if own else self.model).slopes(self._theta(values, law))
        named, rest = (self.minimum.forecast.white @ slopes.halves.mean(0)).tensor_split(
            [slopes.halves.shape[2] - len(law)], 1
        )
        along = self.surrogate.to_values @ slopes.basis.directions[: len(values), : named.shape[1]]
        moves = self.surrogate.solver.jacobian(values[None])[0, : self.r] @ along
        return torch.cat([named @ torch.linalg.pinv(moves, rtol=1e-9), rest], 1)

    def _refitted(self, residual: Tensor, slopes: Tensor, held: int | None) -> tuple[Tensor, float]:
        """A damped Gauss-Newton step that keeps one axis, and the χ² that it promises."""
        free = slopes * slopes.new_tensor([i != held for i in range(slopes.shape[1])])
        step = -torch.linalg.solve(free.T @ free + self.ridge**2, free.T @ residual)
        return step, float((residual + free @ step).square().sum())

    def _node(self, axis: int, start: Node, goal: Tensor, widening: float) -> Node:
        """At the `goal`'s place on that axis, or as near as the model can come."""
        values, white, (w, law) = start.values, self.minimum.forecast.white, goal.tensor_split([self.r])
        far = float((w * self.surrogate.sizes).norm()) > NEAR * self.size
        for _ in range(MOST_STEPS):
            values = self.surrogate.nearest(values[None], w[None])[0]
            w = self.surrogate(values[None])[0, : self.r]
            residual = (white @ (self.model(self._theta(values, law)) - self.minimum.target)).nan_to_num(1e6)
            step, chi2 = self._refitted(residual, self._jacobian(values, law) if far else self.slopes, axis)
            w, law = w + step[: self.r], law + step[self.r :]
            if residual @ residual - chi2 < (1 + 0.3 * (chi2 - self.least)) * widening**2:
                break
        return Node(values, w, law, math.sqrt(max(chi2 - self.least, 0)) / widening)

    def _line(self, axis: int) -> tuple[Tensor, float]:
        """The trace's tangent; and the factor by which misfit and replicates have widened the error along it."""
        line = self._refitted(self.slopes[:, axis], self.slopes, axis)[0]
        line[axis] = 1
        return line, max(float((self.slopes @ line).norm()), 1)

    def holds(self) -> bool:
        """Whether χ² rises roughly as it should along the weakest axis."""
        line, widening = self._line(0)
        node = self._node(0, self.first, torch.cat([self.first.w, self.first.law]) + FIRST * line, widening)
        return (place := float(node.w[0])) > FIRST / 2 and abs(node.root / place - 1) < ROUGHLY

    def trace(self, axis: int, side: int) -> Trace:
        (line, widening), nodes, unit = self._line(axis), [self.first], self.size / float(self.surrogate.sizes[axis])

        def place(node: Node) -> float:
            return side * float(node.w[axis])

        def joined(node: Node) -> Tensor:
            return torch.cat([node.w, node.law])

        goal, start = joined(self.first) + side * min(FIRST, 2 * NEAR * unit) * line, self.first
        for _ in range(MOST_NODES):
            node = self._node(axis, start, goal, widening)
            if min(abs(place(node) - place(other)) for other in nodes) < 0.01 * min(unit, 1) or place(node) < 0:
                break  # At a bound, or where a noise has vanished.
            nodes = sorted([*nodes, node], key=place)
            if len(nodes) == 2 and place(node) > 0.9 * FIRST and abs(node.root / place(node) - 1) < QUADRATIC:
                return Trace(axis, nodes[:1], False)
            gaps = [
                (a, b)
                for a, b in pairwise(nodes)
                if a.root < FIRST and b.root > a.root + STRIDE + 0.7 * (a is self.first)
            ]
            before, start = nodes[-2:]
            if gaps:
                start, goal = gaps[0][0], (joined(gaps[0][0]) + joined(gaps[0][1])) / 2
            elif start.root > END or place(start) > FAR * unit:
                break
            else:
                further = place(start) * min(max(1 / max(start.root, 1e-9), 0.4), 1.0)
                goal = joined(start) + (joined(start) - joined(before)) * further / (place(start) - place(before))
        return Trace(axis, nodes, place(nodes[-1]) > unit and max(node.root for node in nodes) < END)

    def bend(self, axis: int, down: Trace, up: Trace) -> Bend:
        """Along a trace the surrogate's χ² is the simulated one. Past an open end, it rises like a wall.

        Past an end that the model could not get beyond, it goes on as it has on average.
        """
        line, knots, changes = self._line(axis)[0][: self.r], [], []
        for side, trace in ((-1, down), (1, up)):
            root = 0.0
            places = [(side * line, 1.0)] if len(trace.nodes) == 1 else []
            for node in trace.nodes[1:]:
                places.append((node.w, root := max(node.root, root + 0.02)))
            if trace.open or 0 < root < END:
                places.append((1.05 * places[-1][0], root + 2 * END) if trace.open else (2 * places[-1][0], 2 * root))
            knots += [w[axis] for w, _ in places]
            changes += [w - side * height * line for w, height in places]
        order = (every := torch.stack([*knots, 0 * line[0]])).argsort()
        return Bend(axis, every[order], torch.stack([*changes, 0 * line])[order])


def traced(minimum: Minimum, surrogate: Surrogate, values: Tensor) -> tuple[Surrogate, list[Trace]]:
    """With a bend for each weak axis along which χ² is not quadratic. The minimum has those `values`."""
    tracer, bends, traces = Tracer(minimum, surrogate, values), [], []
    weak = int((surrogate.sizes > WEAK * surrogate.centre.norm()).sum())
    for axis in range(min(weak, MOST_TRACES) if weak else int(not tracer.holds())):
        down, up = both = [tracer.trace(axis, side) for side in (-1, 1)]
        if down.nodes[1:] or up.nodes[1:]:
            bends.append(tracer.bend(axis, down, up))
            traces += both
    return surrogate.bent(bends), traces
