"""Tracking, figures and reports: the only importer of MLflow and matplotlib."""

import os

# MLflow contacts outside addresses unless these are set before it is imported.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", MLFLOW_MODEL_CATALOG_URI="")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
