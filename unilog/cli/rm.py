"""``unilog rm``."""

import os
from typing import Annotated

import typer
from rich.filesize import decimal

from unilog.cli.arguments import Root, Where
from unilog.delivery.servers import sync_command
from unilog.journal import removal
from unilog.journal.folder import is_run
from unilog.journal.locate import runs_in
from unilog.reading.history import History
from unilog.reading.query.columns import Row
from unilog.reading.query.conditions import Query
from unilog.reading.query.selection import histories_of
from unilog.util.addresses import is_address, path_of, shown
from unilog.util.text import for_stdout

_RUNS = "Runs' folders, ids or names. With --where, also a folder of runs."


def rm(
    runs: Annotated[list[str], typer.Argument(help=_RUNS, show_default=False)],
    where: Where = None,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    force: Annotated[bool, typer.Option("--force", help="Also delete runs with unsent values.")] = False,
    root: Root = None,
) -> None:
    """Delete runs' folders, with all that is in them. Forks, and the runs on trackers, stay."""
    for run in () if where else runs:
        _refuse_folder_of_runs(run)
    if "" in runs:  # as a shell gives for a variable that is not set
        raise ValueError("An empty argument names no run. For the working folder, write a dot.")
    chosen = Query.of(histories_of(runs, root, exact=True), where or (), exact=True).rows
    histories = list({row.history.dir.resolve(): row.history for row in chosen}.values())
    if not histories:
        print("No run matches.")
        return
    for history in histories:
        removal.check_removable(history.dir)
        if not force and (unsent := Row(history).unsent):
            command = sync_command(history.dir, history.contents.summary.backends.values())
            raise ValueError(
                f"{history.name} has values that have not reached {', '.join(unsent)}, so nothing is deleted. "
                f"Send them with `{command}`, or give --force to lose them."
            )
    if not yes:
        for history in histories:
            print(for_stdout(_describe(history)))
        typer.confirm(f"Delete {'this run' if len(histories) == 1 else f'these {len(histories):,} runs'}?", abort=True)
    for history in histories:
        removal.remove(history.dir)
        print(for_stdout(f"Removed {history.name}."))


def _refuse_folder_of_runs(run: str) -> None:
    path = path_of(run)
    if (is_address(run) or os.path.isdir(path)) and not is_run(path) and set(runs_in(path)) - {path}:
        raise ValueError(f"{run} is a folder of runs. Name each run to delete, or choose among them with --where.")


def _describe(history: History) -> str:
    unsent = Row(history).unsent
    warning = f", not yet sent to {', '.join(unsent)}" if unsent else ""
    size = decimal(removal.size_of(history.dir))
    return f"{history.name}: {history.status} at step {history.step:,}{warning}; {size} in {shown(history.dir)}"
