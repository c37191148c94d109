"""``unilog import``."""

from __future__ import annotations

import logging
import shlex
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from unilog.journal.folder import is_run
from unilog.journal.locate import root_folder
from unilog.util import limits
from unilog.util.addresses import address_of
from unilog.util.notices import describe, tell
from unilog.util.text import for_stdout, printable

if TYPE_CHECKING:
    from rich.progress import Progress

    from unilog.importers.items import SourceRun
    from unilog.importers.runs import Outcome

_SOURCE = (
    "A folder or file (TensorBoard's events, .wandb, trainer_state.json, a CSV log, or the logs of Ultralytics, "
    "Stable-Baselines3 or DVCLive), mlflow:<tracking URI> or wandb:<entity>/<project>."
)
_STEP = "The column of a CSV log that gives the steps. Default: step, epoch or another usual name."


def import_runs(
    sources: Annotated[list[str], typer.Argument(metavar="SOURCE...", help=_SOURCE, show_default=False)],
    project: Annotated[
        str | None, typer.Option(help="Default: the tracker's own project or experiment, else this folder's name.")
    ] = None,
    root: Annotated[
        str | None, typer.Option("--dir", help="Where to put the runs. Default: UNILOG_DIR, or runs.")
    ] = None,
    step: Annotated[str | None, typer.Option("--step", "--step-column", metavar="COLUMN", help=_STEP)] = None,
) -> None:
    """Make other trackers' runs into run folders. Importing again adds only what is new."""
    from unilog.importers.sources import find_runs

    if project is not None and len(project) > limits.NAME_LENGTH:
        raise ValueError(f"--project has {len(project):,} characters, and the limit is {limits.NAME_LENGTH:,}.")
    with ExitStack() as stack:
        runs = [run for source in sources for run in find_runs(source, stack, step)]
        progress = stack.enter_context(_progress_bar())
        progress.add_task("", total=len(runs), read="")
        outcomes = [_import(run, root_folder(root), project, progress) for run in runs]
    imported = [outcome for outcome in outcomes if outcome is not None and is_run(outcome.folder)]
    _sum_up(imported, failed=outcomes.count(None))
    raise typer.Exit(0 if imported and None not in outcomes else 1)


def _progress_bar() -> Progress:
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, soft_wrap=True)
    doing = TextColumn("{task.description} {task.fields[read]}", markup=False)
    return Progress(
        BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), doing,
        console=console, transient=True, disable=not console.is_terminal, redirect_stdout=Console().is_terminal,
    )  # fmt: skip


def _import(run: SourceRun, root: Path, project: str | None, progress: Progress) -> Outcome | None:
    """Import one run and report on it. None if it failed, which does not keep the other runs from being imported."""
    from unilog.importers.runs import import_run

    (task,) = progress.task_ids
    progress.update(task, description=printable(run.name)[-40:], read="")
    try:
        outcome = import_run(run, root, project, lambda count: progress.update(task, read=f"({count:,} read)"))
    except Exception as error:  # the trackers' SDKs raise all sorts
        cause = error if isinstance(error, OSError | ValueError | ImportError) else describe(error)
        tell(logging.ERROR, f"{run.name}: {cause}")
        return None
    finally:
        progress.advance(task)
    _report(run.name, outcome)
    return outcome


def _report(name: str, outcome: Outcome) -> None:
    remarks = outcome.remarks
    for fault in remarks.faults:
        tell(logging.WARNING, f"{name}: {fault}")
    if not is_run(outcome.folder):
        lines = ["It holds nothing to import."]
    elif outcome.changed:
        lines = [f"{_counted(outcome.added, 'value' if outcome.is_new else 'new value')} in {_short(outcome.folder)}"]
    else:
        return
    if outcome.taken_back:
        lines.append(f"Restarts took back {_counted(outcome.taken_back, 'value')}, which earlier attempts still show.")
    if remarks.left_out:
        lines.append("Left out: " + ", ".join(f"{what} ({count:,})" for what, count in remarks.left_out.items()) + ".")
    print("\n  ".join(map(for_stdout, [f"{name}: {lines[0]}", *lines[1:], *remarks.notes])), flush=True)


def _sum_up(imported: list[Outcome], failed: int) -> None:
    if not imported:
        return
    counts = Counter("new" if one.is_new else "updated" if one.changed else "up to date" for one in imported)
    counts["failed"] = failed
    parts = ", ".join(f"{count:,} {word}" for word, count in counts.items() if count)
    print(f"{_counted(len(imported) + failed, 'run')}: {parts}.")
    if any(outcome.changed for outcome in imported):
        projects = {outcome.folder.parent for outcome in imported}
        folder = projects.pop() if len(projects) == 1 else projects.pop().parent
        print(for_stdout(f"Send to a tracker with: unilog sync {shlex.quote(_short(folder))} --to BACKEND"))


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _short(path: Path) -> str:
    return address_of(path) or str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)
