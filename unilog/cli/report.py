"""``unilog report``."""

from pathlib import Path
from typing import Annotated

import typer

from unilog.cli.arguments import Every, Metrics, Root, Runs, Where, X, prepare_output
from unilog.reading.names import with_axis
from unilog.reading.query.conditions import Query
from unilog.reading.query.selection import histories_of
from unilog.util.cadences import cadence
from unilog.util.paths import write_whole
from unilog.util.text import for_stdout

_MOST_RUNS = 1_000
_SORT = "The order in which the table opens; --sort=-NAME is descending."


def report(
    runs: Runs,
    output: Annotated[Path, typer.Option("--output", "-o", help="An .html file.")] = Path("report.html"),
    metric: Metrics = None,
    where: Where = None,
    sort: Annotated[list[str] | None, typer.Option("--sort", "-s", help=_SORT)] = None,
    x: X = None,
    every: Every = None,
    title: Annotated[str | None, typer.Option(help="Default: the project, or a single run's name.")] = None,
    max_mb: Annotated[float, typer.Option(min=0, max=300, help="The size to which the file is thinned.")] = 15,
    root: Root = None,
) -> None:
    """Write one interactive HTML file, which needs no server and no network."""
    from unilog.report.document import document_of
    from unilog.report.gather import Choices

    output = output.expanduser()
    if output.suffix.lower() not in (".html", ".htm"):
        raise ValueError(f"A report is an HTML file, so --output must end in .html. It is {output}.")
    prepare_output(output)
    query = Query.of(histories_of(runs, root), where or (), sort or ())
    histories = with_axis([row.history for row in query.rows], x := x and x.strip())
    without_axis = [row.history.name for row in query.rows if row.history not in histories]
    choices = Choices(metric or (), cadence(every or 1), x, title, without_axis)
    if not histories:
        raise ValueError(f"None of the {len(query.catalogue.rows):,} runs matches.")
    if len(histories) > _MOST_RUNS:
        raise ValueError(f"A report holds up to {_MOST_RUNS:,} runs, not {len(histories):,}. Choose with --where.")
    document = document_of(histories, choices, max_mb * 1e6)
    write_whole(output, document.html)
    for note in document.notes:
        print(for_stdout(note))
    print(for_stdout(f"Wrote {output} ({len(document.html) / 1e6:.1f} MB)"))
