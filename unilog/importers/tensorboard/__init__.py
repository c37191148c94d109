"""Reads runs from TensorBoard's event files."""
