"""Tracking, figures and reports: the only importer of MLflow and matplotlib."""
