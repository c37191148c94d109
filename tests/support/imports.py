"""Calls `unilog import` in this process, and reads back what it made."""

import contextlib
import io
import sys
from pathlib import Path
from unittest import mock

import unilog
from unilog.cli import main
from unilog.journal.folder import find_runs


def command(*arguments, fails=False):
    """What the command prints, followed by the message that it exits with."""
    printed = io.StringIO()
    with mock.patch.object(sys, "argv", ["unilog", *map(str, arguments)]), contextlib.redirect_stdout(printed):
        try:
            main()
        except SystemExit as ended:
            code = ended.code
    assert bool(code) == fails, (code, printed.getvalue())
    return printed.getvalue() + (code if isinstance(code, str) else "")


def imported(root="runs"):
    return {history.name: history for history in map(unilog.read, find_runs(Path(root)))}


def only(root="runs"):
    (history,) = imported(root).values()
    return history


def curves(history):
    """NaN becomes text, so that it equals itself."""
    found = {}
    for point in history.dataframe().itertuples():
        found.setdefault(point.name, []).append((point.step, "nan" if point.value != point.value else point.value))
    return found


def times(history, name):
    frame = history.dataframe()
    return frame[frame["name"] == name]["time"].tolist()


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in Path(folder).rglob("*") if path.is_file()}
