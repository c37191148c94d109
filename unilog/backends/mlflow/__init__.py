"""The MLflow backend. ``adapter.py`` translates, and the other files deal with MLflow's rules."""

from unilog.backends.mlflow.adapter import MLflow

__all__ = ["MLflow"]
