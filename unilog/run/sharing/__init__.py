"""`Run.share`: many workers, in any process, add to one run's curves."""
