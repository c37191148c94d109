"""The files at an address, through fsspec. Each function takes the local path that stands in for that address."""

from __future__ import annotations

import math
import os
import posixpath
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from unilog.util import trees
from unilog.util.addresses import address_of, is_mirrored, path_of, shown
from unilog.util.notices import describe
from unilog.util.paths import inside
from unilog.util.threads import no_fork, start_thread

Item = TypeVar("Item")
Result = TypeVar("Result")

PATIENCE = 30.0
"""Seconds without an answer, after which a reader gives up."""
_PROBE_WAIT = 10.0
_AT_ONCE = 16
_LARGE = 2**24  # bytes; such files go one at a time, since SDKs hold many pieces of each in memory
_VARIABLES = ("AWS_", "GOOGLE_", "STORAGE_EMULATOR_", "AZURE_")
_AZURE = ("azure", "AZURE_STORAGE_ACCOUNT_NAME and its key, or AZURE_STORAGE_CONNECTION_STRING")
_STORES = {
    "s3": ("s3", "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"),
    "gs": ("gcs", "GOOGLE_APPLICATION_CREDENTIALS"),
    **dict.fromkeys(("az", "abfs", "abfss"), _AZURE),
}  # each one's extra, and its usual credentials
_REFUSALS = ("credential", "authentic", "forbidden", "profile", "account_name", "anonymous", "invalid bucket")

_systems: dict[object, Any] = {}
_connecting = threading.Lock()


class UnreachableError(ConnectionError):
    """The store does not answer, or does not do what it is asked."""


class RefusedError(UnreachableError):
    """Trying again will not help: credentials are missing or wrong."""


def check_package(path: Path) -> None:
    """Raise unless there is a file system for the address. It asks no server."""
    protocol = shown(path).partition(":")[0]
    try:
        with no_fork():
            import fsspec

            fsspec.get_filesystem_class(protocol)
    except ImportError as error:
        what = f"'unilog-ml[{_STORES[protocol][0]}]'" if protocol in _STORES else "fsspec"
        raise ImportError(f"{shown(path)} needs a package that is missing ({error}). Run: pip install {what}") from None
    except ValueError:
        raise ValueError(f"{shown(path)} cannot be used: fsspec knows no protocol {protocol!r}.") from None


@contextmanager
def _at(path: Path) -> Iterator[tuple[Any, str]]:
    """The file system and the name in it. What goes wrong is a FileNotFoundError or an `UnreachableError`."""
    address = address_of(path)
    assert address is not None, f"{path} stands in for no address"
    protocol, _, host = address.split("/")[:3]
    settings = tuple((name, os.environ[name]) for name in os.environ if name.startswith(_VARIABLES))
    key = (os.getpid(), protocol, host, settings)  # an instance keeps its credentials, and fails in a forked child
    if key not in _systems:
        check_package(path)
    try:
        if key not in _systems:
            import fsspec

            with _connecting:
                options = {"skip_instance_cache": True, "use_listings_cache": False}
                _systems[key] = _systems.get(key) or fsspec.core.url_to_fs(address, **options)[0]
        yield _systems[key], _systems[key]._strip_protocol(address)  # noqa: SLF001 (as `url_to_fs` itself does)
    except FileNotFoundError:
        raise FileNotFoundError(f"{address} is missing") from None
    except Exception as error:  # each store's SDK has errors of its own
        why = describe(error)
        if isinstance(error, PermissionError) or any(word in why.lower() for word in _REFUSALS):
            hint = f" Check {_STORES[protocol[:-1]][1]}." if protocol[:-1] in _STORES else ""
            raise RefusedError(f"{protocol}//{host} refuses access ({why}).{hint}") from None
        raise UnreachableError(f"{protocol}//{host} cannot be reached ({why}).") from None


def read(path: Path) -> bytes:
    """A file that is not empty."""
    with _at(path) as (system, name):
        return bytes(system.cat_file(name, start=0))  # without a range, s3fs first asks for the size


def write(path: Path, data: bytes) -> None:
    with _at(path) as (system, name):
        _make_room(system, name)
        system.pipe_file(name, data)


def upload(paths: Sequence[Path], done: set[Path], progress: Progress) -> None:
    """Send the local files that are not `done` yet, and add them to that. One that is gone meanwhile is passed over."""

    def put(path: Path) -> None:
        try:
            with _at(path) as (system, name):
                _make_room(system, name)
                system.put_file(str(path), name, callback=_callback(progress.note))
        except FileNotFoundError:
            if path.exists():
                raise
        done.add(path)

    small = []
    for path in paths:
        with suppress(FileNotFoundError):
            if path not in done and path.stat().st_size < _LARGE:
                small.append(path)
    each(put, small, math.inf, progress)
    for path in paths:
        if path not in done:
            put(path)


def copy(source: Path, target: Path) -> None:
    """A file or folder, from one address to another in the same store, which does the work."""
    for relative in sizes(source) if not source.suffix else [""]:
        with _at(source) as (_, origin), _at(target) as (system, name):
            _make_room(system, _below(name, relative))
            system.cp_file(_below(origin, relative), _below(name, relative))


