"""Prints the tables of docs/performance.md. ``run.py calls loops`` runs only those parts."""

import importlib
import sys

PARTS = ("calls", "loops", "bulk", "ranks", "capture", "gpu")

if __name__ == "__main__":
    rows = [row for part in sys.argv[1:] or PARTS for row in importlib.import_module(part).rows()]
    print("\n| Measure | Result | Target |\n|---|---|---|")
    for row in rows:
        print(f"| {row.measure} | {row.result} | {row.target}{' (missed)' * (row.met is False)} |")
