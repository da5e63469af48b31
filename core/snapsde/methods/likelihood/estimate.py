"""`pairings` and `assignment`: from a first guess to an estimate, or to the finding that no pairing can be seen."""

import math
from collections.abc import Sequence
from dataclasses import replace
from itertools import compress

import torch
from torch import Tensor

from snapsde.errors import InputError
from snapsde.losses.pairings import bethe
from snapsde.methods.geometry import Geometry
from snapsde.methods.likelihood import exact
from snapsde.methods.likelihood.information import Information
from snapsde.methods.likelihood.maximisation import Maximisation
from snapsde.methods.likelihood.pairing import Known, Unknown, UnpairableError, labelled
from snapsde.methods.likelihood.transition_density import TransitionDensity
from snapsde.methods.moments import UNRESOLVED
from snapsde.methods.signs import with_positive_signs
from snapsde.methods.task import Estimate, Task

FEWEST_MOVES = 20
FIRST_TURNOVER = math.asin(0.05**0.5)
OPENING_MOVES, OPENING_STEPS = 1024, 60
ROUGH = 30
"""The slack of a search, which need only tell whether there is anything to refine."""
LAST_STEPS = 50
"""Of a network's steps, these are kept for the named parameters."""
MEMORY = 15
"""The least log likelihood ratio that counts as memory, beside a quarter for each unknown that could feign it."""
TURNOVER = 10
"""Snapshots of one size lose no particle, unless that would gain this much log likelihood, beyond its blur."""
STRAINED = 2
"""In squared standard errors."""
TOO_NEAR = "The best pairing alone makes the diffusion too small wherever particles can be confused. pairings does not."
FORGOTTEN = (
    "No memory between snapshots was found, so the particles cannot be paired and no parameter is given. Either they "
    "are fresh particles each time, or the gaps are too long for so dense a population. If they are fresh, leave out "
    "--same-particles. Otherwise measure more often, or fewer particles at once."
)


def estimate(task: Task, starts: Sequence[Tensor], informed: bool) -> Estimate:
    """If the starts are `informed` by the user, their drift says where to look for partners."""
    transition, method = TransitionDensity(task), task.method
    if task.ids:
        pairing = labelled(task)
    else:
        pairing = Unknown(task, (lambda moves: transition.at(starts[0], moves).mean) if informed else None)
    if (count := len(pairing.moves)) < FEWEST_MOVES:
        raise InputError(
            f"These data hold {count} move(s) from one snapshot to a later one. A fit needs {FEWEST_MOVES}."
        )
    climb = Maximisation(
        pairing, transition, max((_opening(pairing, task, x) for x in starts), key=lambda found: found[0])[1]
    )
    turnover, trained = method.loss == "pairings" and isinstance(pairing, Unknown), True
    climb.x[-1] = FIRST_TURNOVER * turnover
    try:
        if task.dynamics.has_weights:
            trained = climb.train(max(method.steps - LAST_STEPS, 1), turnover)
        climb.ascend(method.steps, turnover, ROUGH)
        if isinstance(pairing, Unknown) and not _remembers(climb, pairing):
            return forgotten(task, climb.x, climb.steps)
        if turnover and len({cloud.shape[1] for cloud in task.clouds}) == 1:
            turnover = _close(climb)
        climb.ascend(method.steps, turnover, 1 + ROUGH / 3 * task.dynamics.has_weights)
    except UnpairableError:
        return forgotten(task, climb.x, climb.steps)
    if isinstance(pairing, Unknown) and pairing.crowded:
        return forgotten(task, climb.x, climb.steps)
    return _finished(climb, turnover, trained)


def forgotten(task: Task, x: Tensor, steps: int) -> Estimate:
    return Estimate(*task.apart(x), False, steps, 0.0, refusal=FORGOTTEN)


