"""Reads runs of Weights & Biases, from their files or from the service."""
