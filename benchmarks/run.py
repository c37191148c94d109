"""Prints the tables of docs/performance.md. ``run.py calls loops`` runs only those parts."""

import compileall
import importlib
import importlib.util
import sys
from pathlib import Path

TABLES = {
    "Job": ("wide", "jobs"),
    "Measure": ("huge", "launcher", "buckets", "workers", "histograms", "calls", "loops", "bulk", "reading", "ranks",
                "capture", "spikes", "gpu"),
    "At ten times the size": ("growth",),
}  # fmt: skip


def print_table(heading, parts):
    for number, row in enumerate(row for part in parts for row in importlib.import_module(part).rows()):
        if not number:
            print(f"\n| {heading} | Result | Target |\n|---|---|---|")
        print(f"| {row.measure} | {row.result} | {row.target}{' (missed)' * (row.met is False)} |", flush=True)


if __name__ == "__main__":
    # pip has compiled the peers, but does not do so for an editable install.
    compileall.compile_dir(importlib.util.find_spec("unilog").submodule_search_locations[0], quiet=1)
    sys.path.append(str(Path(__file__).absolute().parents[1] / "tests"))  # for its servers
    for heading, parts in TABLES.items():
        print_table(heading, [part for part in parts if part in sys.argv[1:] or not sys.argv[1:]])
