"""Text and tables in a terminal. What users wrote is shown as it is, and steers nothing."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from unilog.util.text import for_stdout

_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "killed": "yellow", "unsent": "yellow"}
_UNITS = {"d": 86_400, "h": 3_600, "m": 60}


def console() -> Console:
    made = Console(markup=False, emoji=False, highlight=False)
    made.width = made.width if made.is_terminal else 200  # nothing is cut short in a pipe
    return made


def plain(value: object, length: int = 200) -> str:
    """Safe to print, and cut to `length`. A float has four digits."""
    words = "" if value is None else f"{value:.4g}" if isinstance(value, float) else for_stdout(str(value))
    if len(words) <= length:
        return words
    mark = "…" if can_print("…") else "..."
    return words[: length - len(mark)] + mark


def text(value: object, length: int = 200) -> Text:
    return Text(plain(value, length))


def can_print(words: str) -> bool:
    return for_stdout(words) == words


def colour_of(state: str) -> str:
    return _COLOURS.get(state, "")


def state(word: str) -> Text:
    return Text(word, colour_of(word))


def span(seconds: float) -> str:
    """A time in its largest unit, as in ``3h``."""
    unit = next((unit for unit, size in _UNITS.items() if seconds >= size), "s")
    return f"{max(seconds, 0) // _UNITS.get(unit, 1):.0f}{unit}"


def section(headers: Iterable[str], rows: Sequence[Sequence[object]]) -> list[RenderableType]:
    """An empty line and a table whose cells fold, or nothing if there are no rows."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        table.add_column(text(header), overflow="fold")
    for row in rows:
        table.add_row(*(value if isinstance(value, Text) else text(value) for value in row))
    return ["", table] if rows else []