def _opening(pairing: Known, task: Task, theta: Tensor) -> tuple[float, Tensor]:
    """The named parameters that suit a sample of the first moves, after their likelihood."""
    transition = TransitionDensity(replace(task, report=lambda step, loss, theta: None))
    climb = Maximisation(
        Known(pairing.moves.thinned(OPENING_MOVES)), transition, torch.nn.functional.pad(theta, (0, 1))
    )
    climb.ascend(OPENING_STEPS, slack=ROUGH)
    return climb.value if math.isfinite(climb.value) else -math.inf, climb.x


def _remembers(climb: Maximisation, pairing: Unknown) -> bool:
    """The best pairing alone is no evidence, since any two clouds have one. So this sums over them all."""
    if not math.isfinite(pairing.expect(climb.transition, climb.x)):
        return False
    memory = sum(block.memory(climb.x[-1], bethe(block.links, block.log_odds)) for block in pairing.blocks)
    dynamics = climb.transition.task.dynamics
    broad = dynamics.frame.dim * (dynamics.frame.dim + 1) * dynamics.has_weights  # Held-out moves restrain the rest.
    return memory > MEMORY + (len(dynamics.names) + broad) / 4


def _close(climb: Maximisation) -> bool:
    """Takes the turnover away, unless the data need it. Returns whether they do."""
    closed = replace(climb, x=torch.cat([climb.x[:-1], climb.x.new_zeros(1)]))
    enough = TURNOVER + 2 * climb.pairing.blur
    loss = climb.value - climb.pairing(climb.transition, closed.x)[0]
    if enough < loss < 4 * enough:  # Refitting may win it back.
        closed.ascend(climb.transition.task.method.steps, slack=ROUGH)
        climb.steps, loss = closed.steps, climb.value - closed.value
    if loss <= enough:
        climb.x = closed.x
    return not loss <= enough


def _finished(climb: Maximisation, turnover: bool, trained: bool) -> Estimate:
    task, pairing, transition = climb.transition.task, climb.pairing, climb.transition
    dynamics, geometry, moves = task.dynamics, Geometry(task), len(pairing.moves)
    climb.x, step = with_positive_signs(geometry, climb.x), float(pairing.moves.gap.max()) / transition.substeps
    warnings = (UNRESOLVED,) * (not climb.settled and climb.steps < task.method.steps)
    warnings += (TOO_NEAR,) * (task.method.loss == "assignment" and not task.ids and bool(dynamics.diffusion.size))
    basis, information, tracks = geometry.basis(climb.x), None, None
    summed = task.method.loss == "pairings" and math.isfinite(climb.value)
    if isinstance(pairing, Unknown):
        if summed and climb.settled and dynamics.frame.dim <= exact.MOST_DIMENSIONS:
            directions = climb.directions(True) if dynamics.has_weights else basis.moves
            information = exact.refine(climb, pairing, directions, turnover)
        else:
            pairing.expect(transition, climb.x)
        tracks = pairing.tracks()
    x, redundant = climb.x, frozenset(compress(dynamics.names, basis.redundant))
    found = Estimate(*task.apart(x), climb.settled and trained, climb.steps, step, warnings=warnings)
    found = replace(found, undetermined=redundant, tracks=tracks)
    if not summed:
        return found
    q = basis.moves.shape[1]
    if dynamics.has_weights:  # The probes stand in for the weights, whose own error hides a small bias.
        information = Information.of(Known(pairing.moves), transition, x, basis.moves[:, :0], False)
        return replace(found, strained=information.strain(len(information.bias)) > STRAINED + len(information.bias))
    information = information or Information.of(pairing, transition, x, basis.moves, turnover)
    test, strained = information.test(q, moves), information.strain(q) > STRAINED
    spread = information.spread(basis.moves, moves).widened(test.misfit**0.5)
    errors, determined = spread.of(dynamics.report_jacobian(x))
    lost_names = found.undetermined | {*compress(dynamics.names, ~determined)}
    return replace(found, errors=errors, test=test, undetermined=lost_names, strained=strained, spread=spread)
