"""The servers that a backend's settings name, and the `unilog sync` command that names them too.

A run's folder may come from anybody. So a server that only the folder names gets none of the user's credentials.
"""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path

from unilog.backends import Backend, Restorable
from unilog.journal.entries import StoredBackend
from unilog.util.masking import without_credentials
from unilog.util.processes import command_line

_SERVER_SETTING = re.compile(r"host|server|ur[il](?![a-z])|endpoint|addr|proxy|domain", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*([\w+.-]+://|(localhost|[\w-]+\.[\w.-]+):\d)")
_PROSE = ("name", "notes", "description", "group", "tags")
_LOCAL = ("sqlite:///", "file:///")


def check_servers(backend: Backend, trusted: Collection[str]) -> None:
    """Raise unless the servers of a backend that was built from a folder are `trusted`, or named by the environment."""
    named = [*trusted, *os.environ.values()]
    # The folder's address is compared whole: what looks like its user and password may be another host.
    known = {address.rstrip("/") for address in [*named, *map(without_credentials, named)]}
    unknown = [server for server in servers_of(backend) if server not in known]
    if unknown and not (isinstance(backend, Restorable) and backend.do_without_credentials()):
        raise ValueError(
            f"Only the run's folder names {' and '.join(unknown)}, and {type(backend).__name__} would send your "
            f"credentials there. If you trust it, add: {command_line(*_options(unknown))}"
        )


def servers_of(backend: Backend) -> list[str]:
    return list(_servers_in(backend.model_dump(mode="json", exclude_defaults=True, fallback=str, warnings=False)))


def sync_command(folder: Path, backends: Iterable[StoredBackend]) -> str:
    """The command that sends the run in `folder` to these `backends` of its own."""
    servers = _servers_in([backend["settings"] for backend in backends])
    return command_line("unilog", "sync", folder, *_options(one for one in servers if not one.startswith(_LOCAL)))


def _options(servers: Iterable[str]) -> list[str]:
    return [word for server in dict.fromkeys(servers) for word in ("--trust", server)]


def _servers_in(value: object, name: str = "") -> Iterator[str]:
    """The values, at any depth, that are addresses by their form or by their setting's name."""
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _servers_in(inner, str(key))
    elif isinstance(value, list):
        for inner in value:
            yield from _servers_in(inner, name)
    elif isinstance(value, str) and name not in _PROSE and (_SERVER_SETTING.search(name) or _ADDRESS.match(value)):
        yield value.rstrip("/")