def _below(name: str, relative: str) -> str:
    return f"{name}/{relative}" if relative else name


def _make_room(system: Any, name: str) -> None:
    """Buckets have no folders, and would take this as the wish for a new bucket."""
    if not system.async_impl:
        system.makedirs(posixpath.dirname(name), exist_ok=True)


def _callback(progressed: Callable[[], None]) -> Any:
    from fsspec.callbacks import Callback

    return Callback(hooks={"progress": lambda *_, **__: progressed()})


def delete(path: Path) -> None:
    with suppress(FileNotFoundError), _at(path) as (system, name):
        system.rm_file(name)


def check_usable(folder: Path, timeout: float) -> None:
    """Raise if files can never be stored under `folder`. A store that is down for now passes."""
    check_package(folder)
    try:
        patiently(lambda: write(folder / ".unilog", b""), min(max(timeout, 2), _PROBE_WAIT))
    except FileNotFoundError:
        raise ValueError(f"{shown(folder)} cannot be used: its bucket does not exist.") from None
    except RefusedError as error:
        raise ValueError(f"{shown(folder)} cannot be used. {error}") from None
    except UnreachableError:
        pass


def children(folder: Path) -> dict[str, bool]:
    """Whether each entry is a folder, by its name. Empty if there is no such folder."""
    with suppress(FileNotFoundError), _at(folder) as (system, name):
        found = {one["name"].rstrip("/"): one["type"] == "directory" for one in system.ls(name, detail=True)}
        return {posixpath.basename(one): is_folder for one, is_folder in found.items() if one != name.rstrip("/")}
    return {}


def child(folder: Path, name: str) -> Path:
    """The stand-in for an entry that a listing has named."""
    return path_of(f"{shown(folder)}/{name}")


def sizes(path: Path) -> dict[str, int]:
    """The files at any depth below `path`, by their names from there on. A file itself has the name ``""``."""
    with suppress(FileNotFoundError), _at(path) as (system, name):
        found = system.find(name, detail=True).items()
        return {one[len(name) :].lstrip("/"): info["size"] for one, info in found if not one.endswith("/")}
    return {}


def modified(path: Path) -> float:
    """When a file was last written. It may also be an ordinary local one."""

    def ask() -> float:
        with _at(path) as (system, name):
            return float(system.modified(name).timestamp())

    return patiently(ask) if is_mirrored(path) else path.stat().st_mtime


def download(path: Path, target: Path) -> int:
    """Copy the file or folder at the address of `path` to `target`. Returns its size."""
    found = patiently(lambda: sizes(path))
    if not found:
        raise FileNotFoundError(f"there is no file or folder {shown(path)}")
    progress = Progress()

    def get(relative: str) -> None:
        into = inside(target, relative) if relative else target
        into.parent.mkdir(parents=True, exist_ok=True)
        with _at(path) as (system, name):
            system.get_file(_below(name, relative), str(into), callback=_callback(progress.note))

    each(get, list(found), PATIENCE, progress)
    return sum(found.values())


def fetch_if_missing(path: Path, size: int | None = None) -> None:
    """Bring a file or folder that never changes, if so far only its address has it. Nobody sees half of it."""
    if is_mirrored(path) and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        scratch = trees.Scratch(path.parent)
        try:
            if size not in (download(path, scratch.path / "fetched"), None):
                raise FileNotFoundError(f"{shown(path)} is not whole")
            with suppress(OSError):  # another process has been quicker
                (scratch.path / "fetched").rename(path)
        finally:
            scratch.remove()


class Progress:
    """When something last got further."""

    def __init__(self) -> None:
        self.note()

    def note(self) -> None:
        self._last = time.monotonic()

    def silence(self) -> float:
        return time.monotonic() - self._last


def each(
    work: Callable[[Item], Result], items: Sequence[Item], timeout: float = PATIENCE, progress: Progress | None = None
) -> list[Result]:
    """`map` with many requests under way. It gives up after `timeout` seconds without progress, which SDKs do not."""
    moved = progress or Progress()
    waiting = deque(enumerate(items))
    results: dict[int, Result] = {}
    errors: list[Exception] = []

    def share() -> None:
        while not errors:
            try:
                index, item = waiting.popleft()
            except IndexError:
                return
            try:
                results[index] = work(item)
                moved.note()
            except Exception as error:
                errors.append(error)

    threads = list(filter(None, [start_thread("bucket", share) for _ in range(min(len(items), _AT_ONCE))]))
    try:
        if not threads:
            share()
        for thread in threads:
            while thread.is_alive() and not errors:
                if moved.silence() > timeout:
                    raise UnreachableError(f"The bucket has not answered in {timeout:g} s.")
                thread.join(0.05)
    finally:
        waiting.clear()
    if errors:
        raise errors[0]
    return [results[index] for index in range(len(items))]


def patiently(work: Callable[[], Result], timeout: float = PATIENCE) -> Result:
    """One request, which is given up after `timeout` seconds."""
    return each(lambda _: work(), [None], timeout)[0]
