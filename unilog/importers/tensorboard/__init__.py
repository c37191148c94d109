"""Reads TensorBoard's logs. `runs` is the entry; `events` reads a file, and `values` translates what is in it."""
