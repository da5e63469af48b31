"""The method of simulated moments for named parameters: Gauss-Newton on the whitened residual of the features.

The optimiser only ever runs a sketch: few paths on a coarse grid. A large, step-controlled forecast at one point says
how far off the sketch is, and that offset barely changes nearby. So the cost is a few forecasts, whatever the number
of parameters and iterations.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from snapsde.methods.ensemble import Ensemble, forecast
from snapsde.methods.error_bars import WRONG, Minimum, with_errors
from snapsde.methods.freshness import FRESH, looks_fresh
from snapsde.methods.geometry import Geometry
from snapsde.methods.goodness import GoodnessOfFit
from snapsde.methods.losses import feature_loss
from snapsde.methods.low_fidelity import TOGETHER, LowFidelity
from snapsde.methods.profile import profiled_likelihood
from snapsde.methods.signs import with_positive_signs
from snapsde.methods.task import Estimate, Task

SEARCH_PATHS = 2**13
SEARCH_STEPS = 40
SCREEN_PATHS = 2**10
RESTARTS = 5
POOR = 1e-3
"""Below this p-value, a minimum may be only a local one."""
KEPT_STEPS = 100
"""Restarts leave these for refining."""
SKETCH_PATHS = (2**14, 2**16)
SKETCH_WORK = 2**22
"""Paths × coordinates × parameters in one Jacobian, as far as `SKETCH_PATHS` allows."""
FEWEST_PATHS = 2**18
GROWTH = 8
"""Each forecast has this many times the paths of the last, so that the largest starts close to the answer."""
GOOD = 0.7
"""Of a search, whose blunted weights give the true model less than this."""
DOUBT = 1.2
"""Above this, the particles may not be the same ones as was said."""
HELD = 1e3
"""The residual for changing a held field by 1."""
MOST_ROUNDS = 12
UNRESOLVED = "The shortest time step tried still changes the answer: the equation may be stiff or explosive."


class Run:
    """One fit: the loss, and the steps spent on it so far."""

    def __init__(self, task: Task, steps: int) -> None:
        self.task, self.loss, self.geometry, self.steps = task, feature_loss(task), Geometry(task), steps

    @property
    def exhausted(self) -> bool:
        return self.steps >= self.task.method.steps

    def minimise(
        self,
        sketch: LowFidelity,
        theta: Tensor,
        target: Tensor,
        white: Tensor,
        negligible: Callable[[float], float],
        stiffness: Tensor | None = None,
        most: float = math.inf,
    ) -> Tensor:
        path, end = sketch.descent(theta, target, white, negligible, stiffness), self.steps + most
        while not self.exhausted and self.steps < end and (moved := next(path, None)):
            theta, chi2 = moved
            self.steps += 1
            self.task.report(self.steps, chi2, theta)
        return theta

    def search(self, theta: Tensor, stiffness: Tensor | None = None) -> tuple[float, Tensor]:
        """A rough minimum near `theta`, after its χ² per feature. The search is repeated if the step must shrink."""
        loss, grid = self.loss, None
        white = loss.blunted(min(SEARCH_PATHS, self.task.clouds[0].shape[1])).white
        while (needed := self.task.grid(theta)).steps > (grid.steps if grid else 0):
            grid = needed
            sketch = LowFidelity(self.task, loss, self.geometry, theta, grid, SEARCH_PATHS)
            theta = self.minimise(
                sketch, theta, loss.target, white, lambda chi2: 0.05 + 0.005 * chi2, stiffness, SEARCH_STEPS
            )
        return float((white @ (sketch(theta) - loss.target)).square().mean()), theta

    def search_drift_first(self, theta: Tensor) -> tuple[float, Tensor]:
        """While the drift is far off, the noise can fall to zero, where it has no slope to climb back by."""
        noise, stiffness = self.task.dynamics.terms[1][1], torch.zeros_like(theta)
        stiffness[noise] = HELD * self.geometry.effects(theta)[noise]
        return self.search(self.search(theta, stiffness)[1])

    def restarts(self, guesses: Tensor) -> Iterator[tuple[float, Tensor]]:
        """Searches from the most promising of some guesses (B, size), as far as the steps allow."""
        task, loss = self.task, self.loss
        guesses = torch.stack([*map(task.with_law, guesses)])
        grid = task.grid(guesses[0], math.inf).halved().halved()
        ahead = Ensemble(task, loss, task.origins(SCREEN_PATHS), SCREEN_PATHS, task.stream(13)).means(
            guesses, grid, TOGETHER
        )
        misfits = ((ahead - loss.target) @ loss.blunted(SCREEN_PATHS).white.T).norm(dim=1).nan_to_num(math.inf)
        for guess in guesses[misfits.argsort()[:RESTARTS]]:
            if self.steps < task.method.steps - KEPT_STEPS:
                yield self.search(guess)


def estimate(tasks: Iterator[Task], starts: Sequence[Tensor], guesses: Callable[[], Tensor | None]) -> Estimate:
    """`tasks` have ever richer initial laws. The next is tried while the model is rejected, and kept if it helps.

    `guesses` gives many more starts, if the first lead to a poor fit.
    """
    best = _solve(task := next(tasks), starts, 0, guesses)
    while best.test and best.test.rejected and (richer := next(tasks, None)):
        found = _solve(richer, [best.theta], best.steps, lambda: None)
        added = len(richer.with_law(best.theta)) - len(task.with_law(best.theta))
        if not (found.test and best.test.chi2 - found.test.chi2 > 2 * added * found.test.misfit):  # Akaike's rule.
            return replace(best, steps=found.steps)
        task, best = richer, found
    return best


def _solve(task: Task, starts: Sequence[Tensor], spent: int, guesses: Callable[[], Tensor | None]) -> Estimate:
    """Searches from each of `starts`, then refines the best."""
    run, starts = Run(task, spent), [*map(task.with_law, starts)]
    if (p := task.dynamics.size) > len(run.loss.target):
        reason = f"The model has {p} parameters, and these data support only {len(run.loss.target)} features."
        lost = frozenset(task.dynamics.names)
        return Estimate(*task.apart(starts[0]), False, spent, 0.0, undetermined=lost, warnings=(reason,))

    misfit, theta = run.search(starts[0])
    for other, at in (run.search(start) for start in starts[1:] if not misfit < GOOD):
        misfit, theta = min((misfit, theta), (other, at), key=lambda found: found[0] if found[0] >= 0 else math.inf)
    # A wrong model has many poor minima, and the search's own misfit cannot rank those that are close.
    if misfit > WRONG and (again := run.search_drift_first(starts[0]))[0] < misfit / 2:
        misfit, theta = again

    # A simple initial law is often rejected, and `estimate` enriches that instead.
    found = None if misfit > WRONG else _finished(run, theta, misfit)
    doubtful = not found or (task.law is None and (not found.converged or fits_poorly(found)))
    if doubtful and not (found and found.refusal) and (more := guesses()) is not None:
        for other, at in run.restarts(more):
            if other < misfit - 0.1 * min(misfit, 1) - 0.01 * misfit:
                misfit, theta, found = other, at, None
                if misfit < GOOD:
                    break
    return replace(found, steps=run.steps) if found else _finished(run, theta, misfit)


def _finished(run: Run, theta: Tensor, misfit: float, again: bool = True) -> Estimate:
    minimum = refine(run, with_positive_signs(run.geometry, theta), misfit)
    found, better = profiled_likelihood(run.task, minimum, with_errors(run.task, run.loss, minimum))
    return _finished(run, better, misfit, False) if again and better is not None and not found.undetermined else found


def fits_poorly(found: Estimate) -> bool:
    return found.test is not None and found.test.p_value is not None and found.test.p_value < POOR


def refine(run: Run, theta: Tensor, misfit: float, stiffness: Tensor | None = None) -> Minimum:
    """From a rough minimum θ, whose χ² per feature is `misfit`. With `stiffness`, no error bars follow."""
    task, loss, p, first = run.task, run.loss, len(theta), run.task.clouds[0]
    most = max(FEWEST_PATHS, task.method.paths * first.shape[1])
    paths = [most]
    while paths[0] > FEWEST_PATHS * 2:
        paths.insert(0, paths[0] // GROWTH)
    few, slight = SEARCH_PATHS, 0.3 * p
    if stiffness is None:  # Error bars come from the sketch's Jacobian, and they make smaller gains matter.
        few, slight = min(max(SKETCH_WORK // ((p + 1) * len(first)), SKETCH_PATHS[0]), SKETCH_PATHS[1]), 0.01 * p
    sketch, wrong = None, False
    for turn in range(MOST_ROUNDS):
        wrong, grid = wrong or misfit > WRONG, task.grid(theta)
        if sketch is None or grid.halved().steps > sketch.grid.steps:  # A Jacobian needs a finer grid than a search.
            sketch = LowFidelity(task, loss, run.geometry, theta, grid.halved(), few)
        count = paths[min(turn, len(paths) - 1)]
        ensemble = Ensemble(task, loss, task.origins(count), count, task.stream(3))
        ahead = forecast(ensemble, theta, grid, max(misfit, WRONG) if wrong else None)
        white, target = ahead.white, loss.target + sketch(theta) - ahead.means
        if stiffness is None:
            sketch.smooth_if_rough(theta, white)
        theta = run.minimise(
            sketch, theta, target, white, lambda chi2: slight * max(1, chi2 / len(loss.target)), stiffness
        )
        chi2 = float((white @ (sketch(theta) - target)).square().sum())
        misfit = chi2 / max(len(white) - p, 1)
        # The offset holds, to a small share of a standard error, over a move of three in each direction.
        near = ahead.chi2(loss) - chi2 < 9 * p * max(1, misfit)
        settled = near and count == most and (wrong or misfit <= WRONG)
        if settled or run.exhausted:
            break
    assert sketch
    test, warnings = GoodnessOfFit(chi2, len(white)), () if ahead.resolved else (UNRESOLVED,)
    converged = settled and ahead.resolved and not run.exhausted
    found = Estimate(*task.apart(theta), converged, run.steps, ahead.grid.longest, test, warnings=warnings)
    doubt = (
        task.method.start == "previous" and not task.method.pairs and stiffness is None and (wrong or misfit > DOUBT)
    )
    if doubt and looks_fresh(ensemble, theta, grid, sketch(theta) - target, sketch.slopes(theta).halves.mean(0)):
        found = replace(found, converged=False, refusal=FRESH)
    return Minimum(found, theta, sketch(theta) - target, sketch, white, ahead.wary)
