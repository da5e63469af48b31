"""A fit in words: the summary, and the page that holds it."""

import base64
import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from importlib.metadata import entry_points
from typing import Any

from snapsde.data.preparation import Preparation
from snapsde.data.snapshots import describe
from snapsde.model.dynamics import Dynamics
from snapsde.model.naming import written
from snapsde.model.observation import PoissonCounts
from snapsde.model.reactions import Reactions
from snapsde.model.symbolic import latex
from snapsde.model.term import plus
from snapsde.results.findings import MOST_NAMED, WIDE, Findings
from snapsde.simulation.initial import Learned, Mixture, Several, Start

WIDTH = 100
SURE = 0.02
"""Within this of 0 or 1, a probability is a finding."""
DEVIATES = 0.1


def summary(dynamics: Dynamics, findings: Findings, facts: list[str]) -> str:
    answer = [] if findings.refusal else [[*map(_wrap, equation(dynamics, findings))], aligned(_table(findings))]
    return text(findings.verdicts, answer, facts)


def text(verdicts: list[str], blocks: list[list[str]], facts: list[str]) -> str:
    blocks = [*([_wrap(verdict)] for verdict in verdicts), *blocks, [*map(_wrap, facts)]]
    joined = "\n\n".join("\n".join(block) for block in blocks if block)
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\ufffd", joined)  # A name must not steer a terminal.


def aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]) if rows else 0)]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def figures(result: object) -> dict[str, bytes]:
    """The kernel draws nothing itself. Installed packages offer figures, as PNG images by caption."""
    offers = entry_points(group="snapsde.figures")
    return {caption: png for offer in offers for caption, png in offer.load()(result).items()}


def facts_of(
    dynamics: Dynamics, findings: Findings, window: str | None, initial: Start, preparation: Preparation
) -> list[str]:
    """What was fitted, and how."""
    method, test, unit = findings.method, findings.test, preparation.time_unit
    ended = "converged" if findings.converged else "stopped"
    facts = [
        f"Data: {describe(dynamics.frame.visible.columns, findings.times, findings.counts, dynamics.frame.conditions)}"
        + f"; t is in {unit}" * bool(unit)
        + "; the rows are weighted" * findings.weighted
        + f"; {findings.replicates} replicates" * bool(findings.replicates),
        *[f"Coordinates: {preparation}"] * bool(str(preparation)),
        *preparation.notes,
        *_design(dynamics, findings),
        f"Method: {method.name}, {findings.budget} budget" + f" (chosen because {findings.why})" * bool(findings.why),
        f"Run: {method.optimiser} {ended} after {findings.steps:,} steps; time step {findings.time_step:.3g}; "
        f"{findings.seconds:.1f} s on {findings.device}",
        f"Goodness of fit: {test}" if test else "Goodness of fit: not tested",
        f"Growth: {_growth(dynamics, findings)}",
        *(_bands(findings) if findings.bands else ()),
        *_error_bars(findings),
        *(f"Not checked: {check}" for check in findings.skipped),
    ]
    if isinstance(initial, Several) and initial.learned:
        facts.insert(1, "Initial distributions: learned at each start, as Gaussians")
    if isinstance(initial, Learned):
        kind = "a network"
        if isinstance(initial, Mixture):
            kind = f"{len(initial.parts(initial.weights)[0])} Gaussian(s)"
        when = dynamics.frame.date(initial.time)
        when = 0 if abs(when) < 1e-9 * dynamics.frame.span else when  # Rounding error.
        facts.insert(1, f"Initial distribution: learned at t = {when:.10g}, as {kind}")
    if findings.linked is not None:
        facts.insert(1, f"Pairing: {findings.linked:.1%} of the points are found again in the next snapshot")
    if window:
        facts.insert(1, f"Window: {window}")
    if dynamics.frame.jumps:
        facts.insert(1, f"Noise: L is a symmetric {dynamics.frame.alpha:g}-stable process")
    unbanded = dynamics.networks and not (findings.bands or findings.bootstrap)
    if unbanded and (dynamics.drift in dynamics.networks or not dynamics.priors):
        what = f"Fitted by {method.name}, a Gaussian process" if dynamics.drift in dynamics.processes else "A network"
        sound = any(parameter.stderr for parameter in findings.parameters.values())
        facts.append(
            f"{what} has no error bars without --bootstrap, and means nothing away from the data. "
            + (
                "Its noise is that of a Gaussian process fitted first, since a network's drift would imitate it."
                if sound
                else "Beside one, the noise is only a guide: drift can imitate much of it."
            )
        )
    if findings.unseen is not None:
        facts.append(
            f"Given this noise, the data fix {1 - findings.unseen:.0%} of the smooth ways in which the drift could "
            f"differ, and {findings.unseen:.0%} rest on the preference for a simple field. So does finer detail."
        )
    return facts


