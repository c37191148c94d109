"""Printed text as a terminal would be left showing it, masked and capped. Pure."""

from __future__ import annotations

import functools
import re
from collections import deque

from unilog.util.masking import mask_text

HEAD = 200_000
TAIL = 800_000
"""How many characters are kept of the beginning and of the end."""
_LINE_LENGTH = 20_000
_SCREEN = 50  # lines that the cursor can go back to
_BLOCK = 10_000  # characters that are masked together
_CONTROL = re.compile(
    r"(\n|\r|\x1b\[[0-?]*[ -/]*[@-~]|\x1b\][^\x07\x1b\n]*(?:\x07|\x1b\\)?"
    r"|\x1b[()]?[0-~]?|[\x00-\x08\x0b\x0c\x0e-\x1a\x1c-\x1f\x7f-\x9f]+)"
)
_MOVE = re.compile(r"\x1b\[(\d{0,4})([ABEFG])")


class _Block:
    """Whole lines. They are masked only if they are still kept when the text is asked for."""

    def __init__(self, lines: list[str]) -> None:
        self.text = "".join(f"{_capped(line)}\n" for line in lines)
        self.count = len(lines)

    @functools.cached_property
    def masked(self) -> str:
        return mask_text(self.text)


class Transcript:
    """The lines printed so far. One that is drawn again, as a progress bar is, keeps its last state."""

    def __init__(self) -> None:
        self._lines = [""]  # those that are in no block yet
        self._row = 0
        self._replaces = False  # the cursor has gone back, so the next text takes the line's place
        self._head: list[_Block] = []
        self._tail: deque[_Block] = deque()
        self._left_out = 0

    def add(self, text: str) -> None:
        for number, part in enumerate(_CONTROL.split(text)):
            if number % 2:
                self._obey(part)
            elif part:
                before = "" if self._replaces else self._lines[self._row]
                self._lines[self._row] = (before + part)[: _LINE_LENGTH + 1]
                self._replaces = False
        self._make_blocks()

    def _obey(self, control: str) -> None:
        if control == "\n":
            self._go_to(self._row + 1)
        elif control == "\r":
            self._replaces = True
        elif control == "\x1b[2K":
            self._lines[self._row] = ""
        elif control.startswith("\b"):
            self._lines[self._row] = self._lines[self._row][: -control.count("\b")]
        elif move := _MOVE.fullmatch(control):
            distance = 0 if move[2] == "G" else min(int(move[1] or 1), _SCREEN)
            self._go_to(self._row + (distance if move[2] in "BE" else -distance))

    def _go_to(self, row: int) -> None:
        self._row = max(row, 0)
        self._lines += [""] * (self._row + 1 - len(self._lines))
        self._replaces = True

    def _make_blocks(self) -> None:
        """A secret can span lines, so a block rather not ends within a key, or before an indented line."""
        lines = self._lines
        start = 0
        size = 0
        in_key = False
        for index, line in enumerate(lines[: max(self._row - _SCREEN, 0)]):
            goes_on = in_key or line.startswith((" ", "\t", "- "))
            if size > (5 * _BLOCK if goes_on else _BLOCK):
                self._keep(_Block(lines[start:index]))
                start = index
                size = 0
            size += len(line) + 1
            in_key = "-----END" not in line and (in_key or "-----BEGIN" in line)
        del lines[:start]
        self._row -= start

    def _keep(self, block: _Block) -> None:
        if sum(len(one.text) for one in self._head) < HEAD:
            self._head.append(block)
            return
        self._tail.append(block)
        while sum(len(one.text) for one in self._tail) > TAIL:
            self._left_out += self._tail.popleft().count

    def text(self) -> str:
        gap = f"[{self._left_out:,} lines are left out here.]\n" if self._left_out else ""
        parts = [*(one.masked for one in self._head), gap, *(one.masked for one in self._tail)]
        whole = "".join([*parts, _Block(self._lines).masked]).rstrip()
        return f"{whole}\n" if whole else ""


def _capped(line: str) -> str:
    """The word that is cut goes too, since half a secret would not be recognised."""
    if len(line) <= _LINE_LENGTH:
        return line.rstrip()
    return f"{line[:-200]}{line[-200:].rpartition(' ')[0]} [The line is cut here.]"
