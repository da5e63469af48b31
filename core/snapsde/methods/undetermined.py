"""For parameters that get no number: what the data do determine of them, and which measurement would help."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations, compress, pairwise, product

import torch
from torch import Tensor

from snapsde.methods.geometry import Geometry
from snapsde.methods.losses import feature_loss
from snapsde.methods.low_fidelity import LowFidelity
from snapsde.methods.stationarity import speeds, still
from snapsde.methods.task import Estimate, Task
from snapsde.methods.uncertainty import Spread
from snapsde.model.initial import resample
from snapsde.model.stepping import Grid, generator

MOST_NAMES = 40
"""With more, no combination and no time is sought."""
POWERS = {1.0: "*{}", -1.0: "/{}", -2.0: "/{}^2", 2.0: "*{}^2", -0.5: "/sqrt({})"}
PATHS = 2**14
ASIDE = 0.02
AT_REST = (
    "A population at rest shows its shape, but not its speed. Disturb it and measure while it relaxes, follow the same "
    "particles (--same-particles or --id), or give the noise level in numbers."
)
REDUNDANT = "Other values of {} give the very same equation, so no snapshot can help. Give one of them in numbers."
ELSEWHERE = "Add snapshots of a population that starts from elsewhere, or use fewer parameters."


def explained(task: Task, found: Estimate) -> Estimate:
    """With the parameters that set the speed of a population at rest among the undetermined."""
    dynamics, theta = task.dynamics, found.theta
    if found.refusal or not (found.steps or found.spread):
        return replace(found, advice=("Measure more particles, or at more times.",) * bool(found.undetermined))
    ways, advice = speeds(task, theta), []
    resting = {*compress(dynamics.names, ways.any(0))}
    if not (lost := found.undetermined | resting):
        both = dynamics.drift.size and dynamics.diffusion.size > len(dynamics.diffusion.names)
        at_rest = both and not (task.same or dynamics.drift.names) and still(task).all()
        return replace(found, converged=False, refusal=AT_REST) if at_rest else found
    basis = Geometry(task).basis(theta)
    redundant = [*compress(dynamics.names, basis.redundant)]
    advice += [AT_REST] * bool(resting) + [REDUNDANT.format(", ".join(redundant))] * bool(redundant)
    if weak := sorted(lost - resting - {*redundant}):
        advice.append(_helpful_snapshot(task, theta, weak))
    exact = [i for i, name in enumerate(dynamics.names) if name in resting or name in redundant]
    known = _combinations(task, theta, found.spread, exact) if found.spread and 0 < len(exact) <= MOST_NAMES else ()
    return replace(found, undetermined=lost, advice=tuple(advice), combinations=tuple(known))


def _combinations(task: Task, theta: Tensor, spread: Spread, among: list[int]) -> Iterator[tuple[str, float, float]]:
    """Products, ratios and sums that no unseen move changes: one for each parameter, with later ones.

    They are sought a little way off, because at the estimate itself a product can be level by coincidence.
    """
    dynamics, names = task.dynamics, task.dynamics.names
    aside, unit = (
        theta * (1 + ASIDE * torch.arange(len(theta)).to(theta).mul(2.4).cos()),
        torch.eye(len(names)).to(theta),
    )
    idle = dynamics.report_jacobian(aside) @ Geometry(task).basis(aside).idle
    unseen = torch.cat([speeds(task, aside), idle.T])

    def forms(a: int, later: list[int], values: Tensor) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Each with its value and its slopes."""
        pairs = [((b, power),) for b in later[::-1] for power in POWERS]
        triples = [
            tuple(zip(two, signs, strict=True))
            for two in combinations(later[:6], 2)
            for signs in product((1.0, -1.0), repeat=2)
        ]
        for factors in (*pairs, *triples):
            powers = unit[a] + sum(power * unit[b] for b, power in factors)
            value = (values**powers).prod()
            yield (
                names[a] + "".join(POWERS[power].format(names[b]) for b, power in factors),
                value,
                (value * powers / values).where(powers != 0, 0),
            )
        for b, (mark, sign) in product(later, {"+": 1, "-": -1}.items()):
            yield f"{names[a]} {mark} {names[b]}", values[a] + sign * values[b], unit[a] + sign * unit[b]

    for place, a in enumerate(among):
        here, there = (forms(a, among[place + 1 :], dynamics.report(at)) for at in (theta, aside))
        for (text, value, slopes), (_, _, level) in zip(here, there, strict=True):
            if ((unseen @ level).abs() <= 1e-4 * unseen.abs() @ level.abs()).all():
                error, determined = spread.of(slopes[None] @ dynamics.report_jacobian(theta))
                if determined and error.isfinite():
                    yield text, float(value), float(error)
                break


def _helpful_snapshot(task: Task, theta: Tensor, weak: list[str]) -> str:
    """Simulates one more at a few times, and sees which would determine the most."""
    dynamics, first = task.dynamics, task.clouds[0]
    if task.method.optimiser != "gauss-newton" or task.method.start != "first" or len(dynamics.names) > MOST_NAMES:
        return ELSEWHERE
    wanted, rng = [dynamics.names.index(name) for name in weak], generator(task.stream(15), first.device)
    widest = max(pairwise(task.times), key=lambda gap: gap[1] - gap[0])

    def gain(t: float) -> int:
        grid = Grid.over([0, t], task.grid(theta).longest)
        (cloud,) = task.stepper.march(theta[None], resample(first, min(first.shape[1], 4 * PATHS), rng), grid, rng)
        times, clouds = zip(
            *sorted([*zip(task.times, task.clouds, strict=True), (t, cloud[0].nan_to_num())], key=lambda pair: pair[0]),
            strict=True,
        )
        more = replace(task, times=times, clouds=clouds, sample_weights=(), groups=())
        sketch = LowFidelity(more, loss := feature_loss(more), Geometry(more), theta, more.grid(theta).halved(), PATHS)
        return int(sketch.errors(theta, loss.white)[1][wanted].sum())

    gains = {t: gain(t) for t in (sum(widest) / 2, task.times[1] / 8, 3.0)}
    if not gains[best := max(gains, key=lambda t: gains[t])]:
        return ELSEWHERE
    extent = "them" if gains[best] == len(weak) else f"{gains[best]} more"
    when = dynamics.frame.origin + dynamics.frame.span * best
    return f"By simulation of this fit, one more snapshot near t = {when:.10g} would determine {extent}."
