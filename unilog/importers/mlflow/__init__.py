"""Reads runs from an MLflow store or server."""
