"""Processes that work for a trainer: `Child` and `Spares` on the trainer's side, and `Parent` on the other.

The two sides exchange pickles over the child's standard pipes. `multiprocessing` would not do: it runs a script with
no main guard again, daemonic workers may not use it, and its processes do not outlive the trainer.
"""

from __future__ import annotations

import atexit
import gc
import importlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Generic, TypeVar

from unilog.util.processes import LAUNCHER, working_folder
from unilog.util.threads import Background, is_our_thread, no_fork, start_thread

_LAUNCH = """import gc, sys
gc.disable()
sys.path[:] = sys.argv[4:]
{shield}from unilog.util.child import Parent
parent = Parent(int(sys.argv[1]), sys.argv[2], sys.argv[3])
from {module} import main
main(parent)"""
# A direct child that only passes on the hang-up and the exit code. Ray's workers kill their direct children as they go.
_SHIELD = """import os, signal
if child := os.fork():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, lambda *_: os.kill(child, signal.SIGHUP))
    os.closerange(0, 2)
    os._exit(abs(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
"""
_GREETING = b"unilog's child process\n"  # whatever a site hook has printed comes before it
_PING = "ping"
_PING_PATIENCE = 2.0
_NEW_PROCESS_GROUP = 0x200  # on Windows, which has no sessions
_NICENESS = 5


def _may_be_cut_off() -> bool:
    """Whether the run is on a thread that its process does not wait for, as a trial of Ray's is."""
    return hasattr(os, "fork") and threading.current_thread().daemon and not is_our_thread()


class Child:
    """A process that runs ``main(parent)`` of `module`, and imports only from `path`.

    It will need the module `sdk`, which is imported as if the packages in `spared` were missing.
    """

    def __init__(
        self, module: str, sdk: str, environment: Mapping[str, str], path: Sequence[str], spared: Sequence[str] = ()
    ) -> None:
        self._owner = os.getpid()
        self._heard = threading.Event()
        self._has_greeted = False
        self._ending = threading.Lock()
        self._outgoing = Background("requests", self._write)
        arguments = [str(self._owner), working_folder() or "", ",".join([sdk, *spared]), *path]
        with no_fork():
            self._process = subprocess.Popen(
                [sys.executable, "-c", _LAUNCH.format(module=module, shield=_SHIELD * _may_be_cut_off()), *arguments],
                stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL,
                env={"OPENBLAS_NUM_THREADS": "1", **environment, LAUNCHER: ""},
                cwd=sys.prefix,  # Python imports from where it starts, until the path is set
                # Ctrl-C, and a signal to the trainer's group, must leave it to finish.
                start_new_session=True, creationflags=_NEW_PROCESS_GROUP if sys.platform == "win32" else 0,
            )  # fmt: skip
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests = self._process.stdin.detach()  # type: ignore[attr-defined]
        self._answers = self._process.stdout

    @property
    def is_alive(self) -> bool:
        """Also false in a fork of the trainer, which must leave it alone."""
        return self._owner == os.getpid() and not self._ending.locked() and self._process.poll() is None

    @property
    def exit_code(self) -> int | None:
        return self._process.returncode

    def send(self, message: object) -> None:
        """Returns at once, even if the process reads nothing."""
        self._outgoing.put(pickle.dumps(message))

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        with suppress(OSError, ValueError):  # it has ended, as `receive` will say
            while rest:
                rest = rest[self._requests.write(rest) :]

    def receive(self) -> Any:
        """Its next message. Raises `EOFError` once it has ended."""
        try:
            self._has_greeted = self._has_greeted or any(line.endswith(_GREETING) for line in self._answers)
            while True:
                message = pickle.load(self._answers)
                self._heard.set()
                if message != _PING:
                    return message
        except (OSError, EOFError, ValueError, pickle.UnpicklingError):
            self.end()
            raise EOFError from None

    def end_if_frozen(self) -> None:
        """End it, unless `receive` soon hears from it. One that is still starting up is given its time."""
        if self._has_greeted:
            self._heard.clear()
            self.send(_PING)
            start_thread("ping", self._await_answer)

    def _await_answer(self) -> None:
        if not self._heard.wait(_PING_PATIENCE):
            self.end()

    def end(self) -> None:
        """End it, with all that it has started. Any thread may call this."""
        if self._owner != os.getpid() or not self._ending.acquire(blocking=False):
            return
        self._heard.set()
        if sys.platform != "win32":
            self._process.send_signal(signal.SIGHUP)  # so that it can wait for its own children, and leaves no zombie
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.5)
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):  # it may be stuck on a disk
            self._process.wait(2)
            self._requests.close()
            self._answers.close()


