"""A W&B run that only unilog writes to. Its SDK is in a process of its own, whose side is `host`.

There the user's `wandb.init` cannot return or finish our run, a failed `init` can be repeated, and a call that will
not end can be ended.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from unilog.backends.errors import NotReplaceable, PermanentError, Resend
from unilog.backends.wandb import host
from unilog.backends.wandb.printed import Printed
from unilog.backends.wandb.read_back import Download
from unilog.backends.wandb.rows import Row
from unilog.backends.wandb.target import Labels
from unilog.util.child import Child, Spares
from unilog.util.processes import import_path

_spares: Spares[Child] = Spares(most=1)


def _new_host() -> Child:
    return Child(host.__name__, "wandb", os.environ, import_path())


class OwnRun:
    """Passes a run's rows, and what is `printed`, to its host. It lasts through all attempts at delivering them."""

    def __init__(self, printed: Printed | None) -> None:
        self.progress = 0
        self._printed = printed
        self._child: Child | None = None
        self._abandoned = False
        self._tried = False
        if _spares.best() is None:  # so that the SDK is imported meanwhile
            with suppress(OSError, RuntimeError):  # it is tried again, and reported, when the run is opened
                _spares.keep(_new_host())

    def open(self, request: host.Open) -> host.Opened:
        """Begin a session, in place of any earlier one."""
        self._end_child()
        self._child = _spares.take() or _new_host()
        if self._abandoned:
            self._end_child()
        first = not self._tried
        self._tried = True
        opened = self._ask(request, counts=first)  # starting again and again is no progress
        assert isinstance(opened, host.Opened)
        return opened

    def write(self, rows: Sequence[Row]) -> None:
        """Hand the rows to the SDK."""
        self._ask(host.Write(rows, self._printed.take() if self._printed else ""))

    def download(self, request: Download) -> None:
        """Have the SDK read a run back."""
        self._ask(request)

    def relabel(self, labels: Labels) -> None:
        """Replace the tags, and the notes if there are any."""
        self._ask(host.Relabel(labels))

    def disown(self) -> None:
        """Leave the run free for another of ours."""
        self._ask(host.Disown())

    def finish(self, exit_code: int) -> None:
        """End the run. Returns only if the service has all that was written."""
        if self._printed:
            self._ask(host.Write([], self._printed.take(to_the_end=True)))
        self._ask(host.Finish(exit_code))
        child = self._child
        self._child = None
        if child is not None:
            _spares.keep(child)

    def abandon(self) -> None:
        """End the SDK wherever it is. Any thread may call this."""
        self._abandoned = True
        self._end_child()
        if self._printed:
            self._printed.stop()

    def _ask(self, request: host.Request, counts: bool = True) -> object:
        answer = self._exchange(request, counts)
        if isinstance(answer, Exception):
            if not isinstance(answer, ValueError | NotReplaceable):  # these do the session no harm
                self._end_child()
            raise answer
        return answer

    def _exchange(self, request: host.Request, counts: bool) -> object:
        """The host's answer, which may be an exception to raise. If it `counts`, the host's progress is ours."""
        if (child := self._child) is not None:
            try:
                child.send(request)
            except Exception as error:
                return PermanentError(f"its settings must be plain data ({type(error).__name__})")
            with suppress(EOFError):
                while isinstance(answer := child.receive(), host.Busy):
                    self.progress += counts and answer.advanced
                return answer
        return Resend("the process of its SDK has ended")

    def _end_child(self) -> None:
        child = self._child
        self._child = None
        if child is not None:
            child.end()
