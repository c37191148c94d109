"""A run's points as columns, cached in its folder."""