Spare = TypeVar("Spare", bound=Child)


class Spares(Generic[Spare]):
    """Up to `most` idle children, which wait for the next run, since importing an SDK takes seconds."""

    def __init__(self, most: int) -> None:
        self._most = most
        self._children: list[Spare] = []  # the latest to be used comes last
        atexit.register(self.end)  # before the hook that closes runs is registered, so that this comes after it

    def keep(self, child: Spare) -> None:
        self._children.append(child)
        self.end(but=self._most)

    def best(self, fit: Callable[[Spare], int] = lambda child: 1) -> Spare | None:
        """The one that fits best. A `fit` of 0 rules one out."""
        for child in list(self._children):
            if not child.is_alive and self._remove(child):
                child.end()
        return max(filter(fit, self._children[::-1]), key=fit, default=None)

    def take(self, fit: Callable[[Spare], int] = lambda child: 1) -> Spare | None:
        """The `best`, for a caller who will `receive` from it at once."""
        while (child := self.best(fit)) is not None:
            if self._remove(child):
                child.end_if_frozen()
                return child
        return None

    def end(self, but: int = 0) -> None:
        """End all, `but` so many that were used last."""
        for child in self._children[::-1][but:]:
            if self._remove(child):
                child.end()

    def _remove(self, child: Spare) -> bool:
        try:
            self._children.remove(child)
        except ValueError:  # another thread was first
            return False
        return True


class Parent:
    """The trainer, as its child sees it. Making one sets the child up to stay out of the trainer's way."""

    def __init__(self, pid: int, folder: str, packages: str) -> None:
        self._pid = pid
        self._sdk, *self._spared = packages.split(",")
        self._sending = threading.Lock()
        # Off the standard streams: SDKs print, and on Windows a library can wait behind a read of stdin as it loads.
        self._requests = os.fdopen(os.dup(0), "rb")
        self._answers = os.fdopen(os.dup(1), "wb")
        os.dup2(os.open(os.devnull, os.O_RDWR), 0)
        os.dup2(0, 1)
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
        self._answers.write(_GREETING)
        signal.signal(signal.SIGTERM, lambda *_: None)  # a scheduler signals every process of the job
        if sys.platform != "win32":
            signal.signal(signal.SIGHUP, signal.SIG_DFL)
            os.nice(_NICENESS)
        with suppress(OSError):  # Linux may share the processor out among sessions, whatever their processes' priority
            Path("/proc/self/autogroup").write_text(str(_NICENESS))
        with suppress(OSError):
            os.chdir(folder)

    @property
    def has_died(self) -> bool:
        """Its forked workers can hold the pipe open, so `receive` may never tell."""
        if sys.platform == "win32" or os.getppid() == self._pid:
            return False
        if os.getsid(0) == os.getpid():  # it is no child of a shield
            return True
        try:
            os.kill(self._pid, 0)
        except OSError:
            return True
        return False

    def import_sdk(self) -> None:
        """Then turn on the garbage collector, which was off since the launch: nearly all that imports make stays."""
        hidden: dict[str, Any] = {name: None for name in self._spared if name not in sys.modules}
        sys.modules.update(hidden)
        with suppress(Exception):  # there is none, or its user meets the error again
            importlib.import_module(self._sdk)
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()

    def receive(self) -> Any:
        """Its next message, or None once it is gone."""
        with suppress(EOFError, pickle.UnpicklingError):
            while (message := pickle.load(self._requests)) == _PING:
                self.send(_PING)
            return message
        return None

    def send(self, message: object) -> None:
        data = pickle.dumps(message)
        with self._sending, suppress(OSError):
            self._answers.write(data)
            self._answers.flush()
