"""A team's config: ``[tool.unilog]`` in ``pyproject.toml``, or ``unilog.toml``. It holds options of `unilog.start`."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from unilog.util.addresses import is_address
from unilog.util.paths import JOURNAL
from unilog.util.processes import launch_folder
from unilog.util.text import nearest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

KEYS = (
    "backends", "hparams", "project", "name", "id", "dir", "tags", "group", "fork", "reduce", "best", "timeout",
    "per_rank", "val_batches", "capture", "stall", "axes", "spikes",
)  # fmt: skip
VARIABLES = {"backends": "UNILOG_BACKENDS", "dir": "UNILOG_DIR"}
_SWITCHES = ("fork", "per_rank", "val_batches")


@dataclass(frozen=True)
class Config:
    path: Path | None = None
    values: Mapping[str, Any] = field(default_factory=dict)

    def setting(self, key: str) -> Any:
        """What a variable says, or else the file. None if neither does."""
        return os.environ.get(VARIABLES.get(key, "")) or self.values.get(key)

    def source(self, key: str) -> str | None:
        """Where `setting` has it from."""
        if os.environ.get(VARIABLES.get(key, "")):
            return VARIABLES[key]
        return str(self.path) if key in self.values else None


def load() -> Config:
    """The file that ``UNILOG_CONFIG`` names, or else the nearest one from the working folder up.

    A run's folder may come from anybody, so no file within one is read.
    """
    if named := os.environ.get("UNILOG_CONFIG"):
        path = Path(launch_folder(), os.path.expanduser(named))
        if not path.is_file():
            raise FileNotFoundError(f"UNILOG_CONFIG names {path}, which is no file.")
        if path.resolve().parent not in _outside_runs(path.resolve().parent):
            raise ValueError(f"UNILOG_CONFIG names {path}, which lies in a run's folder. Such a file is never read.")
        return _read(path) or Config(path)
    try:
        folders = _outside_runs(launch_folder())
    except OSError:  # the working folder has been deleted
        return Config()
    paths = (folder / name for folder in folders for name in ("unilog.toml", "pyproject.toml"))
    return next(filter(None, map(_read, filter(os.path.isfile, paths))), Config())


def _outside_runs(folder: Path) -> list[Path]:
    folders = [folder, *folder.parents]
    runs = [number for number, one in enumerate(folders) if os.path.isfile(one / JOURNAL)]
    return folders[runs[-1] + 1 :] if runs else folders


def _read(path: Path) -> Config | None:
    content = path.read_bytes() if os.access(path, os.R_OK) or path.name != "pyproject.toml" else b""
    return None if path.name == "pyproject.toml" and b"unilog" not in content.lower() else _parsed(path, content)


@functools.lru_cache(maxsize=8)
def _parsed(path: Path, content: bytes) -> Config | None:
    try:
        whole = tomllib.loads(content.decode("utf-8-sig"))
    except ValueError as error:
        raise ValueError(f"{path} is not valid TOML in UTF-8: {error}") from None
    tables = {name.lower(): table for name, table in whole.items()}
    tools = {name.lower(): table for name, table in tables.get("tool", {}).items()}
    table = tools.get("unilog") if path.name == "pyproject.toml" else tools.get("unilog", tables.get("unilog", whole))
    if table is None:
        return None
    values = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    for key, value in values.items():
        if key not in KEYS:
            near = nearest(key, KEYS, 3)
            hint = f"Near keys: {', '.join(near)}" if near else f"It takes: {', '.join(KEYS)}"
            raise ValueError(f"{path} has the key {key!r}, which is no option that a file can set. {hint}.")
        if (key in _SWITCHES and not isinstance(value, bool)) or (key == "dir" and not isinstance(value, str)):
            raise ValueError(f"In {path}, {key} is {'a path' if key == 'dir' else 'true or false'}, not {value!r}.")
    if "dir" in values and not is_address(values["dir"]):
        values["dir"] = str(path.parent / os.path.expanduser(values["dir"]))
    if isinstance(backends := values.get("backends"), dict) and "type" not in backends:
        if not all(isinstance(settings, dict) for settings in backends.values()):
            raise ValueError(f"In {path}, backends is a list, or has a table for each, as in [backends.mlflow].")
        values["backends"] = [{"type": name, **settings} for name, settings in backends.items()]
    return Config(path, values)