def _design(dynamics: Dynamics, findings: Findings) -> Iterator[str]:
    """What was assumed of the conditions, the domain and the counts."""
    frame, design = dynamics.frame, dynamics.frame.conditions
    if design.shared:
        first = [findings.snapshot(a) for a, b in design.gaps if design.members[a] != design.members[b]]
        yield f"Start: conditions that begin later share the snapshot at {', or '.join(dict.fromkeys(first))}"
    elif len(design.starts) > 1:
        yield "Start: each condition sets out from its own first snapshot"
    for heading, ranges in (("Reflecting walls", frame.walls), ("Periodic", frame.periodic)):
        ends = [f"{name} " + ":".join("" if end is None else f"{end:g}" for end in own) for name, *own in ranges]
        yield from [f"{heading}: {', '.join(ends)}"] * bool(ends)
    if isinstance(dynamics.diffusion, Reactions):
        yield f"Reactions: {'; '.join(dynamics.diffusion.described())}"
    sampled = any(isinstance(each, PoissonCounts) for each in dynamics.observations)
    if frame.counts and not sampled:
        how = "change one event at a time" if dynamics.counted.any() else "stay above zero"
        yield f"Counts: {_some(frame.counts)} {how}. If the numbers are only rounded, give --counts none"
    if floors := [name for name in frame.floors if name not in frame.counts]:
        yield f"Never negative: {_some(floors)}, whose noise vanishes at zero"
    if dynamics.interacts and not dynamics.priors and findings.test and not dynamics.networks:
        yield "Interactions: each snapshot is taken as one whole population, whose particles fluctuate together"


def _error_bars(findings: Findings) -> Iterator[str]:
    if total := len(findings.inclusion):
        yield (
            f"Sparse: {total - len(findings.dropped)} of {total} terms are kept. Any that is not listed has a "
            f"probability under {SURE}. The error bars take these terms as given"
        )
    if findings.bootstrap:
        yield f"Error bars: from {findings.bootstrap} refits to resampled data. They omit any bias of the method"
    elif findings.profiles:
        yield "Intervals: from the profile likelihood, so they may be lopsided"
    elif not (findings.refusal or findings.bands or any(p.stderr for p in findings.parameters.values())):
        yield "Error bars: none. For those of refits to resampled data, give --bootstrap 20 (in Python, bootstrap=)"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMED]) + f" and {len(names) - MOST_NAMED} more" * (len(names) > MOST_NAMED)


def _growth(dynamics: Dynamics, findings: Findings) -> str:
    """What was assumed, or found."""
    level = (
        "Its level comes from the sizes" if findings.sizes else "With no sizes, it is relative to the population's mean"
    )
    if (odds := findings.growth_evidence) is None:
        if not dynamics.growth:
            return "assumed to be none. If some particles divide or die more than others, that is read as motion."
        given = "as given" if not dynamics.growth.size else f"assumed, and learned. {level}"
        prior = ". The growth prior is its mean" * bool(dynamics.basis and len(dynamics.basis.rate))
        return f"{given}{prior}."
    chance = (1 + math.tanh(odds / 2)) / 2
    if chance < SURE and findings.test and findings.test.rejected:
        return "tried, but it did not mend the fit, so there is assumed to be none."
    if chance < SURE:
        return "tested, and the data do not need it. Growth that is the same everywhere would not show."
    if chance > 1 - SURE:
        return f"tested, and the data need it (log odds {odds:.0f}). {level}."
    kept = f"has growth. {level}" if findings.grows else "assumes that all grow alike"
    return f"the data cannot tell (probability {chance:.0%}), so the bands allow for either case. The estimate {kept}."


def _bands(findings: Findings) -> list[str]:
    shares = {
        name: error / max(size, 1e-300) for name, (size, error) in zip(findings.columns, findings.bands, strict=True)
    }
    lost = sorted((name for name in shares if shares[name] > WIDE), key=lambda name: -shares[name])
    named = _some(lost)
    widest = max(shares, key=lambda name: shares[name])
    found = [
        "Equation: each gp(x) is a drift with no formula, which the report draws. The dB terms are the noise",
        f"Bands: where the data lie, the drift's standard error is {findings.band_share:.0%} of its size. "
        + (f"Along {named}, only the population's motion as a whole is known. " if lost else "")
        + (f"It is least sure along {widest} ({shares[widest]:.0%}). " if not lost and len(shares) > 1 else "")
        + "The bands widen away from the data.",
    ]
    if (findings.deviation or 0) > DEVIATES:
        found.append(
            f"Time: no one field explains every gap. Each gap's deviates from it, by {findings.deviation:.0%} of its "
            "size. The cause may be a signal that changes, a coordinate that is missing, or a batch effect."
        )
    return found


