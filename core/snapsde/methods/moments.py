"""The method of simulated moments for named parameters: Gauss-Newton on the whitened residual of the features.

The optimiser only ever runs a sketch: few paths on a coarse grid. A large, step-controlled forecast at one point says
how far off the sketch is, and that offset barely changes nearby. So the cost is a few forecasts, whatever the number
of parameters and iterations.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from snapsde.losses.features import whitener
from snapsde.methods.ensemble import Ensemble, forecast
from snapsde.methods.gauss_newton import descend
from snapsde.methods.geometry import Basis, Geometry
from snapsde.methods.losses import feature_loss
from snapsde.methods.signs import lifted, with_positive_signs
from snapsde.methods.task import Estimate, GoodnessOfFit, Task
from snapsde.methods.uncertainty import profiled, standard_errors
from snapsde.model.stepping import Grid

SEARCH_PATHS = 2**13
SEARCH_RIDGE = 0.03
"""Added to the features' variances, as a share of their mean. It mutes the tails, which mislead far from the answer."""
SKETCH_PATHS = (2**14, 2**16)
SKETCH_WORK = 2**22
"""Paths × coordinates × parameters in one Jacobian, as far as `SKETCH_PATHS` allows."""
FEWEST_PATHS = 2**18
GROWTH = 8
"""Each forecast has this many times the paths of the last, so that the largest starts close to the answer."""
NUDGE = 4e-3
"""The finite difference along a move: well above single-precision rounding, and well within the linear range."""
STILL_LINEAR = 0.03
"""How far the fields may move before the Jacobian is taken again."""
TOGETHER = 12
WRONG = 3.0
"""Above this χ² per degree of freedom, the model is too wrong to supply the data's covariance."""
MOST_ROUNDS = 12
UNRESOLVED = "The shortest time step tried still changes the answer: the equation may be stiff or explosive."


@dataclass(frozen=True, eq=False)
class _Slopes:
    """Derivatives (2, K, q) of the feature means along `basis`, from each half of the starts, taken at `fields`."""

    fields: Tensor
    basis: Basis
    halves: Tensor


