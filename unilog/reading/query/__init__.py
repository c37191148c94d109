"""Chooses and sorts runs by their fields, hyperparameters and last values."""
