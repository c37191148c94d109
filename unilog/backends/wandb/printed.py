"""What the trainer prints, for W&B's log of the run: whole lines, without colours, and masked."""

from __future__ import annotations

import re
import sys

from unilog.util.masking import mask_text
from unilog.util.printing import Tap

_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)?|[()]?[0-~]?)|[\0-\x08\x0e-\x1a]")
_LINE_LENGTH = 100_000
_KEY_LENGTH = 20_000


class Printed:
    """Listens to stdout and stderr. A secret can be written in pieces, so a line is held back until it is whole."""

    def __init__(self) -> None:
        self._taps = [Tap(stream) for stream in {id(one): one for one in (sys.stdout, sys.stderr)}.values()]
        self._begun = dict.fromkeys(self._taps, "")
        self._held = ""

    def _whole_lines(self, stream: Tap) -> list[str]:
        text = self._begun[stream] + stream.take()
        lines, ending, begun = text.rpartition("\n")
        begun = begun[begun.rfind("\r", 0, -1) + 1 :]  # of a progress bar, only the last state
        self._begun[stream] = begun[:_LINE_LENGTH]
        return [lines] if ending else []

    def take(self, to_the_end: bool = False) -> str:
        """The lines since the last call. With `to_the_end`, also those that have only been begun."""
        lines = [line for tap in self._taps for line in self._whole_lines(tap)]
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
        for tap in self._taps:
            tap.remove()
