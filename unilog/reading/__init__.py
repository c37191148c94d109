"""Reads runs back from their folders."""