def _wrap(line: str) -> str:
    return textwrap.fill(line, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _sides(dynamics: Dynamics, findings: Findings, lost: str) -> list[list[str]]:
    """The formulas of the drift, the noise and each observation."""
    shown = {
        name: lost if p.value is None else _rounded(p.value, p.stderr, 4) for name, p in findings.parameters.items()
    }
    shown |= dict.fromkeys(findings.dropped, "")
    texts = {term: term.text([shown[name] for name in term.names]) for term in dynamics.terms}
    drifts, kicks = texts[dynamics.drift], texts[dynamics.diffusion]
    if dynamics.mean:
        drifts = [
            plus([part for part in both if part != "0"]) for both in zip(drifts, texts[dynamics.mean], strict=True)
        ]
    if dynamics.pair:
        drifts = [plus([f, f"pairs{i + 1}(x)"]) if i < dynamics.frame.measured else f for i, f in enumerate(drifts)]
    hidden, opening = dynamics.frame.columns[dynamics.frame.measured :], [texts[term] for term in dynamics.opening]
    return [
        drifts,
        [re.sub(r" dB(?=\d*( |$))", " dL", kick) if dynamics.frame.jumps else kick for kick in kicks],
        *(texts[each] for each in dynamics.observations),
        [f"pairs(x) = -gradient of the population's mean of U(r) = {texts[dynamics.pair][0]}"] if dynamics.pair else [],
        [
            f"{name} is hidden, and starts at {plus(mean.split(' + '))}"
            + f", with Gaussian scatter of {spread}" * (spread != "0")
            for name, mean, spread in zip(hidden, *opening, strict=False)
        ],
        *(
            [f"growth rate = {texts[dynamics.growth][0]}"]
            for _ in [dynamics.growth]
            if dynamics.growth and findings.grows is not False
        ),
    ]


def equation(dynamics: Dynamics, findings: Findings) -> list[str]:
    drifts, kicks, *observations = _sides(dynamics, findings, "?")
    each = zip(dynamics.frame.columns, drifts, kicks, strict=True)
    lines = [f"d{written(column)} = " + plus([f"({f}) dt", *[g] * (g != "0")]) for column, f, g in each]
    return lines + [line for each in observations for line in each]


def typeset(dynamics: Dynamics, findings: Findings) -> str:
    each = zip(dynamics.frame.columns, *_sides(dynamics, findings, "`?`")[:2], strict=True)
    lines = [plus([rf"d{latex(written(column))} &= \left({latex(f)}\right) dt", latex(g)]) for column, f, g in each]
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def _rounded(value: float, error: float | None, digits: int) -> str:
    """With more digits where the error needs them, as beside a large offset."""
    needed = math.ceil(math.log10(abs(value) / error)) + 1 if value and error and math.isfinite(value) else 0
    return f"{value:.{min(max(digits, needed), 15)}g}"


def _table(findings: Findings) -> list[list[str]]:
    parameters = findings.estimates
    bars = any(p.stderr is not None for p in parameters.values())
    rows = [
        ["parameter", "estimate", *["std. error", "95% interval"] * bars, *["probability"] * bool(findings.inclusion)]
    ]
    for name, p in parameters.items():
        if name in findings.dropped:
            rows += [[name, "0", *["", ""] * bars, f"{findings.inclusion[name]:.2f}"]] * (
                findings.inclusion[name] > SURE
            )
            continue
        rows.append([name, "not determined" if p.value is None else _rounded(p.value, p.stderr, 5)])
        if bars and (ends := findings.interval(name)) and any(map(math.isfinite, ends)):
            error = "" if p.stderr is None else f"{p.stderr:.2g}"
            rows[-1] += [error, " to ".join(_rounded(end, p.stderr, 5) for end in ends)]
        if name in findings.inclusion:
            rows[-1] += [""] * (len(rows[0]) - 1 - len(rows[-1])) + [f"{findings.inclusion[name]:.2f}"]
    return rows if parameters else []


def html(template: str, dynamics: Dynamics, findings: Findings, facts: list[str], figures: Mapping[str, bytes]) -> str:
    """A fit as a `page.html` of its own, or as `fit.html` for a notebook. `figures` are PNG images by caption."""
    answer = {"equation": equation(dynamics, findings), "latex": typeset(dynamics, findings), "table": _table(findings)}
    shown = {"title": "snapsde fit", "verdicts": findings.verdicts, "facts": facts, "figures": figures}
    return templates().get_template(template).render(shown | ({} if findings.refusal else answer))


@cache
def templates(*packages: str) -> Any:
    """The kernel's and those packages'. Whatever a template is given stays text."""
    import jinja2  # A fit that is not shown or saved does without it.

    loader = jinja2.ChoiceLoader([*map(jinja2.PackageLoader, (*packages, __package__))])
    found = jinja2.Environment(loader=loader, autoescape=True, trim_blocks=True, keep_trailing_newline=True)
    found.filters["base64"] = lambda content: base64.b64encode(content).decode()
    return found
