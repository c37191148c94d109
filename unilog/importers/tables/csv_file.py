"""Reads the numbers in one CSV log, as a trainer wrote it or as a spreadsheet has saved it."""

from __future__ import annotations

import csv
import functools
import itertools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unilog.importers.items import Numbers, Remarks, whole
from unilog.util.masking import mask_text
from unilog.util.text import shorten

_STEPS = (  # the columns that give the steps, the first that a file has
    "step", "time/total_timesteps", "global_step", "trainer/global_step", "epoch", "_step", "total_timesteps",
    "misc/total_timesteps", "iteration", "iter",
)  # fmt: skip
_SEPARATORS = ",;\t| "
_TITLE_LINES = 20  # that may lie above the header
_LONGEST_HEADER = 2**22
_ABSENT = ("", "na", "n/a", "#n/a", "none", "null")  # Keras writes NA for an epoch without validation
_WORDS = {"true": 1.0, "false": 0.0}
_GROUPED = {  # numbers with marks for thousands, by their decimal mark
    ".": re.compile(r"[+-]?[1-9]\d{0,2}(?:[,' \u2019]\d{3})+(?:\.\d*)?"),
    ",": re.compile(r"[+-]?[1-9]\d{0,2}(?:[.' \u2019]\d{3})+(?:,\d*)?"),
}
_FRACTION = re.compile(r"[+-]?[\d.,'\s\u2019]*([.,])\d+(?:[eE][+-]?\d+)?")


@dataclass(frozen=True)
class Header:
    line: int
    """Counted from 1."""
    separator: str
    names: list[str]
    axis: int
    """The column that gives the steps."""


def _column(names: list[str], name: str) -> int | None:
    """The place of a name. One that is spelled just so comes before one in another letter case."""
    if name in names:
        return names.index(name)
    return next((index for index, own in enumerate(names) if own.lower() == name.lower()), None)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from iter(functools.partial(file.readline, _LONGEST_HEADER), "")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. If it is a table, save it as CSV UTF-8.") from None


def header_of(path: Path, step: str | None = None) -> Header:
    """The first line that has the column `step`, or else a usual one for steps, beside others."""
    lines = list(itertools.islice(_lines(path), _TITLE_LINES))
    wanted = _STEPS if step is None else (step.strip(),)
    for separator in _SEPARATORS:
        for number, line in enumerate(lines, 1):
            try:
                names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            except csv.Error:
                continue
            axis = next((axis for name in wanted if (axis := _column(names, name)) is not None), None)
            if axis is not None and sum(map(bool, names)) > 1:
                return Header(number, separator, names, axis)
    first = shorten(mask_text(" ".join("".join(lines[:1])[:1_000].split())), 200)
    raise ValueError(
        f"{path} has no column {'step or epoch' if step is None else repr(step)} beside others. It begins {first!r}. "
        "Name the column that gives the steps with --step."
    )


class _Table:
    """The rows below the header."""

    def __init__(self, path: Path, step: str | None) -> None:
        self.path = path
        self.header = header_of(path, step)
        self.line = 0
        """The number of the row's last line."""
        self.is_ended = True
        """Whether the row has its line end."""

    def rows(self) -> Iterator[list[str]]:
        reader = csv.reader(self._lines(), delimiter=self.header.separator, skipinitialspace=True)
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells) and cells != self.header.names:
                    yield cells
        except csv.Error as error:
            raise ValueError(f"{self.where} cannot be read: {error}.") from None

    def _lines(self) -> Iterator[str]:
        for number, line in enumerate(_lines(self.path), 1):
            self.line = number
            self.is_ended = line.endswith(("\n", "\r"))
            if number > self.header.line:
                yield line

    @property
    def where(self) -> str:
        return f"Line {self.line:,} of {self.path}"

    def decimal_mark(self) -> str:
        """The point or comma of the first number that leaves no doubt."""
        doubt = None
        for cell in itertools.chain.from_iterable(self.rows()):
            if fraction := _FRACTION.fullmatch(cell):
                mark = fraction[1]
                if not _GROUPED["." if mark == "," else ","].fullmatch(cell):
                    return mark
                if mark == "," and doubt is None:
                    doubt = f"{self.where} has {cell}, which may be a fraction or thousands."
        if doubt is not None:
            raise ValueError(f"{doubt} Save it with decimal points, and no mark for thousands.")
        return "."


def read(path: Path, remarks: Remarks, step_column: str | None = None) -> Iterator[Numbers]:
    """Each row's numbers, at the time of the file."""
    table = _Table(path, step_column)
    names = table.header.names
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise ValueError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    mark = table.decimal_mark()
    time = path.stat().st_mtime
    axis = table.header.axis
    epochs = _column(names, "epoch")
    for cells in table.rows():
        if not _is_complete(table, cells, remarks):
            continue
        step = _whole_in(cells, axis, mark)
        if step is None:
            remarks.leave_out("rows with no step", f"{table.where} has no whole number as its {names[axis]}.")
            continue
        if values := _values(table, cells, axis, mark, remarks):
            yield Numbers(step, time, values, max(_whole_in(cells, epochs, mark) or 0, 0))


def _whole_in(cells: Sequence[str], column: int | None, mark: str) -> int | None:
    return None if column is None or column >= len(cells) else whole(_number(cells[column], mark))


def _is_complete(table: _Table, cells: Sequence[str], remarks: Remarks) -> bool:
    columns = len(table.header.names)
    if not table.is_ended and len(cells) < columns:
        remarks.leave_out("rows that are cut", f"{table.path} is cut short in line {table.line:,}.")
        return False
    if any(cells[columns:]):
        remarks.leave_out("rows with too many cells", f"{table.where} has more cells than the header has names.")
        return False
    if not table.is_ended:
        remarks.notes.append(f"{table.where} has no line end. If the file was cut there, its last value is wrong.")
    return True


def _values(table: _Table, cells: Sequence[str], axis: int, mark: str, remarks: Remarks) -> dict[str, float]:
    values = {}
    for index, (name, cell) in enumerate(zip(table.header.names, cells, strict=False)):
        if not cell or index == axis or cell.lower() in _ABSENT:
            continue
        if not name:
            remarks.leave_out("cells in a column with no name")
        elif (number := _number(cell, mark)) is not None:
            values[name] = number
        elif (listed := _listed(cell)) is not None:
            values |= {f"{name}/{place}": number for place, number in enumerate(listed)}
        else:
            cause = f"{table.where} has {cell!r:.40} as {name}, which is no number."
            remarks.leave_out("cells that are no numbers", cause)
    return values


def _number(cell: str, mark: str) -> float | None:
    """A cell's number. The file's decimal `mark` decides what ``1.234`` is; other fractions may have either."""
    if mark == ".":
        try:
            return float(cell)
        except ValueError:
            pass
    text = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").removeprefix("'")
    if _GROUPED[mark].fullmatch(text):
        text = re.sub(rf"[^\d+\-{mark}]", "", text)
    try:
        return float(text.replace(",", "."))
    except ValueError:
        return _WORDS.get(text.lower())


def _listed(cell: str) -> list[float] | None:
    """The numbers of a list. Keras writes a result for each class as ``"[0.5, 0.25]"``, in quotes of its own."""
    inner = cell.strip('"')
    if not inner.startswith("[") or not inner.endswith("]"):
        return None
    try:
        return [float(part) for part in inner[1:-1].split(",")]
    except ValueError:
        return None
