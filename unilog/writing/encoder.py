"""Encodes pictures, sounds and videos on a thread of its own, so that no scalar waits behind them."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field
from pathlib import Path

from unilog.journal import media
from unilog.journal.calls import Call
from unilog.loggables import Blob, Counted, Value
from unilog.loggables.base import pending, remark_on, settle
from unilog.loggables.kinds import size_of
from unilog.util.notices import Notices
from unilog.util.threads import Background


@dataclass
class Encoding:
    """One value on its way into the run's folder. Once `done`, it has `stored` or `disk_error`, unless it was bad."""

    call: Call
    key: str
    value: Value
    nbytes: int
    stored: dict[str, object] | None = None
    disk_error: OSError | None = None
    done: threading.Event = field(default_factory=threading.Event)

    def run(self, folder: Path, notices: Notices) -> None:
        try:
            if not isinstance(self.value, Counted):  # which is stored as an array
                settle(self.value)
            if remark := remark_on(self.value):
                notices.problem(("remark", self.key), f"In {self.key!r}, {remark:.400}.")
            try:
                self.stored = media.store(folder, self.value)
            except OSError as error:
                self.disk_error = error
        except Exception as error:
            notices.skipped(self.key, " ".join(str(error).split())[:300])
        finally:
            self.done.set()


class Encoder:
    def __init__(self, folder: Path, notices: Notices) -> None:
        self._folder = folder
        self._notices = notices
        self._waiting: Background[Encoding] = Background("encoder", lambda encoding: encoding.run(folder, notices))

    def begin(self, call: Call, key: str, value: Value) -> Encoding:
        """Values that are no files take no time, and are done on return."""
        encoding = Encoding(call, key, value, size_of(value))
        if isinstance(value, Blob) or ((later := pending(value)) is not None and later.encodes):
            self._waiting.put(encoding)
        else:
            encoding.run(self._folder, self._notices)
        return encoding

    def stop(self) -> None:
        self._waiting.clear()
        self._waiting.wait(0.2)
