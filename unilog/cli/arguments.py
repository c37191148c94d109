"""The arguments and options that several commands take."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

Run = Annotated[str, typer.Argument(help="A run's folder, id or name.", show_default=False)]
Runs = Annotated[
    list[str], typer.Argument(help="Runs' folders, ids or names, or a folder of runs.", show_default=False)
]
Root = Annotated[
    str | None, typer.Option("--dir", help="Where to look up ids and names. Default: UNILOG_DIR, or runs.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Every = Annotated[str | None, typer.Option(help="Summarise: a number of steps, a time such as 5s, epoch or auto.")]
Metrics = Annotated[list[str] | None, typer.Option("--metric", "-m", help="A name or glob; may be repeated.")]
X = Annotated[str | None, typer.Option("--x", help="A series such as tokens, or time, in place of the step.")]
Where = Annotated[
    list[str] | None,
    typer.Option("--where", "-w", help="Only runs that match, such as 'lr<0.01' or status=finished; may be repeated."),
]


def prepare_output(output: Path) -> None:
    """Make the folder of an ``--output``. An error names that, and not a temporary file beside it."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        if output.is_dir():
            raise IsADirectoryError(0, "it is a folder")
        tempfile.TemporaryFile(dir=output.parent).close()
    except OSError as error:
        raise type(error)(f"Cannot write {output}: {error.strerror}.") from None
