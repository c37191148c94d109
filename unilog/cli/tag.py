"""``unilog tag``."""

from typing import Annotated

import typer

from unilog.cli.arguments import Root, Run
from unilog.delivery.servers import sync_command
from unilog.journal.locate import locate
from unilog.reading.history import History
from unilog.reading.query.columns import Row
from unilog.run.sinks.guest import add_tags
from unilog.util import limits
from unilog.util.text import for_stdout

_PATIENCE = 10.0  # seconds, for the process that is writing the run


def tag(
    run: Run,
    tags: Annotated[list[str], typer.Argument(help="name=value, or a bare name.", show_default=False)],
    root: Root = None,
) -> None:
    """Add tags to a run, live or ended, or change their values."""
    parsed = _parse(tags)
    history = History(locate(run, root))
    if not history.attempts:
        raise ValueError(f"The run in {history.dir} is empty.")
    command = sync_command(history.dir, history.contents.summary.backends.values())
    if not add_tags(history.dir, parsed, _PATIENCE):
        raise TimeoutError(
            f"The process that holds {history.name} has not taken the tags yet. They wait in its folder. "
            f"If it ends without them, run: {command}"
        )
    print(for_stdout(f"Tagged {history.name}."))
    history = History(history.dir)
    if history.status != "running" and (unsent := Row(history).unsent):
        print(for_stdout(f"To send the tags to {', '.join(unsent)}, run: {command}"))


def _parse(tags: list[str]) -> dict[str, str]:
    parsed = {}
    for given in tags:
        name, _, value = given.partition("=")
        if not name.strip():
            raise ValueError(f"A tag is name=value or a bare name, and {given!r} has no name.")
        if len(name) > limits.NAME_LENGTH:
            raise ValueError(f"A tag's name has {len(name):,} characters, and the limit is {limits.NAME_LENGTH:,}.")
        parsed[name.strip()] = value.strip()
    return parsed