class _Sketch:
    """The feature means as a cheap, smooth function of θ, near `anchor`."""

    def __init__(self, run: "_Run", anchor: Tensor, grid: Grid, paths: int) -> None:
        task, self.grid, self.geometry, self.together = run.task, grid, run.geometry, min(TOGETHER, len(anchor) + 1)
        self.halves = [
            Ensemble(task, run.loss, starts, paths // 2, task.stream(2, i), anchor)
            for i, starts in enumerate(task.origins(paths).tensor_split(2, -1))
        ]
        self._slopes: _Slopes | None = None

    def _means(self, thetas: Tensor) -> Tensor:
        return torch.stack([half.means(thetas, self.grid, self.together) for half in self.halves])

    def __call__(self, theta: Tensor) -> Tensor:
        return self._means(theta[None]).mean(0)[0]

    def slopes(self, theta: Tensor) -> _Slopes:
        law = theta[self.geometry.dynamics.size :]  # Its weights are in the frame's units already.
        fields = torch.cat([self.geometry.fields(theta), law])
        if self._slopes is None or (fields - self._slopes.fields).norm() > STILL_LINEAR:
            basis = self.geometry.basis(theta)
            basis = replace(basis, moves=torch.block_diag(basis.moves, torch.ones_like(law).diag()))
            means = self._means(torch.cat([theta[None], theta + NUDGE * basis.moves.T]))
            self._slopes = _Slopes(fields, basis, (means[:, 1:] - means[:, :1]).nan_to_num().mT / NUDGE)
        return self._slopes

    def errors(self, theta: Tensor, white: Tensor) -> tuple[Tensor, Tensor, int]:
        """As `standard_errors`, at θ."""
        slopes, dynamics = self.slopes(theta), self.geometry.dynamics
        named = slopes.halves.shape[2] - (len(theta) - dynamics.size)
        to_reported = dynamics.report_jacobian(theta) @ slopes.basis.moves[: dynamics.size, :named]
        vague = 3 * max(1, float(slopes.fields.norm()))
        halves, spent = profiled(white @ slopes.halves, named, vague)
        errors, determined, rank = standard_errors(halves, to_reported, vague)
        return errors, determined & ~slopes.basis.redundant, rank + spent


class _Run:
    """One fit: the loss, and the steps spent on it so far."""

    def __init__(self, task: Task, steps: int) -> None:
        self.task, self.loss, self.geometry, self.steps = task, feature_loss(task), Geometry(task), steps

    @property
    def exhausted(self) -> bool:
        return self.steps >= self.task.method.steps

    def minimise(
        self, sketch: _Sketch, theta: Tensor, target: Tensor, white: Tensor, negligible: Callable[[float], float]
    ) -> Tensor:
        def linearise(at: Tensor) -> tuple[Tensor, Tensor]:
            slopes = sketch.slopes(at)
            return slopes.basis.moves, white @ slopes.halves.mean(0)

        path = descend(lambda at: white @ (sketch(at) - target), linearise, theta, negligible)
        while not self.exhausted and (moved := next(path, None)):
            theta, chi2 = moved
            self.steps += 1
            self.task.report(self.steps, chi2, theta)
        return theta

    def search(self, theta: Tensor) -> tuple[float, Tensor]:
        """A rough minimum near `theta`, after its χ² per feature. The search is repeated if the step must shrink."""
        loss, grid = self.loss, None
        count = theta.new_tensor(loss.counts)[loss.snapshot]
        spread = loss.data_covariance * count
        share = 1 / count + 1 / min(SEARCH_PATHS, self.task.clouds[0].shape[1])
        white = whitener((spread + SEARCH_RIDGE * spread.diag().mean() * torch.eye(len(spread)).to(spread)) * share)
        while (needed := self.task.grid(theta)).steps > (grid.steps if grid else 0):
            grid = needed
            sketch = _Sketch(self, theta, grid, SEARCH_PATHS)
            theta = self.minimise(sketch, theta, loss.target, white, lambda chi2: 0.05 + 0.005 * chi2)
        return float((white @ (sketch(theta) - loss.target)).square().mean()), theta


def estimate(tasks: Iterator[Task], starts: Sequence[Tensor]) -> Estimate:
    """`tasks` have ever richer initial laws. The next is tried while the model is rejected, and kept if it helps."""
    best = _estimate(task := next(tasks), starts, 0)
    while best.test and best.test.rejected and (richer := next(tasks, None)):
        found = _estimate(richer, [best.theta], best.steps)
        added = len(richer.with_law(best.theta)) - len(task.with_law(best.theta))
        if not (found.test and best.test.chi2 - found.test.chi2 > 2 * added * found.test.misfit):  # Akaike's rule.
            return replace(best, steps=found.steps)
        task, best = richer, found
    return best


def _estimate(task: Task, starts: Sequence[Tensor], spent: int) -> Estimate:
    """Searches from each of `starts`, then refines the best."""
    run, dynamics, first, starts = _Run(task, spent), task.dynamics, task.clouds[0], [*map(task.with_law, starts)]
    loss, p = run.loss, len(starts[0])
    if p > len(loss.target):
        reason = f"The model has {p} parameters, and these data support only {len(loss.target)} features."
        lost = frozenset(dynamics.names)
        return Estimate(*task.apart(starts[0]), False, spent, 0.0, undetermined=lost, warnings=(reason,))

    misfit, theta = min(map(run.search, starts), key=lambda found: found[0])
    theta = with_positive_signs(run.geometry, theta)
    sketch_paths = min(max(SKETCH_WORK // ((p + 1) * len(first)), SKETCH_PATHS[0]), SKETCH_PATHS[1])
    most = max(FEWEST_PATHS, task.method.paths * first.shape[1])
    paths = [most]
    while paths[0] > FEWEST_PATHS * 2:
        paths.insert(0, paths[0] // GROWTH)
    # The error bars come from the Jacobian of the sketch, which needs a finer grid than the search did.
    grid = task.grid(theta)
    sketch, wrong = _Sketch(run, theta, grid.halved(), sketch_paths), False
    for turn in range(MOST_ROUNDS):
        wrong = wrong or misfit > WRONG
        if turn:
            grid = task.grid(theta)
        if grid.halved().steps > sketch.grid.steps:
            sketch = _Sketch(run, theta, grid.halved(), sketch_paths)
        count = paths[min(turn, len(paths) - 1)]
        ensemble = Ensemble(task, loss, task.origins(count), count, task.stream(3))
        ahead = forecast(ensemble, theta, grid, max(misfit, WRONG) if wrong else None)
        white, target = ahead.white, loss.target + sketch(theta) - ahead.means
        theta = run.minimise(sketch, theta, target, white, lambda chi2: 0.01 * p * max(1, chi2 / len(loss.target)))
        chi2 = float((white @ (sketch(theta) - target)).square().sum())
        misfit = chi2 / max(len(white) - p, 1)
        # The offset holds, to a small share of a standard error, over a move of three in each direction.
        near = ahead.chi2(loss) - chi2 < 9 * p * max(1, misfit)
        settled = near and ensemble.paths == most and (wrong or misfit <= WRONG)
        if settled or run.exhausted:
            break

    theta = with_positive_signs(run.geometry, theta)
    errors, determined, rank = sketch.errors(theta, white)
    if not (raised := lifted(run.geometry, theta, ~determined)).equal(theta):
        errors, determined, rank = sketch.errors(raised, white)
    test = GoodnessOfFit(chi2, len(white) - rank)
    errors = errors * test.misfit**0.5
    # A level σ near zero has an error in σ², measured at the raised level. Its bar reaches the upper 95% limit.
    level, higher = dynamics.report(theta), dynamics.report(raised)
    upper = (level**2 + 1.96 * 2 * higher * errors).sqrt()
    errors = torch.where((raised == theta)[: dynamics.size], errors, (upper - level) / 1.96)
    return Estimate(
        *task.apart(theta),
        converged=settled and ahead.resolved and not run.exhausted,
        steps=run.steps,
        step=ahead.grid.longest,
        test=test,
        errors=errors,
        undetermined=frozenset(compress(dynamics.names, ~determined)),
        warnings=() if ahead.resolved else (UNRESOLVED,),
    )
