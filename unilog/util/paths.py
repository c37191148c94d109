"""File operations that stay inside a folder and leave no half-written file."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

JOURNAL = "journal.jsonl"
ATTEMPTS = "attempts"
ENVIRONMENT = "environment.json"


def inside(folder: Path, relative: str) -> Path:
    """``folder / relative``, refused if ``..`` or a link leads out of `folder`."""
    path = folder / relative
    plain = "/" not in relative and "\\" not in relative and relative != ".." and not path.is_symlink()
    if not plain and not path.resolve().is_relative_to(folder.resolve()):
        raise OSError(f"{path} leads out of the run's folder, so it is not followed")
    return path


def attempt_file(folder: Path, attempt: int, name: str) -> Path:
    """One of the files that describe an attempt at the run in `folder`. Attempts count from 1."""
    return inside(folder, f"{ATTEMPTS}/{attempt}/{name}")


def environment_files(folder: Path) -> list[Path]:
    """Of all the attempts that have one, without links that lead elsewhere."""
    found = sorted(folder.glob(f"{ATTEMPTS}/*/{ENVIRONMENT}"))
    return [path for path in found if path.resolve().is_relative_to(folder.resolve())]


def replace(new: Path, path: Path) -> None:
    """`os.replace`, with half a second's patience: Windows refuses it while anyone reads `path`."""
    for _ in range(25):
        with suppress(PermissionError):
            return os.replace(new, path)
        time.sleep(0.02)
    return os.replace(new, path)


def write_whole(path: Path, data: bytes) -> None:
    """Replace `path` in one move. Of several writers at once, the last wins, and a reader never sees a mix."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
        replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
