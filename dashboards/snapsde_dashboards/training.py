"""Curves against the optimiser's steps or the clock: Yang et al.'s Figures 8a-c, 9, 10a, 10c, 11a and 13."""

import re

from matplotlib.figure import Figure

from snapsde_dashboards.images import COLOURS, literal
from snapsde_dashboards.view import View, legend, mark_short, truth


def parameters(view: View) -> Figure:
    """The first seed's parameters, coloured by kind."""
    figure, kinds = Figure(layout="constrained"), dict[str, str]()
    for plot, trials in view.panels(figure, view.across):
        for trial in trials[:1]:
            curves = view.curves(trial)
            for name in curves.filter(like="param/").columns:
                kind = re.sub(
                    r"_x\d+$", "", re.sub(r"_x\d+\[x\d+\]$", ", off the diagonal", name.removeprefix("param/"))
                )
                colour = kinds.setdefault(kind, COLOURS[len(kinds) % len(COLOURS)])
                plot.plot(curves.step, curves[name], color=colour, linewidth=1, label=literal(kind))
            for value in set(truth(trial).parameters(view.sde(trial)).values()):
                plot.axhline(value, color="black", linestyle=":", linewidth=1, label="truth")
        plot.set_xlabel("step")
        mark_short(plot, trials[:1])
    legend(figure)
    figure.suptitle(view.heading("The first seed's parameters, from each start that it tried."))
    return figure


def wall_time(view: View) -> Figure:
    """The drift's error as each method's fits proceed."""
    figure, methods = Figure(layout="constrained"), list(view.trials.method.unique())
    for plot, trials in view.panels(figure, across="dim", within=["method"]):
        for trial in trials:
            curves, colour = view.curves(trial), COLOURS[methods.index(trial.method) % len(COLOURS)]
            plot.plot(curves.seconds, curves["drift_rel_ise"], color=colour, linewidth=1, label=trial.method)
            plot.plot(trial.seconds, trial.drift_rel_ise, "o" if trial.converged else "x", color=colour)
        plot.set(xscale="log", yscale="log", xlabel="seconds on one core or GPU", ylabel="drift_rel_ise")
        if not trials:
            plot.set(xlim=(1, 100), ylim=(1e-3, 1))
    legend(figure)
    figure.suptitle(view.heading("A dot ends a converged fit, and a cross one cut short."))
    return figure
