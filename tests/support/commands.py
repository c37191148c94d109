"""Calls the `unilog` command in this process."""

from typer.testing import CliRunner

from unilog.cli import app
from unilog.delivery.sync import Request, send


def call(*arguments, typed=None):
    """Mistakes come out as the exceptions that the command's `main` prints."""
    return CliRunner().invoke(app, list(map(str, arguments)), input=typed, catch_exceptions=False)


def printed(*arguments):
    result = call(*arguments)
    assert result.exit_code == 0, result.output
    return result.stdout


def words(*arguments):
    return [line.split() for line in printed(*arguments).splitlines()]


def sync(folders, to, every, timeout, trusted=()):
    """Whether every run was delivered. As ``unilog sync``, without its handling of guests and buckets."""
    return all([send(folder, Request(timeout, to, every=every, trusted=trusted)) for folder in folders])  # noqa: C419
