"""The ``unilog`` command."""

import json
import os
import sys
import time
from pathlib import Path
from typing import Annotated

import typer

from unilog import sync as syncing
from unilog.backends.registry import find
from unilog.backends.settings import cadence
from unilog.cli import facts, tables
from unilog.delivery.workers import OWN_PROCESS_DEFAULTS
from unilog.journal.folder import find_runs, is_run
from unilog.journal.locate import locate, root_folder
from unilog.reading.history import History
from unilog.run.guest import take_in_leftovers
from unilog.util.text import as_csv, for_stdout, printable

app = typer.Typer(
    help="Look at unilog runs, and send them to trackers.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Run = Annotated[str, typer.Argument(help="A run's folder, id or name.", show_default=False)]
Runs = Annotated[
    list[str], typer.Argument(help="Runs' folders, ids or names, or a folder of runs.", show_default=False)
]
Root = Annotated[
    Path | None, typer.Option("--dir", help="Where to look up ids and names. Default: UNILOG_DIR, or runs.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Every = Annotated[str | None, typer.Option(help="Summarise: a number of steps, a time such as 5s, epoch or auto.")]


def _folders(runs: list[str], root: Path | None) -> list[Path]:
    found = (list(find_runs(Path(run).expanduser().absolute())) or [locate(run, root)] for run in runs)
    return list(dict.fromkeys(folder for folders in found for folder in folders))


@app.command()
def ls(
    folder: Annotated[Path | None, typer.Argument(help="Default: UNILOG_DIR, or runs.", show_default=False)] = None,
    as_json: Json = False,
) -> None:
    """List the runs in a folder."""
    if not (root := root_folder(folder)).is_dir():
        raise FileNotFoundError(f"There is no folder {root}.")
    runs = facts.of_all(root)
    print(json.dumps(facts.as_json(runs), indent=2)) if as_json else tables.print_runs(runs, root)


@app.command()
def show(
    run: Run,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep it live until the run ends.")] = False,
    as_json: Json = False,
    root: Root = None,
) -> None:
    """Show a run's hyperparameters, curves and backends."""
    folder = locate(run, root)
    with tables.screen(live=follow and not as_json) as draw:
        while True:
            began = time.monotonic()
            details = facts.in_detail(History(folder))
            if as_json:
                print(json.dumps(facts.as_json(details), indent=None if follow else 2), flush=True)
            else:
                draw(details)
            if not follow or details["status"] != "running":
                return
            time.sleep(max(1.0, 4 * (time.monotonic() - began)))  # a login node is shared


@app.command()
def plot(
    runs: Runs,
    output: Annotated[Path, typer.Option("--output", "-o", help="A .png, .svg or .pdf file.")] = Path("curves.png"),
    metric: Annotated[list[str] | None, typer.Option("--metric", "-m", help="A name or glob; may be repeated.")] = None,
    every: Every = None,
    log: Annotated[bool, typer.Option("--log", help="Use a logarithmic y axis.")] = False,
    root: Root = None,
) -> None:
    """Draw training beside validation, with several runs overlaid."""
    from unilog.cli.figure import draw

    draw([History(folder) for folder in _folders(runs, root)], output, metric or [], cadence(every or 1), log)
    print(for_stdout(f"Wrote {output}"))


@app.command()
def export(
    run: Run,
    output: Annotated[Path | None, typer.Option("--output", "-o", help="Default: standard output.")] = None,
    every: Every = None,
    root: Root = None,
) -> None:
    """Write a run's scalars as a CSV with a row for each step and a column for each series."""
    columns, rows = History(locate(run, root)).contents.wide(cadence(every or 1))
    if output is None and sys.stdout.isatty():
        print(as_csv([map(for_stdout, columns), *rows]), end="")
        return
    encoding = "utf-8" if "".join(columns).isascii() else "utf-8-sig"  # Excel needs the mark to read UTF-8
    with open(output or sys.stdout.fileno(), "w", encoding=encoding, newline="", closefd=bool(output)) as file:
        file.write(as_csv([columns, *rows]))


@app.command()
def sync(
    runs: Runs,
    to: Annotated[list[str] | None, typer.Option(help="A backend; may be repeated. Default: the run's own.")] = None,
    every: Every = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep sending while runs are written.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds without progress after which to give up.")] = 30,
    root: Root = None,
) -> None:
    """Send what is unsent, or replay runs into another backend."""
    names = [name for given in to or () for name in given.split(",")]
    for name in names:
        find(name)
    for variable, value in OWN_PROCESS_DEFAULTS.items():
        os.environ.setdefault(variable, value)
    step = cadence(every) if every else None
    if follow:
        roots = [Path(run).absolute() if Path(run).is_dir() else locate(run, root) for run in runs]
        delivered = syncing.follow(roots, names, step, timeout, forever=not all(map(is_run, roots)))
    else:
        folders = _folders(runs, root)
        for folder in folders:
            take_in_leftovers(folder)
        delivered = syncing.sync(folders, names, step, timeout)
    raise typer.Exit(0 if delivered else 1)


def main() -> None:
    try:
        app(prog_name="unilog")
    except (OSError, ValueError, ImportError) as error:
        sys.exit(f"unilog: {printable(str(error))}")
