"""Maximising the likelihood: the named parameters by BFGS, and a network by Adam between sums over the pairings."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from snapsde.methods.adam import Variables
from snapsde.methods.geometry import Geometry
from snapsde.methods.likelihood.affine import affine_subspace
from snapsde.methods.likelihood.pairing import Known, Unknown
from snapsde.methods.likelihood.transition_density import PILOT_POINTS, STEP_TOLERANCE, TransitionDensity
from snapsde.methods.quasi_newton import ascend
from snapsde.model.stepping import generator

STRIDE = 0.1
"""The longest step, as the divergence that it makes in one coordinate of one move."""
FAR = 0.02
"""Likewise: after this the links, the sub-steps and the metric are chosen again."""
ROUND = 30
"""So they are after this many steps."""
NEGLIGIBLE = 1e-3
"""A gain, for each variable. One standard error is worth a half."""
FAINTEST = 1e-10
"""Directions whose information is under this share of the best one's stay as they are."""
STAGE = 25
"""Adam's steps between sums."""
HELD_OUT = 5
"""One move in this many."""
PATIENCE = 3


@dataclass(eq=False)
class Maximisation:
    """x is θ and then the turnover. `settled` says that the last ascent ended at a maximum, with sub-steps to suit."""

    pairing: Known
    transition: TransitionDensity
    x: Tensor
    value: float = -math.inf
    steps: int = 0
    settled: bool = False

    def directions(self, with_weights: bool) -> Tensor:
        """Moves (size, q) of the named parameters, each of one standard error if the pairing were known."""
        moves, task = self.pairing.moves, self.transition.task
        basis = Geometry(task).basis(self.x).moves
        if with_weights and task.dynamics.has_weights:
            basis = torch.block_diag(basis, affine_subspace(task, self.x[:-1]))
        pilot = moves.thinned(max(PILOT_POINTS, 4 * len(basis.T)) // moves.z.shape[1] + 1)
        slopes = self.transition.rough.slopes(self.x, basis, pilot)(slice(None)).flatten(0, 1)
        squares, axes = torch.linalg.eigh(slopes.T @ slopes * moves.weight.sum().clamp(min=1) / len(pilot))
        kept = squares > FAINTEST * squares[-1:]
        return basis @ axes[:, kept] / squares[kept].sqrt()

    def prepare(self, tolerance: float = STEP_TOLERANCE) -> bool:
        """Sub-steps and links for values near x. Returns whether the sub-steps suffice."""
        self.transition, resolved = self.transition.resolved(self.x, self.pairing.moves, tolerance)
        self.pairing.link(self.transition, self.x)
        return resolved

    def ascend(self, most: int, turnover: bool = False, slack: float = 1) -> None:
        """Until `steps` reaches `most`. With `slack`, every tolerance is that many times looser."""
        task, n, size = self.transition.task, len(self.pairing.moves), self.pairing.moves.z.numel()
        tolerance, self.settled = slack * STEP_TOLERANCE, False
        while True:
            resolved, first = self.prepare(tolerance), self.x
            basis = torch.block_diag(self.directions(True), first.new_full((1, int(turnover)), (8 * n) ** -0.5))

            def function(v: Tensor, first: Tensor = first, basis: Tensor = basis) -> tuple[float, Tensor]:
                value, slope = self.pairing(self.transition, first + basis @ v)
                return value, slope @ basis

            negligible = slack * NEGLIGIBLE * (5 + basis.shape[1])
            origin, radius = basis.new_zeros(basis.shape[1]), (2 * STRIDE * size) ** 0.5
            path = ascend(function, origin, radius, negligible, self.pairing.blur)
            for turn, (v, self.value) in enumerate(path):
                self.x, self.steps = first + basis @ v, self.steps + bool(turn)
                if turn:
                    task.report(self.steps, -self.value / n, self.x)
                if self.steps >= most:
                    return
                if turn == ROUND or v @ v > 2 * FAR * size:
                    break
            else:
                if (
                    self.transition.resolved(self.x, self.pairing.moves, tolerance)[0].substeps
                    == self.transition.substeps
                ):
                    self.settled = resolved and math.isfinite(self.value)
                    return

    def train(self, most: int, turnover: bool) -> bool:
        """Expectation and maximisation, until held-out moves stop gaining. Returns whether they did.

        A stage ends at the mean of its steps, which has little of their noise. Stopping early leaves the fields too
        weak, which `ascend` then mends along the network's broadest moves.
        """
        task, pairing, n = self.transition.task, self.pairing, len(self.pairing.moves)
        variables, rng = (
            Variables(task, self.x[:-1], self.directions(False) * n**0.5),
            generator(task.stream(4), self.x.device),
        )
        method, order = task.method, torch.randperm(n, generator=rng)
        optimiser = torch.optim.Adam([variables.free], method.learning_rate, (method.momentum, method.memory))
        held, used = order[: n // HELD_OUT], order[n // HELD_OUT :]

        def stage(rate: float) -> float:
            """Returns the gain on the held-out moves."""
            variables.whiten()
            moves, total, count = pairing.moves, 0 * variables.anchor, min(STAGE, most - self.steps)
            optimiser.param_groups[0]["lr"] = rate
            for _ in range(count):
                with torch.enable_grad():
                    some = moves[used[torch.randint(len(used), (method.batch,), generator=rng)]]
                    loss = -self.transition.log_likelihood(theta := variables.theta(), some) / method.batch
                    variables.free.grad = torch.autograd.grad(loss, variables.free)[0].nan_to_num(0, 0, 0)
                torch.nn.utils.clip_grad_norm_(variables.free, 1.0)
                optimiser.step()
                total += theta
            old, self.x, self.steps = self.x, torch.cat([total / count, self.x[-1:]]), self.steps + count
            test = moves[held[: 2**14]]
            gain = self.transition.log_likelihood(self.x, test) - self.transition.log_likelihood(old, test)
            task.report(self.steps, self._expect(turnover), self.x)
            return float(gain.nan_to_num(-math.inf))

        best, behind, since, rate = self.x, 0.0, 0, method.learning_rate
        while self.steps < most and since < PATIENCE:
            behind -= stage(rate)
            best, behind, since = (self.x, 0.0, 0) if behind < 0 else (best, behind, since + 1)
            rate *= 0.7 if since else 1
        self.x = best
        return since == PATIENCE

    def _expect(self, turnover: bool) -> float:
        """Sums over the pairings at x, and gives the turnover its likeliest value under those. Returns the loss."""
        pairing, n = self.pairing, len(self.pairing.moves)
        self.prepare(self.transition.task.dynamics.size * STEP_TOLERANCE / 10)
        if not isinstance(pairing, Unknown):
            return -float(self.transition.log_likelihood(self.x, pilot := pairing.moves.thinned(2**14))) / len(pilot)
        value = pairing.expect(self.transition, self.x)
        if turnover:
            share = pairing.moves.weight.sum() / sum(block.sizes.amin(0).sum() for block in pairing.blocks)
            self.x = torch.cat([self.x[:-1], share.clamp(max=0.999).sqrt().acos()[None]])
        return -value / n
