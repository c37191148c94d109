"""Hears what is written to stdout and stderr.

Only the streams' `write` is replaced, on the instances. They stay the objects that they were, with their `isatty` and
`fileno`, and logging handlers that hold them already are heard too.
"""

from __future__ import annotations

import sys
from collections import deque
from typing import Any, TextIO

_KEPT = 200_000  # writes, where nobody takes them


class Tap:
    """What has been printed since it was made."""

    def __init__(self, *streams: TextIO) -> None:
        """With no `streams`, it hears both."""
        self._texts: deque[str] = deque(maxlen=_KEPT)
        self._streams = {id(one): one for one in streams or (sys.stdout, sys.stderr) if hasattr(one, "__dict__")}
        self._writes: list[_Write] = []
        self._attach()
        ipython: Any = sys.modules.get("IPython")
        self._shell = ipython.get_ipython() if hasattr(ipython, "get_ipython") else None
        if self._shell is not None:
            self._shell.events.register("pre_run_cell", self._before_cell)

    def _attach(self) -> None:
        self._writes = [_Write.on(stream) for stream in self._streams.values()]
        for write in self._writes:
            write.queues = [*write.queues, self._texts]

    def _detach(self) -> None:
        while self._writes:
            self._writes.pop().release(self._texts)

    def _before_cell(self, cell: object) -> None:
        """IPython ends each cell by putting back the `write` that the cell began with."""
        self._detach()
        self._attach()

    def take(self) -> str:
        return "".join([self._texts.popleft() for _ in range(len(self._texts))])

    def remove(self) -> None:
        if self._shell is not None:
            self._shell.events.unregister("pre_run_cell", self._before_cell)
            self._shell = None
        self._detach()


class _Write:
    """Stands in for one stream's `write`, for all taps."""

    def __init__(self, stream: TextIO) -> None:
        self.queues: list[deque[str]] = []
        self._stream = stream
        self._replaced = vars(stream).get("write")
        self._write = stream.write
        vars(stream)["write"] = self

    @classmethod
    def on(cls, stream: TextIO) -> _Write:
        present = vars(stream).get("write")
        return present if isinstance(present, cls) else cls(stream)

    def __call__(self, text: str) -> int:
        written = self._write(text)
        if isinstance(text, str):
            for queue in self.queues:
                queue.append(text)
        return written

    def release(self, queue: deque[str]) -> None:
        """Stop filling `queue`. If another library has wrapped this since, it stays and only passes the text on."""
        self.queues = [other for other in self.queues if other is not queue]
        attributes = vars(self._stream)
        if not self.queues and attributes.get("write") is self:
            del attributes["write"]
            attributes.update({} if self._replaced is None else {"write": self._replaced})
