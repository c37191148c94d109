"""The kinds that keep only counts, and so add up over batches and ranks: matrices and curves."""
