"""The process that holds W&B's SDK for an `OwnRun`, and the messages between the two.

One thread serves the requests. The main thread watches it, and ends everything when the trainer is gone.
"""

from __future__ import annotations

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from unilog.backends.errors import CredentialsError, NotReplaceable, PermanentError, Resend
from unilog.backends.wandb.account import LOGIN_ADVICE
from unilog.backends.wandb.core_log import CoreLog
from unilog.backends.wandb.read_back import Download, download
from unilog.backends.wandb.rows import Row
from unilog.backends.wandb.session import Past, Session, init_run
from unilog.backends.wandb.target import Labels
from unilog.util.child import Parent
from unilog.util.masking import mask_text

_TICK = 0.1


@dataclass(frozen=True, repr=False)
class Open:
    """Call `wandb.init`, as the trainer would have."""

    arguments: Mapping[str, Any]
    past: Past
    start_time: float
    environment: Mapping[str, str]
    cwd: str
    argv: Sequence[str]


@dataclass(frozen=True)
class Write:
    """Log rows, and what the trainer has printed."""

    rows: Sequence[Row]
    printed: str


@dataclass(frozen=True)
class Relabel:
    """Replace the tags and notes."""

    labels: Labels


@dataclass(frozen=True)
class Disown:
    """Leave the run free for another."""


@dataclass(frozen=True)
class Finish:
    """End the run and the SDK's service. The process can then open another run."""

    exit_code: int


Request = Download | Open | Write | Relabel | Disown | Finish


@dataclass(frozen=True)
class Opened:
    """The answer to `Open`. Other requests are answered with None, and any may be with an exception."""

    id: str
    entity: str
    url: str | None
    file: Path
    """Where the SDK records the session. Its folder holds the media, under ``files``."""


@dataclass(frozen=True)
class Busy:
    """Sent while a request is being served."""

    advanced: bool


@dataclass
class _Uploads:
    """Measures how far `finish` has got. A retry of the same bytes does not count."""

    most_bytes: int = 0
    seen: set[str] = field(default_factory=set)
    done: set[str] = field(default_factory=set)

    def measure(self, session: Session) -> int:
        with suppress(Exception):  # the run may end at any moment
            # The SDK shows its uploads only on a terminal. Older ones keep the interface one level down.
            interface = getattr(session.run, "_interface", None) or session.run._backend.interface  # noqa: SLF001
            state = interface.deliver_poll_exit().wait_or(timeout=1).response.poll_exit_response
            self.most_bytes = max(self.most_bytes, state.pusher_stats.uploaded_bytes)
            running = {one.desc for one in state.operation_stats.operations if one.desc.startswith("uploading")}
            self.done |= self.seen - running
            self.seen |= running
        return self.most_bytes + len(self.done)


