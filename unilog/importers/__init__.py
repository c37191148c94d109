"""Makes run folders of other trackers' runs.

`sources.find_runs` gives the runs in what a user names, each a stream of `items`, from its format's sub-package.
`runs.import_run` then writes the items that the run's folder lacks (`ledger`) as journal lines (`lines`).
"""
