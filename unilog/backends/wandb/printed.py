"""What the trainer prints, for W&B's log of the run: whole lines, without colours, and masked."""

from __future__ import annotations

import functools
import re
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from unilog.util.masking import mask_text

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[()]?[0-~]?)|[\0-\x08\x0e-\x1a]")
_LINE_LENGTH = 100_000
_KEY_LENGTH = 20_000


class Printed:
    """Listens to stdout and stderr. A secret can be written in pieces, so a line is held back until it is whole."""

    def __init__(self) -> None:
        from wandb.sdk.lib import console_capture

        self._lines: deque[str] = deque(maxlen=100_000)  # each entry is one or more
        self._begun = {"stdout": "", "stderr": ""}
        self._held = ""
        self._hooks: list[Callable[[], None]] = []
        with suppress(console_capture.CannotCaptureConsoleError):
            self._hooks = [
                console_capture.capture_stdout(functools.partial(self._add, "stdout")),
                console_capture.capture_stderr(functools.partial(self._add, "stderr")),
            ]

    def _add(self, stream: str, data: bytes | str, written: int) -> None:
        text = self._begun[stream] + (data.decode(errors="replace") if isinstance(data, bytes) else data)
        lines, ending, begun = text.rpartition("\n")
        if ending:
            self._lines.append(lines)
        begun = begun[begun.rfind("\r", 0, -1) + 1 :]  # of a progress bar, only the last state
        self._begun[stream] = begun[:_LINE_LENGTH]

    def take(self, to_the_end: bool = False) -> str:
        """The lines since the last call. With `to_the_end`, also those that have only been begun."""
        lines = [self._lines.popleft() for _ in range(len(self._lines))]
        if to_the_end:
            lines += filter(None, self._begun.values())
            self._begun = dict.fromkeys(self._begun, "")
        text = self._held + _ESCAPE.sub("", "".join(f"{line}\n" for line in lines))
        key = text.rfind("-----BEGIN", -_KEY_LENGTH)  # a private key spans lines, and is masked only as a whole
        cut = len(text) if to_the_end or key < 0 or "-----END" in text[key:] else text.rfind("\n", 0, key) + 1
        self._held = text[cut:]
        return mask_text(text[:cut])

    def stop(self) -> None:
        """Listen no more."""
        while self._hooks:
            self._hooks.pop()()
