"""A fit in words: the summary, and the page that holds it."""

import base64
import html
import re
import textwrap
from collections.abc import Mapping

from snapsde.findings import Findings, Parameter
from snapsde.model.dynamics import Dynamics
from snapsde.model.initial import InitialLaw, Learned, Mixture
from snapsde.model.term import plus
from snapsde.snapshots import describe

WIDTH = 100

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font-family: system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem; color: #1b1f24 }}
pre {{ background: #f4f6f8; padding: 1rem; overflow-x: auto; line-height: 1.4 }}
img {{ max-width: 100% }}
th, td {{ padding: 0.2rem 0.8rem; text-align: right; font-variant-numeric: tabular-nums }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def summary(dynamics: Dynamics, findings: Findings, window: str | None, initial: InitialLaw) -> str:
    method, test = findings.method, findings.test
    ended = "converged" if findings.converged else "stopped"
    facts = [
        f"Data: {describe(dynamics.frame.columns, findings.times, findings.counts)}",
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
        blind = ", and snapshots do not determine motion that leaves the density unchanged"
        facts.append(f"A network is meaningful only where there are data{blind * (not method.likelihood)}.")
    blocks = [[verdict] for verdict in findings.verdicts] + [
        [] if findings.refusal else _equation(dynamics, findings),
        [] if findings.refusal else _table(findings.parameters),
        facts,
    ]
    return "\n\n".join("\n".join(map(_wrap, block)) for block in blocks if block)


def _wrap(line: str) -> str:
    return textwrap.fill(line, WIDTH, subsequent_indent="    ", break_on_hyphens=False)


def _equation(dynamics: Dynamics, findings: Findings) -> list[str]:
    shown = {name: "?" if p.value is None else f"{p.value:.4g}" for name, p in findings.parameters.items()}
    drifts, kicks, *blur = (term.text([shown[name] for name in term.names]) for term, _ in dynamics.terms)
    if dynamics.frame.jumps:
        kicks = [re.sub(r" dB(?=\d*( |$))", " dL", kick) for kick in kicks]
    lines = [
        f"d{column} = " + plus([f"({f}) dt", g])
        for column, f, g in zip(dynamics.frame.columns, drifts, kicks, strict=True)
    ]
    for levels in blur:
        lines.append(f"measured with Gaussian noise of {'; '.join(levels[:1] if len({*levels}) == 1 else levels)}")
    return lines


def _table(parameters: Mapping[str, Parameter]) -> list[str]:
    bars = any(p.stderr is not None for p in parameters.values())
    rows = [["parameter", "estimate", *["std. error", "95% interval"] * bars]]
    for name, p in parameters.items():
        row = [name, "not determined" if p.value is None else f"{p.value:.5g}"]
        if p.value is not None and p.stderr is not None:
            row += [f"{p.stderr:.2g}", f"{p.value - 1.96 * p.stderr:.5g} to {p.value + 1.96 * p.stderr:.5g}"]
        rows.append(row)
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(len(rows[0]))]
    return ["   ".join(map(str.ljust, row, widths)).rstrip() for row in rows] if parameters else []


def fit_page(text: str, figures: Mapping[str, bytes]) -> str:
    return page(
        "snapsde fit", f"<pre>{html.escape(text)}</pre>" + "".join(image(*figure) for figure in figures.items())
    )


def image(caption: str, png: bytes) -> str:
    caption = html.escape(caption)
    return f'\n<h2>{caption}</h2>\n<img alt="{caption}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'


def page(title: str, body: str) -> str:
    """One self-contained page. `title` is text and `body` is HTML."""
    return _PAGE.format(title=html.escape(title), body=body)
