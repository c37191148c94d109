"""From a `log` call to the journal: snapshots, names, the collector thread and a run's lifetime."""
