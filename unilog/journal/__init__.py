"""The run folder: its on-disk format, writing and reading. ``docs/format.md`` describes it."""
