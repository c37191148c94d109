"""Takes the journal to a backend: cadences, windows, cursors, retries, and the thread or process that runs them."""
