"""File operations that stay inside a folder and leave no half-written file."""

from __future__ import annotations

import os
from pathlib import Path


def inside(folder: Path, relative: str) -> Path:
    """``folder / relative``, refused if ``..`` or a link leads out of `folder`."""
    path = folder / relative
    plain = "/" not in relative and "\\" not in relative and relative != ".." and not path.is_symlink()
    if not plain and not path.resolve().is_relative_to(folder.resolve()):
        raise OSError(f"{path} leads out of the run's folder, so it is not followed")
    return path


def write_whole(path: Path, data: bytes) -> None:
    """Replace `path` in one move. Of several writers at once, the last wins, and a reader never sees a mix."""
    temporary = path.with_name(f".{os.urandom(8).hex()}.tmp")
    try:
        with temporary.open("xb") as file:
            file.write(data)
        os.replace(temporary, path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise
