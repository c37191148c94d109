"""Reads runs of Weights & Biases. `files` and `service` are the entries, and `history` translates the rows of both."""
