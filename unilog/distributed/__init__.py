"""One run from many ranks. They exchange values through the job's key-value store, never through a collective."""
