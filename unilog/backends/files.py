"""Append-only files that hold each record exactly once, whatever crashes or fails."""

from __future__ import annotations

import shutil
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path, PurePosixPath

from unilog.backends.base import RunInfo
from unilog.backends.errors import StartOver
from unilog.util.paths import inside, replace

_PIECE = 2**22


class AppendedFiles:
    """The files of one backend. Their lengths are saved with the cursor, and what lies beyond is cut off."""

    def __init__(self, run_info: RunInfo, folder: str | Path) -> None:
        """A string names a folder within the run's."""
        self.folder = inside(run_info.dir, folder) if isinstance(folder, str) else folder
        self.folder.mkdir(parents=isinstance(folder, Path), exist_ok=True)
        self.sizes: dict[str, int] = run_info.state.setdefault("sizes", {})

    def is_whole(self) -> bool:
        paths = {inside(self.folder, name): size for name, size in self.sizes.items()}
        return all(path.exists() and path.stat().st_size >= size for path, size in paths.items())

    def check(self) -> None:
        """Raise `StartOver` if a file was deleted or cut short."""
        if not self.is_whole():
            raise StartOver

    def append(self, additions: Mapping[str, bytes]) -> None:
        sizes = {}
        for name, data in additions.items():
            size = self.sizes.get(name, 0)
            with self._writable(name).open("ab") as file:
                if file.tell() > size:
                    file.truncate(size)
                file.write(data)
            sizes[name] = size + len(data)
        self.sizes.update(sizes)

    def replace(self, additions: Iterable[Mapping[str, bytes]]) -> None:
        """Build the files anew beside the old ones, then swap each in at once."""
        sizes: dict[str, int] = {}
        for addition in additions:
            for name, data in addition.items():
                with self._writable(_temporary(name)).open("ab" if name in sizes else "wb") as file:
                    sizes[name] = sizes.get(name, 0) + file.write(data)
        for name in sizes:
            _swap_in(self.folder / _temporary(name), inside(self.folder, name))
        for name in self.sizes.keys() - sizes.keys():
            remove(inside(self.folder, name))
        self.sizes.clear()
        self.sizes.update(sizes)

    def truncate(self, sizes: Mapping[str, int]) -> None:
        """Cut the files back to lengths that they have had."""
        self.sizes.update(sizes)
        self.append(dict.fromkeys(sizes, b""))

    def beginning(self, name: str, size: int) -> Iterator[bytes]:
        """A file's first `size` bytes, in pieces."""
        with inside(self.folder, name).open("rb") as file:
            for start in range(0, size, _PIECE):
                yield file.read(min(_PIECE, size - start))

    def _writable(self, name: str) -> Path:
        path = inside(self.folder, name)
        if name not in self.sizes:
            path.parent.mkdir(exist_ok=True)
        return path


def _swap_in(new: Path, path: Path) -> None:
    try:
        replace(new, path)
    except PermissionError:  # on Windows, a file that a viewer holds open can only be written over
        shutil.copyfile(new, path)
        new.unlink()


def remove(path: Path) -> None:
    """Delete a file, or empty it where Windows keeps it for a viewer."""
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        path.write_bytes(b"")


def _temporary(name: str) -> str:
    path = PurePosixPath(name)
    hidden = path.name.replace("tfevents", "new")  # TensorBoard reads every file with "tfevents" in its name
    return str(path.with_name(f".{hidden}.tmp"))
