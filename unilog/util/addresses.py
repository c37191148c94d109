"""Addresses such as ``s3://bucket/runs``, and the local folder that stands in for each.

The two map onto each other by name alone. So all code works on local paths, and any of them tells its address.
"""

from __future__ import annotations

import functools
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from unilog.util.masking import without_credentials

LOCAL_DIR = "UNILOG_LOCAL_DIR"
_ADDRESS = re.compile(r"([a-z][a-z0-9+:]+)://(.*)|(s3a?|gs|gcs|az|abfss?|memory):[/\\](.*)", re.IGNORECASE | re.DOTALL)
_SPELLINGS = {"s3a": "s3", "gcs": "gs"}
_NO_HOST = "%"

Location = str | os.PathLike[str]


def _text(given: Location) -> str:
    return (str(given) if hasattr(given, "protocol") else os.fspath(given)).strip()  # a UPath has no local path


def is_address(given: Location | None) -> bool:
    """Whether it is an address, or what `pathlib.Path` has left of a bucket's."""
    return given is not None and _ADDRESS.fullmatch(_text(given)) is not None


def path_of(given: Location) -> Path:
    """The absolute path of a local file, or of the stand-in for an address. Raises ValueError for a bad address."""
    found = _ADDRESS.fullmatch(_text(given))
    if found is None:
        return Path(given).expanduser().absolute()
    protocol, rest = (found[1] or found[3]).lower(), found[2] or (found[4] or "").replace("\\", "/")
    host, *names = rest.split("/")
    if ":" in protocol or re.search(r":.*@", host) or "?" in rest or ".." in (host, *names):
        raise ValueError(
            f"{without_credentials(_text(given).partition('?')[0])} cannot be used: an address is like "
            "s3://bucket/runs, with no password, options or '..'. Give those in the environment, or fsspec's config."
        )
    if not host and protocol in ("s3", "s3a", "gs", "gcs", "az", "abfs", "abfss"):
        raise ValueError(f"{_text(given)} names no bucket.")
    parts = [_escaped(host) or _NO_HOST, *map(_escaped, names)]
    return local_root().joinpath(_SPELLINGS.get(protocol, protocol), *parts)


def _escaped(name: str) -> str:
    return re.sub(r'[\\:*"<>|\x00-\x1f]|%(?=[0-9A-Fa-f]{2})', lambda found: quote(found[0], safe=""), name)


def address_of(path: Path) -> str | None:
    """The address that `path` stands in for. None for an ordinary path."""
    root = f"{local_root()}{os.sep}"
    if not str(path).startswith(root):
        return None
    protocol, *names = str(path)[len(root) :].split(os.sep)
    if not names or ".." in names:
        return None
    return f"{protocol}://" + "/".join("" if name == _NO_HOST else unquote(name) for name in names)


def is_mirrored(path: Path) -> bool:
    return address_of(path) is not None


def shown(path: Path) -> str:
    """What the user knows `path` as."""
    return address_of(path) or str(path)


def local_root() -> Path:
    """The folder that holds all stand-ins."""
    given = os.environ.get(LOCAL_DIR) or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return _real(os.path.abspath(os.path.expanduser(given)))


@functools.cache
def _real(folder: str) -> Path:
    return Path(os.path.realpath(folder), "unilog-buckets")
