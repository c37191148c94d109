"""Runs W&B's SDK in a process of its own.

There the user's `wandb.init` cannot return or finish our run, a failed `init` can be repeated, and a call that will
not end can be ended. The other side is `wandb_host`.
"""

from __future__ import annotations

import atexit
import json
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from unilog.backends.errors import PermanentError, Resend
from unilog.backends.wandb import host
from unilog.backends.wandb.rows import Row
from unilog.backends.wandb.target import Labels
from unilog.util.masking import mask_text

_LAUNCH = """import gc, json, sys
gc.disable()
sys.path[:] = json.loads(sys.argv[1])
from unilog.backends.wandb.host import main
main(int(sys.argv[2]))"""


class _Child:
    """One host process. It serves one run at a time."""

    def __init__(self) -> None:
        self.owner = os.getpid()
        self._greeted = False
        self._ending = threading.Lock()
        self._process = subprocess.Popen(
            [sys.executable, "-c", _LAUNCH, json.dumps([str(path) for path in sys.path]), str(self.owner)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C must leave it to finish, and its group is what we kill
        )
        _children.add(self)

    def is_usable(self) -> bool:
        return self.owner == os.getpid() and self._process.poll() is None

    def ask(self, request: host.Request, advanced: Callable[[], None]) -> object:
        """The answer, which may be an exception to raise."""
        requests = self._process.stdin
        answers = self._process.stdout
        assert requests is not None and answers is not None
        try:
            message = pickle.dumps(request)
        except Exception as error:
            return PermanentError(f"its settings must be plain data ({type(error).__name__})")
        try:
            requests.write(message)
            requests.flush()
            self._greeted = self._greeted or any(line.endswith(host.GREETING) for line in answers)
            while isinstance(answer := pickle.load(answers), host.Busy):
                if answer.advanced:
                    advanced()
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            return Resend("the process of its SDK has ended")
        return answer

    def end(self) -> None:
        """End it and all that it started. Any thread may call this."""
        if self.owner != os.getpid() or not self._ending.acquire(blocking=False):
            return
        if sys.platform == "win32":
            self._process.kill()
        else:
            self._process.send_signal(signal.SIGHUP)  # so that it waits for its own children, and none is left a zombie
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        for pipe in filter(None, (self._process.stdin, self._process.stdout)):
            with suppress(OSError):
                pipe.close()
        _children.discard(self)


_children: set[_Child] = set()
_spares: deque[_Child] = deque()  # importing the SDK takes a second, so the next run gets the last one's process


@atexit.register  # before the hook that closes runs is registered, so that this comes after it
def _end_all() -> None:
    for child in list(_children):
        child.end()


def warm_up() -> None:
    """Have a process import the SDK, unless one is waiting already."""
    if not _spares:
        with suppress(OSError, RuntimeError):  # it is tried again, and reported, when the run is opened
            _spares.append(_Child())


def _take() -> _Child:
    with suppress(IndexError):
        while not (child := _spares.pop()).is_usable():
            child.end()
        return child
    return _Child()


class Console:
    """Gathers what the trainer prints, for W&B's log of the run."""

    def __init__(self) -> None:
        from wandb.sdk.lib import console_capture

        self._texts: deque[str] = deque(maxlen=100_000)
        self._hooks: list[Callable[[], None]] = []
        with suppress(console_capture.CannotCaptureConsoleError):
            self._hooks = [console_capture.capture_stdout(self._add), console_capture.capture_stderr(self._add)]

    def _add(self, data: bytes | str, written: int) -> None:
        self._texts.append(data.decode(errors="replace") if isinstance(data, bytes) else data)

    def take(self) -> str:
        """What was printed since the last call."""
        return mask_text("".join(self._texts.popleft() for _ in range(len(self._texts))))

    def stop(self) -> None:
        """Gather no more."""
        for remove in self._hooks:
            remove()


class OwnRun:
    """A run that only we write to. One instance lasts through all the attempts at delivering it."""

    def __init__(self, console: Console | None) -> None:
        self.progress = 0
        self._console = console
        self._child: _Child | None = None
        self._abandoned = False
        self._tried = False

    def open(self, request: host.Open) -> host.Opened:
        """Begin a session, in place of any earlier one."""
        self._end_child()
        self._child = _take()
        if self._abandoned:
            self._end_child()
        first = not self._tried
        self._tried = True
        opened = self._ask(request, counts=first)  # starting again and again is no progress
        assert isinstance(opened, host.Opened)
        return opened

    def write(self, rows: Sequence[Row]) -> None:
        """Hand the rows to the SDK."""
        self._ask(host.Write(rows, self._console.take() if self._console else ""))

    def relabel(self, labels: Labels) -> None:
        """Replace the tags, and the notes if there are any."""
        self._ask(host.Relabel(labels))

    def disown(self) -> None:
        """Leave the run free for another of ours."""
        self._ask(host.Disown())

    def finish(self, exit_code: int) -> None:
        """End the run. Returns only if the service has all that was written."""
        self.write([])
        self._ask(host.Finish(exit_code))
        child = self._child
        self._child = None
        if child is not None and _spares:
            child.end()
        elif child is not None:
            _spares.append(child)

    def abandon(self) -> None:
        """End the SDK wherever it is. Any thread may call this."""
        self._abandoned = True
        self._end_child()
        if self._console:
            self._console.stop()

    def _ask(self, request: host.Request, counts: bool = True) -> object:
        def advanced() -> None:
            self.progress += counts

        child = self._child
        answer = child.ask(request, advanced) if child else Resend("the process of its SDK has ended")
        if isinstance(answer, Exception):
            if not isinstance(answer, ValueError):  # a refused value does the session no harm
                self._end_child()
            raise answer
        return answer

    def _end_child(self) -> None:
        child = self._child
        self._child = None
        if child is not None:
            child.end()
