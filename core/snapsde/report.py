"""A fit in words: the summary, and the page that holds it."""

import base64
import html
import math
import re
import textwrap
from collections.abc import Mapping
from itertools import chain, repeat, starmap

from snapsde.findings import Findings
from snapsde.model.dynamics import Dynamics
from snapsde.model.initial import InitialLaw, Learned, Mixture
from snapsde.model.latex import latex
from snapsde.model.naming import written
from snapsde.model.term import plus
from snapsde.preparation import Preparation
from snapsde.snapshots import describe

WIDTH = 100

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font-family: system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1b1f24 }}
pre {{ background: #f4f6f8; padding: 1rem; white-space: pre-wrap; line-height: 1.4 }}
.verdict {{ background: #fff4e0; border-left: 4px solid #e69f00; padding: 0.6rem 1rem }}
details, table {{ margin: 1rem 0 }}
img {{ max-width: 100% }}
th, td {{ padding: 0.2rem 0.8rem; text-align: right; font-variant-numeric: tabular-nums }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def summary(dynamics: Dynamics, findings: Findings, facts: list[str]) -> str:
    blocks = [[_wrap(verdict)] for verdict in findings.verdicts]
    if not findings.refusal:
        rows = _table(findings)
        widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]) if rows else 0)]
        blocks += [
            [*map(_wrap, equation(dynamics, findings))],
            ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows],
        ]
    text = "\n\n".join("\n".join(block) for block in [*blocks, [*map(_wrap, facts)]] if block)
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f]", "\ufffd", text)  # A name must not steer a terminal.


def facts_of(
    dynamics: Dynamics, findings: Findings, window: str | None, initial: InitialLaw, preparation: Preparation
) -> list[str]:
    """What was fitted, and how."""
    method, test, unit = findings.method, findings.test, preparation.time_unit
    ended = "converged" if findings.converged else "stopped"
    facts = [
        f"Data: {describe(dynamics.frame.columns, findings.times, findings.counts)}"
        + f"; t is in {unit}" * bool(unit)
        + "; the rows are weighted" * findings.weighted
        + f"; {findings.replicates} replicates" * bool(findings.replicates),
        *[f"Coordinates: {preparation}"] * bool(str(preparation)),
        *preparation.notes,
        f"Method: {method.name}, {findings.budget} budget" + f" (chosen because {findings.why})" * bool(findings.why),
        f"Run: {method.optimiser} {ended} after {findings.steps:,} steps; time step {findings.time_step:.3g}; "
        f"{findings.seconds:.1f} s on {findings.device}",
        f"Goodness of fit: {test}" if test else "Goodness of fit: not tested",
    ]
    if isinstance(initial, Learned):
        kind = "a network"
        if isinstance(initial, Mixture):
            kind = f"{len(initial.parts(initial.weights)[0])} Gaussian(s)"
        when = dynamics.frame.origin + dynamics.frame.span * initial.time
        when = 0 if abs(when) < 1e-9 * dynamics.frame.span else when  # Rounding error.
        facts.insert(1, f"Initial law: learned at t = {when:.10g}, as {kind}")
    if findings.linked is not None:
        facts.insert(1, f"Pairing: {findings.linked:.1%} of the points are found again in the next snapshot")
    if window:
        facts.insert(1, f"Window: {window}")
    if dynamics.frame.jumps:
        facts.insert(1, f"Noise: L is a symmetric {dynamics.frame.alpha:g}-stable process")
    if dynamics.has_weights:
        facts.append(
            "A network has no error bars, and means nothing away from the data. Beside one, the noise is only a guide: "
            "drift can imitate much of it."
        )
    if findings.unseen is not None:
        facts.append(
            f"Given this noise, the data fix {1 - findings.unseen:.0%} of the broad ways in which the drift could "
            f"differ, and {findings.unseen:.0%} rest on the preference for a simple field. So does finer detail."
        )
    return facts


def _wrap(line: str) -> str:
    return textwrap.fill(line, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _sides(dynamics: Dynamics, findings: Findings, lost: str) -> list[list[str]]:
    """The formulas of the drift, the noise and any measurement noise."""
    shown = {
        name: lost if p.value is None else _rounded(p.value, p.stderr, 4) for name, p in findings.parameters.items()
    }
    drifts, kicks, *blur = (term.text([shown[name] for name in term.names]) for term, _ in dynamics.terms)
    return [
        drifts,
        [re.sub(r" dB(?=\d*( |$))", " dL", kick) if dynamics.frame.jumps else kick for kick in kicks],
        *blur,
    ]


def equation(dynamics: Dynamics, findings: Findings) -> list[str]:
    drifts, kicks, *blur = _sides(dynamics, findings, "?")
    each = zip(dynamics.frame.columns, drifts, kicks, strict=True)
    lines = [f"d{written(column)} = " + plus([f"({f}) dt", g]) for column, f, g in each]
    for levels in blur:
        lines.append(f"measured with Gaussian noise of {'; '.join(levels[:1] if len({*levels}) == 1 else levels)}")
    return lines


def typeset(dynamics: Dynamics, findings: Findings) -> str:
    each = zip(dynamics.frame.columns, *_sides(dynamics, findings, "`?`")[:2], strict=True)
    lines = [plus([rf"d{latex(written(column))} &= \left({latex(f)}\right) dt", latex(g)]) for column, f, g in each]
    return "\\begin{aligned}\n" + " \\\\\n".join(lines) + "\n\\end{aligned}"


def _rounded(value: float, error: float | None, digits: int) -> str:
    """With more digits where the error needs them, as beside a large offset."""
    needed = math.ceil(math.log10(abs(value) / error)) + 1 if value and error else 0
    return f"{value:.{min(max(digits, needed), 15)}g}"


def _table(findings: Findings) -> list[list[str]]:
    parameters = findings.parameters | findings.combinations
    bars = any(p.stderr is not None for p in parameters.values())
    rows = [["parameter", "estimate", *["std. error", "95% interval"] * bars]]
    for name, p in parameters.items():
        rows.append([name, "not determined" if p.value is None else _rounded(p.value, p.stderr, 5)])
        if ends := findings.interval(name):
            rows[-1] += [f"{p.stderr:.2g}", " to ".join(_rounded(end, p.stderr, 5) for end in ends)]
    return rows if parameters else []


def body(dynamics: Dynamics, findings: Findings, facts: list[str], figures: Mapping[str, bytes]) -> str:
    """As HTML, for a page or a notebook."""
    parts = [f'<p class="verdict"><strong>{html.escape(verdict)}</strong></p>' for verdict in findings.verdicts]
    if not findings.refusal:
        text, source = html.escape("\n".join(equation(dynamics, findings))), html.escape(typeset(dynamics, findings))
        parts.append(f"<pre>{text}</pre>\n<details><summary>LaTeX</summary><pre>{source}</pre></details>")
        cells = (
            "".join(f"<{tag}>{html.escape(cell)}</{tag}>" for cell in row)
            for tag, row in zip(chain(["th"], repeat("td")), _table(findings), strict=False)
        )
        parts.append(f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>")
    parts.append(f"<ul>{''.join(f'<li>{html.escape(fact)}</li>' for fact in facts)}</ul>")
    return "\n".join([*parts, *starmap(image, figures.items())])


def image(caption: str, png: bytes) -> str:
    caption = html.escape(caption)
    return f'\n<h2>{caption}</h2>\n<img alt="{caption}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def page(title: str, body: str) -> str:
    """One self-contained page. `title` is text and `body` is HTML."""
    return _PAGE.format(title=html.escape(title), body=body)
