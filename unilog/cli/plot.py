"""``unilog plot``."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from unilog.cli.arguments import Every, Metrics, Root, Runs, Where, X
from unilog.cli.figure import Entry, Plot, View
from unilog.reading.names import with_axis
from unilog.reading.query.columns import GROUP, Catalogue, Column, Row
from unilog.reading.query.conditions import Query
from unilog.reading.query.selection import histories_of
from unilog.reading.runs import labels
from unilog.util.cadences import cadence
from unilog.util.text import for_stdout

_GROUP_BY = "Draw runs with the same value of this hyperparameter or tag as their mean. Default: group."
_SORT = "Give the runs their colours in this order; --sort=-NAME is descending."


def plot(
    runs: Runs,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")] = Path("curves.png"),
    metric: Metrics = None,
    where: Where = None,
    sort: Annotated[list[str] | None, typer.Option("--sort", "-s", help=_SORT)] = None,
    x: X = None,
    group_by: Annotated[str | None, typer.Option(help=_GROUP_BY)] = None,
    each: Annotated[bool, typer.Option("--each", help="Draw each run of a group by itself.")] = False,
    every: Every = None,
    log: Annotated[bool, typer.Option("--log", help="Use a logarithmic y axis.")] = False,
    root: Root = None,
) -> None:
    """Draw training beside validation, with several runs overlaid, and a group as its mean with a band."""
    if find_spec("matplotlib") is None:
        raise ImportError("unilog plot needs matplotlib. Run: pip install matplotlib")
    if each and group_by:
        raise ValueError("Give --each or --group-by, not both.")
    view = View(cadence(every or 1), x and x.strip(), log)
    query = Query.of(histories_of(runs, root), where or (), sort or ())
    histories = with_axis([row.history for row in query.rows], view.x)
    if not histories:
        raise ValueError(f"None of the {len(query.catalogue.rows):,} runs matches.")
    column = query.catalogue.find(group_by) if group_by else GROUP
    entries = _entries([Row(history) for history in histories], None if each else column, query.catalogue)
    Plot(histories, entries, view).draw(metric or []).savefig(output.expanduser())
    if len(entries) < len(histories):
        print("A group is drawn as its mean, with a band from lowest to highest. To see each run, add --each.")
    print(for_stdout(f"Wrote {output}"))


def _entries(rows: list[Row], column: Column | None, catalogue: Catalogue) -> list[Entry]:
    """Runs without a value in `column` stand alone."""
    names = labels([row.history for row in rows])
    places: dict[str | int, list[int]] = {}
    for place, row in enumerate(rows):
        if column is None or not row.has(column):
            places[place] = [place]
        else:
            prefix = "" if column == GROUP else f"{catalogue.header(column)}="
            places.setdefault(f"{prefix}{row.get(column)}", []).append(place)
    entries = []
    for key, members in places.items():
        if isinstance(key, int) or (column == GROUP and len(members) == 1):
            entries.append(Entry(names[members[0]], members))
        else:
            entries.append(Entry(key if len(members) == 1 else f"{key} (mean of {len(members)})", members))
    return entries
