"""How a run ends when nobody closes it, and with which status."""
