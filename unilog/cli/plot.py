"""``unilog plot``."""

from pathlib import Path
from typing import Annotated

import typer

from unilog.backends.settings import cadence
from unilog.cli.arguments import Every, Metrics, Root, Runs
from unilog.reading.selection import histories_of
from unilog.util.text import for_stdout


def plot(
    runs: Runs,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")] = Path("curves.png"),
    metric: Metrics = None,
    every: Every = None,
    log: Annotated[bool, typer.Option("--log", help="Use a logarithmic y axis.")] = False,
    root: Root = None,
) -> None:
    """Draw training beside validation, with several runs overlaid."""
    from unilog.cli.figure import draw

    draw(histories_of(runs, root), output, metric or [], cadence(every or 1), log)
    print(for_stdout(f"Wrote {output}"))
