"""Scores of studies whose arms are unlike methods, or change one thing at a time."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from snapsde_dashboards.images import COLOURS, literal
from snapsde_dashboards.view import View, label, legend

HEADINGS = {
    "drift_entry": "Drift matrix: worst entry",
    "diffusion_entry": "Diffusion matrix: worst entry",
    "drift_matrix": "Drift matrix: Frobenius error",
    "diffusion_matrix": "Diffusion matrix: Frobenius error",
    "diffusion_trace": "Trace of D, over the true one",
    "drift_rel_mse_data": "Drift: squared error at the data",
    "rotation_found": "Share of the rotation found",
    "prediction_bias": r"Bias of the predicted move, in $D\Sigma^{-1}$",
    "links_found": "Share of the true links found",
    "band_coverage": "Share of the drift within its 95% band",
    "noise_ratio": "Noise, over the true one",
    "growth_correlation": "Growth: correlation with the truth",
    "committed": "Share of the first cells called committed",
    "interval_coverage": "Share of the 95% intervals that cover",
    "prediction_coverage": "Share of the 95% prediction bands that cover",
    "exact_terms": "Share with just the true terms",
    "average_precision": "Average precision of the links",
    "states_right": "Share with the right number of stable states",
    "fate_error": "Fates: mean absolute error",
    "fate_coverage": "Share of the fates' 95% intervals that cover",
    "link_precision": "Influence: average precision of the links",
    "knockout_error": "Knock-out: error, as a share of its effect",
    "slowest_question": "Seconds for the slowest answer",
    "rejected": "Share rejected at 5%",
    "parameters_rel_max": "Worst parameter's relative error",
    "p_value": "The test's p-value",
}
MARKS = {
    "drift_entry": (0.1, "the paper's limit"),
    "diffusion_entry": (0.05, "the paper's limit"),
    "diffusion_trace": (1, None),
    "rotation_found": (1, None),
    "prediction_bias": (0, None),
    "band_coverage": (0.95, None),
    "interval_coverage": (0.95, None),
    "prediction_coverage": (0.95, None),
    "rejected": (0.05, None),
    "noise_ratio": (1, None),
    "fate_coverage": (0.95, None),
}
LINEAR = (
    "diffusion_trace",
    "rotation_found",
    "prediction_bias",
    "links_found",
    "band_coverage",
    "noise_ratio",
    "growth_correlation",
    "committed",
    "interval_coverage",
    "prediction_coverage",
    "rejected",
    "exact_terms",
    "average_precision",
    "states_right",
    "fate_error",
    "fate_coverage",
    "link_precision",
    "knockout_error",
    "slowest_question",
    "p_value",
)
FACTORS = {"n": "particles, N", "snapshots": "snapshots, K", "gap": "gap", "speed": "speed", "missing": "share missed"}


def scores(view: View) -> Figure:
    """Each of the study's scores for each arm."""
    trials, across = view.trials, view.across
    series, arms = [axis for axis in view.varied if axis != across], list(trials[across].unique())
    groups = list(trials.groupby(series, dropna=False, sort=False)) if series else [((), trials)]
    rows = -(-len(view.scores) // 3)
    figure = Figure(figsize=(13, 1.2 + rows * (0.9 + 0.36 * len(arms))), layout="constrained")
    plots = figure.subplots(rows, min(len(view.scores), 3), sharey=True, squeeze=False).flatten()
    for plot, score in zip(plots, view.scores, strict=False):
        for i, (point, group) in enumerate(groups):
            height, colour = (
                group[across].map(arms.index) + 0.3 * (i - (len(groups) - 1) / 2),
                COLOURS[i % len(COLOURS)],
            )
            for state, marker in ((True, "o"), (False, "x")):
                which = group.converged == state
                plot.plot(group[score][which], height[which], marker, color=colour, markersize=4, fillstyle="none")
            means = group[score].groupby(height).mean()
            plot.plot(
                means, means.index, "|", color=colour, markersize=12, mew=2.5, label=label(series, point) or "mean"
            )
        if score in MARKS:
            plot.axvline(
                MARKS[score][0], color="black", linestyle=":" if MARKS[score][1] else "-", lw=1, label=MARKS[score][1]
            )
        plot.set_title(HEADINGS.get(score, score), fontsize=10)
        plot.set_xscale("linear" if score in LINEAR or not (trials[score] > 0).any() else "log")
        plot.tick_params(which="minor", labelbottom=False)
        plot.set_yticks(range(len(arms)), [literal(str(arm)) for arm in arms])
        plot.set_ylim(len(arms) - 0.5, -0.5)
        plot.grid(alpha=0.25, which="both")
    for plot in plots[len(view.scores) :]:
        plot.set_axis_off()
    legend(figure)
    figure.suptitle(view.heading("Bars are means. Markers are runs, × if not converged."))
    return figure


def factors(view: View) -> Figure:
    """Each score against each factor that varies, with the others at their commonest values."""
    trials = view.trials
    varied = [name for name in FACTORS if trials[name].nunique() > 1] or ["n"]
    series, usual = [axis for axis in view.varied if axis not in ("arm", *varied)], trials[varied].mode().iloc[0]
    figure = Figure(figsize=(max(9, 3 * len(varied)), 1.4 + 2.3 * len(view.scores)), layout="constrained")
    grid = figure.subplots(len(view.scores), len(varied), squeeze=False, sharex="col", sharey="row")
    for plots, factor in zip(grid.T, varied, strict=True):
        others = [name for name in varied if name != factor]
        line = trials[(trials[others] == usual[others]).all(axis=1)]
        for i, (point, group) in enumerate(line.groupby(series, sort=False) if series else [((), line)]):
            colour, done = COLOURS[i % len(COLOURS)], group[group.status == "finished"]
            for plot, score in zip(plots, view.scores, strict=True):
                plot.plot(done[factor], done[score], "o", color=colour, markersize=3, fillstyle="none", alpha=0.6)
                plot.plot(done.groupby(factor)[score].mean(), color=colour, label=label(series, point) or "mean")
            for value, count in done.drift_matrix.isna().groupby(done[factor]).sum().loc[lambda n: n > 0].items():
                where = plots[0].get_xaxis_transform()
                plots[0].text(value, 0.04 + 0.08 * i, f"×{count}", transform=where, color=colour, ha="center")
        ticks = np.sort(line[factor].unique())
        plots[-1].set(xlabel=FACTORS[factor], xscale="log" if ticks[0] > 0 else "linear")
        plots[-1].set_xticks(ticks, [f"{tick:g}" for tick in ticks], fontsize=8)
        plots[-1].xaxis.set_minor_locator(NullLocator())
        plots[-1].set_xlim(*((ticks[0] / 1.4, ticks[-1] * 1.4) if ticks[0] > 0 else (-0.03, ticks[-1] + 0.03)))
    for plots, score in zip(grid, view.scores, strict=True):
        plots[0].set_ylabel(HEADINGS.get(score, score).replace(": ", ":\n"), fontsize=9)
        plots[0].set_yscale("linear" if score in LINEAR or not (trials[score] > 0).any() else "log")
        for plot in plots:
            plot.grid(alpha=0.25)
    legend(figure)
    figure.suptitle(view.heading("Lines are means of the fits that answered. ×k counts those that found no pairing."))
    return figure
