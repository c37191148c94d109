"""From a `log` call to the journal, and a run's life around that. ``docs/architecture.md`` names the parts."""
