"""Prints the tables of docs/performance.md. ``run.py calls loops`` runs only those parts."""

import compileall
import importlib
import importlib.util
import sys

PARTS = ("jobs", "calls", "loops", "bulk", "growth", "reading", "ranks", "capture", "spikes", "gpu")


def print_table(heading, parts):
    rows = [row for part in parts for row in importlib.import_module(part).rows()]
    if rows:
        print(f"\n| {heading} | Result | Target |\n|---|---|---|")
    for row in rows:
        print(f"| {row.measure} | {row.result} | {row.target}{' (missed)' * (row.met is False)} |", flush=True)


if __name__ == "__main__":
    # pip has compiled the peers, but does not do so for an editable install.
    compileall.compile_dir(importlib.util.find_spec("unilog").submodule_search_locations[0], quiet=1)
    wanted = sys.argv[1:] or PARTS
    print_table("Job", [part for part in wanted if part == "jobs"])
    print_table("Measure", [part for part in wanted if part not in ("jobs", "growth")])
    print_table("At ten times the size", [part for part in wanted if part == "growth"])
