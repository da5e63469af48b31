"""For parameters that get no number: what the data do determine of them, and which measurement would help."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import combinations, compress, pairwise, product

import torch
from torch import Tensor

from snapsde.data.particles import Particles
from snapsde.inference.error_bars import standard_errors
from snapsde.inference.estimate import Estimate
from snapsde.inference.stationarity import speeds
from snapsde.inference.uncertainty import Uncertainty
from snapsde.objectives.ensemble import feature_loss
from snapsde.objectives.low_fidelity import LowFidelity
from snapsde.objectives.space import ParameterSpace
from snapsde.rng import Seed, Stream
from snapsde.simulation.experiment import Experiment
from snapsde.simulation.propagator import Grid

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
UNMEASURED = (
    "Nothing that was measured shows {}, so {} can change with it. Give one of those in numbers, or measure the "
    "coordinate in the same particles."
)
ONLY_THE_START = "Nothing but the starting values that were given shows {}. So {} are only as right as those."
TOO_MANY = f"because there are over {MOST_NAMES}"
ELSEWHERE = "Add snapshots of a population that starts from elsewhere, or use fewer parameters."


def explained(
    found: Estimate, space: ParameterSpace, resting: Tensor, helpful: Callable[[list[str]], str | None]
) -> Estimate:
    """With the parameters that set the speed of `resting` coordinates among the undetermined.

    `helpful` names a measurement that would determine some weak ones, if it knows of any.
    """
    dynamics, theta = space.dynamics, found.theta
    if found.refusal or not (found.steps or found.uncertainty):
        return replace(found, advice=("Measure more particles, or at more times.",) * bool(found.undetermined))
    hidden = {*compress(dynamics.names, speeds(space, resting, theta).any(0))}
    unseen = space.symmetries(theta, starts=False) if dynamics.frame.hidden and dynamics.names else None
    moved = (
        [name for name in compress(dynamics.names, unseen.ways.any(1)) if name not in dynamics.nuisances]
        if unseen
        else []
    )
    if unseen and (rest := [name for name in moved if name not in found.undetermined | hidden]):
        found = found.warned(ONLY_THE_START.format(unseen, ", ".join(rest)))
    if not (lost := found.undetermined | hidden):
        both = dynamics.drift in dynamics.networks and dynamics.diffusion in dynamics.networks
        at_rest = both and not space.series.same and resting.all()
        return replace(found, converged=False, refusal=AT_REST) if at_rest else found
    redundant, few = [*compress(dynamics.names, space.basis(theta).redundant)], len(dynamics.names) <= MOST_NAMES
    scaled = [name for name in moved if name in lost]
    advice = [AT_REST] * bool(hidden) + [UNMEASURED.format(unseen, ", ".join(scaled))] * bool(scaled)
    asked = lost - {*dynamics.nuisances}
    if same := [name for name in redundant if name in asked and name not in scaled]:
        advice.append(REDUNDANT.format(", ".join(same)))
    if weak := sorted(asked - hidden - {*redundant, *scaled}):
        advice.append((few and helpful(weak)) or ELSEWHERE)
        found = found if few else found.without(f"which snapshot would help, {TOO_MANY} parameters")
    exact = [i for i, name in enumerate(dynamics.names) if name in asked and name in (*hidden, *redundant, *scaled)]
    if found.uncertainty and len(exact) > MOST_NAMES:
        found = found.without(f"which combinations are determined, {TOO_MANY} parameters that are not")
    elif found.uncertainty and exact:
        found = replace(found, combinations=(*_combinations(space, resting, theta, found.uncertainty, exact),))
    return replace(found, undetermined=lost, advice=tuple(advice))


def _combinations(
    space: ParameterSpace, resting: Tensor, theta: Tensor, uncertainty: Uncertainty, among: list[int]
) -> Iterator[tuple[str, float, float]]:
    """Products, ratios and sums that no unseen move changes: one for each parameter, with later ones.

    They are sought a little way off, because at the estimate itself a product can be level by coincidence.
    """
    dynamics, names = space.dynamics, space.dynamics.names
    aside, unit = (
        theta * (1 + ASIDE * torch.arange(len(theta)).to(theta).mul(2.4).cos()),
        torch.eye(len(names)).to(theta),
    )
    null = space.basis(aside).null
    null = torch.cat([null, space.symmetries(aside, starts=False).ways], 1) if dynamics.frame.hidden else null
    null = dynamics.report_jacobian(aside) @ null
    unseen = torch.cat([speeds(space, resting, aside), null.T])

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
                error, determined = uncertainty.of(slopes[None] @ dynamics.report_jacobian(theta))
                if determined and error.isfinite():
                    yield text, float(value), float(error)
                break


def helpful_snapshot(
    experiment: Experiment, space: ParameterSpace, theta: Tensor, weak: list[str], order: int, seed: Seed
) -> str | None:
    """Simulates one more from the first snapshot at a few times, and sees which would determine the most."""
    dynamics, series, first = space.dynamics, space.series, space.series.clouds[0]
    wanted, rng = [*map(dynamics.names.index, weak)], seed.of(Stream.ADVICE).on(theta.device)
    widest, step = max(pairwise(series.times), key=lambda gap: gap[1] - gap[0]), experiment.resolved(theta).grid.longest

    def gain(t: float) -> int:
        drawn = experiment.start.draw(min(round(first.effective_count), 4 * PATHS), rng)
        (cloud,) = experiment.on(Grid.over([0, t], step)).simulate(theta[None], drawn, rng)
        every = [*zip(series.times, series.clouds, strict=True), (t, Particles(cloud.x[0].nan_to_num()))]
        times, clouds = zip(*sorted(every, key=lambda pair: pair[0]), strict=True)
        more = replace(space, series=replace(series, times=times, clouds=clouds, groups=()))
        longer = experiment.on(Grid.over(times, step).halved())
        model = LowFidelity(longer, loss := feature_loss(longer, more.series, order), more, theta, PATHS, seed)
        return int(standard_errors(model, theta, loss.white)[1][wanted].sum())

    gains = {t: gain(t) for t in (sum(widest) / 2, series.times[1] / 8, 3.0)}
    if not gains[best := max(gains, key=lambda t: gains[t])]:
        return None
    extent = "them" if gains[best] == len(weak) else f"{gains[best]} more"
    when = dynamics.frame.date(best)
    return f"By simulation of this fit, one more snapshot near t = {when:.10g} would determine {extent}."
