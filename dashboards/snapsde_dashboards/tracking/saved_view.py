"""A saved view of a study in the MLflow UI, which by default folds its trials away and shows none of their columns."""

import json

from snapsde_dashboards.records import Plan

NAME = "snapsde"
TAG = f"mlflow.sharedViewState.{NAME}"
MOST_COLUMNS = 8


def of(plan: Plan) -> str:
    """The current code's runs side by side, with the grid's axes, the scores, and the curves on logarithmic axes."""
    columns = [f"params.`{axis}`" for axis in plan.axes[:MOST_COLUMNS]]
    columns += [f"metrics.`{score}`" for score in (*plan.scores[:MOST_COLUMNS], "converged", "seconds")]
    trials = plan.trials.values()
    curves = ["forecast_energy"] * any(trial.get("holdout") or "leave_out" in trial for trial in trials)
    curves += ["drift_rel_ise", "diffusion_mse"] * any(trial.get("problem") for trial in trials)
    line = {
        "type": "LINE",
        "scaleType": "log",
        "xAxisKey": "step",
        "xAxisScaleType": "log" if "forecast_energy" in curves else "linear",
        "lineSmoothness": 0,
    }
    line |= {"metricSectionId": NAME, "runsCountToCompare": 20, "deleted": False, "isGenerated": True}
    state = {
        "searchFilter": "" if plan.reuse else f"tags.code = '{plan.code}'",
        "orderByKey": "tags.`mlflow.runName`",  # Any order but by date unfolds them.
        "orderByAsc": True,
        "selectedColumns": columns,
        "isAccordionReordered": True,
        "runsHiddenMode": "FIRST_20_RUNS",
        "compareRunSections": [{"uuid": NAME, "name": "Model metrics", "display": True, "isReordered": True}],
        "compareRunCharts": [{**line, "uuid": name, "metricKey": name} for name in (*curves, "loss")],
    }
    return json.dumps({"name": "All trials", "createdAt": 0, "state": json.dumps(state)})
