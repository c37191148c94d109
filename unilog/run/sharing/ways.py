"""The two ways from a sharer to its run: a file in the run's folder, or under Ray an actor that the run empties."""

from __future__ import annotations

import multiprocessing
import os
import secrets
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unilog.journal.guests import GuestCall, GuestFile, sharing_mark
from unilog.journal.identity import Identity
from unilog.util.notices import Notices, describe
from unilog.util.paths import inside, write_whole
from unilog.util.threads import start_thread

_NAMESPACE = "unilog"
_POLL = 0.1
_STRAGGLERS = 0.6  # seconds, in which a worker sends what it has logged just before its task returned
_MOST_WAITING = 2**28  # bytes in the mailbox, beyond which sharers keep theirs


class RunEndedError(Exception):
    """The run takes nothing more from its sharers."""


@dataclass(frozen=True)
class Parcel:
    """Lines for a guest's file, and the files that they name, by their paths in the run's folder."""

    lines: bytes
    files: dict[str, bytes]

    def __len__(self) -> int:
        return len(self.lines) + sum(map(len, self.files.values()))


@dataclass(frozen=True)
class Address:
    """Where a shared run is."""

    identity: Identity
    folder: Path
    token: str
    process: int
    timeout: float
    has_mailbox: bool = False
    is_disabled: bool = False

    @property
    def goes_by_ray(self) -> bool:
        is_own = os.getpid() == self.process and self.folder.is_dir()
        return self.has_mailbox and _ray() is not None and multiprocessing.parent_process() is None and not is_own

    def folder_for_files(self) -> Path:
        """Where this process stores media: in the run's folder, or where they wait to be sent."""
        return Path(tempfile.gettempdir(), f"unilog-{self.token}-{os.getpid()}") if self.goes_by_ray else self.folder


def _ray() -> Any:
    ray: Any = sys.modules.get("ray")
    return ray if hasattr(ray, "is_initialized") and ray.is_initialized() else None


class Mailbox:
    """The actor. It belongs to the process of the run, and goes with it."""

    def __init__(self) -> None:
        self._parcels: list[Parcel] = []
        self._size = 0
        self._is_open = True

    def put(self, parcel: Parcel) -> bool | None:
        """False once the run has ended, and None while there is no room."""
        if self._is_open and self._size > _MOST_WAITING:
            return None
        if self._is_open:
            self._parcels.append(parcel)
            self._size += len(parcel)
        return self._is_open

    def take(self, is_last: bool) -> list[Parcel]:
        parcels, self._parcels, self._size = self._parcels, [], 0
        self._is_open &= not is_last
        return parcels


# A sharer's side


class ByFolder:
    def __init__(self, address: Address) -> None:
        self._mark = sharing_mark(address.folder, address.token)
        self._file = GuestFile(address.folder, shares=True)

    def send(self, calls: Sequence[GuestCall], files: Sequence[Path]) -> None:
        if not self._mark.exists():
            raise RunEndedError
        self._file.append(calls)


class ByRay:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._base = address.folder_for_files()
        self._mailbox: Any = None

    def send(self, calls: Sequence[GuestCall], files: Sequence[Path]) -> None:
        """Raises `TimeoutError` if the run does not answer."""
        if (ray := _ray()) is None:
            raise TimeoutError("Ray has been shut down in this process")
        contents = {file.relative_to(self._base).as_posix(): file.read_bytes() for file in files}
        parcel = Parcel(GuestFile.encoded(calls), contents)
        try:
            self._mailbox = self._mailbox or ray.get_actor(self._address.token, _NAMESPACE)
            while (
                is_taken := ray.get(self._mailbox.put.remote(parcel), timeout=max(self._address.timeout, 5))
            ) is None:
                time.sleep(_POLL)
        except (ValueError, ray.exceptions.RayActorError):
            is_taken = False
        finally:
            for file in files:
                file.unlink(missing_ok=True)
        if not is_taken:
            raise RunEndedError


# The run's side


class Reception:
    """Keeps a run open to its sharers, from the first `Run.share` until the run ends."""

    def __init__(self, identity: Identity, folder: Path, timeout: float, notices: Notices) -> None:
        token = f"share-{secrets.token_hex(8)}"
        self._notices = notices
        self._mark = sharing_mark(folder, token)
        self._mark.parent.mkdir(exist_ok=True)
        self._mark.touch()
        self._file = GuestFile(folder, shares=True)
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._mailbox: Any = None
        if (ray := _ray()) is not None:
            self._mailbox = ray.remote(Mailbox).options(name=token, namespace=_NAMESPACE, num_cpus=0).remote()
            start_thread("sharers", self._listen)
        self.address = Address(identity, folder.absolute(), token, os.getpid(), timeout, self._mailbox is not None)

    def _listen(self) -> None:
        while not self._closed.wait(_POLL):
            self.collect()

    def collect(self, is_last: bool = False) -> None:
        """Move what has come by Ray into the run's folder, where the journal's writer finds it."""
        with self._lock:
            if self._mailbox is None or (ray := _ray()) is None:
                return
            try:
                parcels = ray.get(self._mailbox.take.remote(is_last), timeout=max(self.address.timeout, 5))
                for parcel in parcels:
                    self._unpack(parcel)
                self._file.append_encoded(b"".join(parcel.lines for parcel in parcels))
            except Exception as error:
                if _ray() is not None:  # or the program is shutting it down
                    self._notices.problem("sharers", f"Some of the sharers' values are lost: {describe(error)}")
                if isinstance(error, ray.exceptions.RayActorError):
                    self._mailbox = None

    def _unpack(self, parcel: Parcel) -> None:
        for place, content in parcel.files.items():
            path = inside(self.address.folder, place)
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, content)

    def await_stragglers(self) -> None:
        time.sleep(_STRAGGLERS)

    def close(self) -> None:
        self._closed.set()
        with suppress(OSError):
            self._mark.unlink()
        self.collect(is_last=True)
        if self._mailbox is not None and (ray := _ray()) is not None:
            ray.kill(self._mailbox)
        self._mailbox = None
