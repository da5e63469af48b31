"""Maximising the likelihood: the named parameters by BFGS, and a network by Adam between sums over the pairings."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from snapsde.estimators.affine import affine_subspace
from snapsde.linalg import whitener
from snapsde.objectives.likelihood import Known, Unknown
from snapsde.objectives.space import ParameterSpace
from snapsde.objectives.training import Setting, Training
from snapsde.objectives.transition_density import PILOT_POINTS, STEP_TOLERANCE, TransitionDensity
from snapsde.objectives.weight_prior import WeightPrior
from snapsde.optimize.bfgs import BFGS, Reached, Smooth
from snapsde.optimize.monitor import Monitor
from snapsde.optimize.optimizer import State
from snapsde.optimize.stopping import Validated

STRIDE = 0.1
"""The longest step, as the divergence that it makes in one coordinate of one transition."""
FAR = 0.02
"""Likewise: after this the links, the sub-steps and the metric are chosen again."""
STRAINED = 0.25
"""So they are after this share of a parameter's linear range, where that counts."""
ROUND = 30
"""So they are after this many steps."""
NEGLIGIBLE = 1e-3
"""A gain, for each variable. One standard error is worth a half."""
FAINTEST = 1e-10
"""Directions whose information is under this share of the best one's stay as they are."""
HELD_OUT = 5
"""One transition in this many."""
MOST_TESTED = 2**14


@dataclass(eq=False)
class Maximisation:
    """x is θ and then the turnover. `settled` says that the last ascent ended at a maximum, with sub-steps to suit.

    With a `prior`, the maximum is the posterior's. If it is `wary`, no round takes a parameter beyond the range in
    which the fields are linear in it. From far off, a longer step can pass a pole, as of V/(K + x).
    """

    pairing: Known
    density: TransitionDensity
    space: ParameterSpace
    monitor: Monitor
    x: Tensor
    prior: WeightPrior | None = None
    wary: bool = False
    value: float = -math.inf
    settled: bool = False

    def directions(self, with_weights: bool) -> Tensor:
        """(size, q), each of one standard error if the pairing were known."""
        seen, basis = self.pairing.transitions, self.space.basis(self.x).directions
        if with_weights and self.space.dynamics.networks:
            basis = torch.block_diag(basis, affine_subspace(self.space, self.x[:-1]))
        pilot = seen.thinned(max(PILOT_POINTS, 4 * len(basis.T)) // seen.z.shape[1] + 1)
        slopes = self.density.rough.slopes(self.x, basis, pilot)(slice(None)).flatten(0, 1)
        return basis @ whitener(slopes.T @ slopes * seen.weight.sum().clamp(min=1) / len(pilot), FAINTEST).T

    def prepare(self, tolerance: float) -> bool:
        """Sub-steps and links for values near x. Returns whether the sub-steps suffice."""
        self.density, resolved = self.density.resolved(self.x, self.pairing.transitions, tolerance)
        self.pairing.link(self.density, self.x)
        return resolved

    def ascend(self, turnover: bool = False, slack: float = 1) -> None:
        """With `slack`, every tolerance is that many times looser."""
        n, size, tolerance = len(self.pairing.transitions), self.pairing.transitions.z.numel(), slack * STEP_TOLERANCE

        def strain(x: Tensor) -> float:
            return max(((x - self.x)[: len(curvatures)] * curvatures).abs().tolist(), default=0)

        def surprise(x: Tensor) -> tuple[float, Tensor]:
            if strain(x) > 1:
                return math.nan, x * math.nan
            value, slope = self.pairing(self.density, x)
            belief, pull = self.prior(x) if self.prior else (0, 0)
            return -value - belief, -slope - pull

        def far(now: Reached) -> bool:
            return now.distance**2 > 2 * FAR * size or strain(now.theta) > STRAINED

        while True:
            resolved, before = self.prepare(tolerance), self.monitor.steps
            basis, curvatures = (
                self.directions(not self.prior),
                self.space.curvatures(self.x) if self.wary else self.x[:0],
            )
            unknowns = basis.shape[1] + turnover + (self.prior.determined if self.prior else 0)
            if self.prior:
                basis = torch.block_diag(basis, self.prior.update(self.density, self.pairing.transitions, self.x))
            basis = torch.block_diag(basis, self.x.new_full((1, int(turnover)), (8 * n) ** -0.5))
            optimizer = BFGS((2 * STRIDE * size) ** 0.5, slack * NEGLIGIBLE * (5 + unknowns))
            objective = Smooth(surprise, basis, self.pairing.noise, n)
            end = self.monitor.run(optimizer, objective, self.x, ROUND, far, self.pairing)
            left, self.x, self.value, self.settled = far(end), end.theta, -end.loss * n, False
            self.value -= self.prior(self.x)[0] if self.prior else 0
            if self.monitor.exhausted:
                return
            at_maximum = self.monitor.steps < before + ROUND and not left
            if (
                at_maximum
                and self.density.resolved(self.x, self.pairing.transitions, tolerance)[0].grid == self.density.grid
            ):
                self.settled = resolved and math.isfinite(self.value)
                return


class ExpectedLikelihood(Training, Validated):
    """Expectation and maximisation: batches of the transitions that the last sum over the pairings implied."""

    def __init__(self, fit: Maximisation, setting: Setting, turnover: bool) -> None:
        n, self.fit, self.turnover = len(fit.pairing.transitions), fit, turnover
        super().__init__(fit.space.dynamics, setting, fit.directions(False) * n**0.5, n)
        self.held, self.used = torch.randperm(n, generator=self.rng).tensor_split([n // HELD_OUT])
        self.summed_at: Tensor | None = None

    def __call__(self, theta: Tensor, progress: Tensor) -> tuple[Tensor, Tensor]:
        rows = self.used[torch.randint(len(self.used), (self.setting.batch,), generator=self.rng)]
        value = -self.fit.density.log_likelihood(theta, self.fit.pairing.transitions[rows]) / len(rows)
        return self.penalised(value, 1, theta, progress), value.detach()

    def validate(self, before: Tensor, after: Tensor) -> tuple[float, float]:
        test, log_likelihood = self.fit.pairing.transitions[self.held[:MOST_TESTED]], self.fit.density.log_likelihood
        gain = log_likelihood(after, test) - log_likelihood(before, test)
        return float(gain.nan_to_num(-math.inf)), self._expect(torch.cat([after, self.fit.x[-1:]]))

    def _expect(self, x: Tensor) -> float:
        """Sums over the pairings at x, and gives the turnover its likeliest value under those. Returns the loss."""
        fit, pairing = self.fit, self.fit.pairing
        fit.x = self.summed_at = x
        fit.prepare(self.dynamics.size * STEP_TOLERANCE / 10)
        if not isinstance(pairing, Unknown):
            return -float(fit.density.log_likelihood(x, pilot := pairing.transitions.thinned(MOST_TESTED))) / len(pilot)
        value = pairing.expect(fit.density, x)
        if self.turnover:
            share = pairing.transitions.weight.sum() / sum(block.sizes.amin(0).sum() for block in pairing.blocks)
            fit.x = torch.cat([x[:-1], share.clamp(max=0.999).sqrt().acos()[None]])
        return -value / len(pairing.transitions)

    def state(self) -> State:
        return (
            {} if self.summed_at is None else {"x": self.summed_at, "steps": torch.tensor(self.fit.density.grid.steps)}
        )

    def restore(self, state: State) -> None:
        if state:
            self.fit.density = replace(
                self.fit.density, grid=replace(self.fit.density.grid, counts=(int(state["steps"]),))
            )
            self._expect(state["x"])
