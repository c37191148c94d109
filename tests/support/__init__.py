"""Helpers for the tests: readers of each store, loopback servers and child processes."""
