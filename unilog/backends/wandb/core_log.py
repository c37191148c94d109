"""Reads the log of wandb-core, the SDK's uploader. `finish` returns normally whatever was lost; only this log tells."""

from __future__ import annotations

import json
import re
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from unilog.util.masking import mask_text

_ROWS_LOST = ("filestream: fatal error", "runupserter: failed to upload changes")
# Also the error of any upload "task". After its last retry, that reads "PUT <url> giving up".
_FILES_LOST = ("file transfer: upload", "PUT ", "runfiles: CreateRunFiles", "sender: failed to log artifact")
_URL = re.compile(r" ?(url=)?https?://\S+")  # that of an upload is signed


@dataclass
class CoreLog:
    """What the log at `path` has said, up to the last `read`."""

    path: Path
    lost_rows: str | None = None
    """Why rows or the run's settings will never arrive."""
    lost_files: str | None = None
    refusal: int | None = None
    """The last HTTP status that was not worth a retry."""
    conflicts: int = 0
    batches: int = 0
    """How many batches of rows the service has taken."""
    _offset: int = 0
    _sending_rows: bool = False
    _reading: threading.Lock = field(default_factory=threading.Lock)

    def read(self) -> None:
        """Take in the lines that were added since the last call."""
        with self._reading, suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if line.endswith(b"\n"):
                    self._offset += len(line)
                    with suppress(ValueError):
                        self._take(json.loads(line))

    def _take(self, entry: dict[str, object]) -> None:
        message = str(entry.get("msg"))
        status = entry.get("status")
        if message.startswith(_ROWS_LOST):
            self.lost_rows = _reason(entry)
        elif (message.startswith(_FILES_LOST) or "task" in entry) and str(entry.get("level")).startswith("ERROR"):
            self.lost_files = _reason(entry)
        elif message == "filestream: sending request":
            self._sending_rows = "history_lines" in entry
        elif message == "filestream: request sent":
            self.batches += self._sending_rows
        elif message == "api: HTTP error" and isinstance(status, int):
            self.refusal = status
        elif status == 409:
            self.conflicts += 1


def _reason(entry: dict[str, object]) -> str:
    said = str(entry.get("error") or entry["msg"]).rpartition("failed to upload: ")[2]
    return mask_text(_URL.sub("", said))[:200]