class _Host:
    def __init__(self, parent: Parent) -> None:
        self._parent = parent
        self._lock = threading.Lock()  # over the answers
        self._starting = True
        self._request: Request | None = None
        self._session: Session | None = None
        self._old_logs: set[Path] = set()
        self._uploads = _Uploads()
        self._measure = 0
        self._downloaded = 0

    def serve(self) -> None:
        self._parent.import_sdk()
        self._starting = False
        while (request := self._parent.receive()) is not None:
            self._request = request
            try:
                answer = self._handle(request)
            except Exception as error:
                answer = self._explain(error, request)
            with self._lock:
                self._request = None
                self._parent.send(answer)

    def _handle(self, request: Request) -> object:
        import wandb

        if isinstance(request, Open):
            return self._open(request)
        if isinstance(request, Download):
            download(request, self._note_download)
            return None
        assert self._session is not None
        match request:
            case Write():
                print(request.printed, end="")
                self._session.write(request.rows)
            case Relabel():
                self._session.relabel(request.labels)
            case Disown():
                self._session.disown()
            case Finish():
                self._session.finish(request.exit_code)
                wandb.teardown()
                self._session = None
        return None

    def _note_download(self) -> None:
        self._downloaded += 1

    def _open(self, request: Open) -> Opened:
        self._old_logs = _logs(request)
        self._uploads = _Uploads()
        os.environ.clear()
        os.environ.update(request.environment)
        os.chdir(request.cwd)
        sys.argv = list(request.argv)
        run = init_run(request.arguments)
        self._session = Session(run, request.past, shared=False)
        self._session.claim(request.start_time)
        return Opened(run.id, run.entity, None if run.offline else run.url, Path(run.settings.sync_file))

    def _explain(self, error: Exception, request: Request) -> Exception:
        """The error as delivery understands it, made of built-in parts and free of secrets."""
        from wandb.errors import AuthenticationError, UsageError

        said = mask_text(str(error)).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        if isinstance(error, Resend):
            return error
        if isinstance(request, Download):
            return NotReplaceable(f"its beginning is only there, and cannot be read back ({said})")
        if not isinstance(request, Open):
            refused = isinstance(request, Write) and isinstance(error, ValueError | TypeError | OverflowError)
            return ValueError(said) if refused else Resend(said)
        refusal = self._opening_log(request).refusal
        if isinstance(error, AuthenticationError) or refusal == 401:
            return CredentialsError(LOGIN_ADVICE)
        if isinstance(error, UsageError | ValueError | TypeError) or refusal in (400, 403, 404, 410):
            return PermanentError(f"{said}. Check its entity, project and other settings")
        return ConnectionError(said)

    def _opening_log(self, request: Open) -> CoreLog:
        log = CoreLog(max(_logs(request) - self._old_logs, default=Path(os.devnull)))
        log.read()
        return log

    def watch(self) -> None:
        """Tell the trainer how the request in hand is getting on."""
        request = self._request
        if request is None and not self._starting:
            return
        measure = self._progress(request)
        with self._lock:
            if request is not self._request:
                return
            if isinstance(request, Open) and self._opening_log(request).conflicts > 1:  # the SDK would go on trying
                self._parent.send(_deleted(request.arguments["id"]))
            elif request is not None or measure != self._measure:
                self._parent.send(Busy(advanced=measure != self._measure))
            self._measure = measure

    def _progress(self, request: Request | None) -> int:
        """A number that changes when something was achieved."""
        session = self._session
        if self._starting:
            return int(time.process_time() * 50)
        if isinstance(request, Download):
            return self._downloaded
        if not isinstance(request, Finish) or session is None:
            return self._measure
        session.log.read()
        recorded = 0
        with suppress(OSError):
            recorded = os.path.getsize(session.run.settings.sync_file)
        hashed = int(time.process_time()) if session.uploads.is_hashing else 0
        return self._uploads.measure(session) + session.log.batches + recorded + hashed


def _logs(request: Open) -> set[Path]:
    return set(Path(request.arguments["dir"]).glob("wandb/run-*/logs/debug-internal.log"))


def _deleted(id: str) -> PermanentError:
    return PermanentError(
        f"it answers 409 to the id {id!r}, as it does for a run that was deleted, whose id cannot be used again. "
        "Set WANDB_RUN_ID to another, and give `unilog sync` the option --to wandb"
    )


_started: list[subprocess.Popen[bytes]] = []


class _Tracked(subprocess.Popen[bytes]):
    """The SDK would start its service in a session of its own, where it outlives us while it waits for W&B."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "start_new_session": False})
        _started[:] = [self, *(process for process in _started if process.returncode is None)]


def _leave(scratch: str) -> NoReturn:
    for process in _started:
        process.kill()
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main(parent: Parent) -> None:
    subprocess.Popen = _Tracked  # type: ignore[misc,assignment]
    # The SDK keeps temporary copies of tables until its exit hooks run, which they do not here.
    tempfile.tempdir = scratch = tempfile.mkdtemp(prefix="unilog-wandb-")
    if sys.platform != "win32":
        signal.signal(signal.SIGHUP, lambda *_: _leave(scratch))
    host = _Host(parent)
    server = threading.Thread(target=host.serve, daemon=True)
    server.start()
    try:
        while server.is_alive() and not parent.has_died:
            host.watch()
            server.join(_TICK)
    finally:
        _leave(scratch)
