"""The CSV logs of Lightning and Keras, also as a spreadsheet has saved them."""

from __future__ import annotations

import csv
import functools
import itertools
import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from unilog.importers import lightning_hparams
from unilog.importers.items import Item, Launch, Numbers, Remarks, SourceRun, stamp_of, whole

SUFFIXES = (".csv", ".tsv", ".log")
LIGHTNING = "metrics.csv"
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
class _Header:
    line: int
    """Counted from 1."""
    separator: str
    names: list[str]

    @property
    def axis(self) -> int:
        """The column that gives the steps."""
        return next(column for column in map(self.column, ("step", "epoch")) if column is not None)

    def column(self, name: str) -> int | None:
        """One that is spelled just so comes before one in other letter case."""
        if name in self.names:
            return self.names.index(name)
        return next((index for index, own in enumerate(self.names) if own.lower() == name), None)


def is_log(path: Path) -> bool:
    """For a file that was found in a folder, where most tables are no logs."""
    if path.name.lower() == LIGHTNING:
        return True
    try:
        header = _header_of(path)
    except (OSError, ValueError):
        return False
    return header.column("epoch") == 0 and header.separator in ",;\t" and header.line == 1


def run_of(path: Path) -> SourceRun:
    stamp = stamp_of([path, path.with_name(lightning_hparams.FILE)])
    return SourceRun("csv", str(path), path.stem, functools.partial(_read, path), stamp=stamp)


def _lines(path: Path) -> Iterator[str]:
    try:
        with path.open(encoding="utf-8-sig", newline="") as file:
            yield from iter(functools.partial(file.readline, _LONGEST_HEADER), "")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. If it is a table, save it as CSV UTF-8.") from None


def _header_of(path: Path) -> _Header:
    lines = list(itertools.islice(_lines(path), _TITLE_LINES))
    for separator in _SEPARATORS:
        for number, line in enumerate(lines, 1):
            try:
                names = [name.strip() for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
            except csv.Error:
                continue
            if sum(map(bool, names)) > 1 and not {"step", "epoch"}.isdisjoint(map(str.lower, names)):
                return _Header(number, separator, names)
    raise ValueError(f"{path} has no column step or epoch beside others, so it is no log of Lightning's or Keras's.")


class _Table:
    """The rows below the header."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.header = _header_of(path)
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
        """That of the first number which leaves no doubt."""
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


def _read(path: Path, remarks: Remarks) -> Iterator[Item]:
    """Neither format has times, so all lies at the time of the file."""
    table = _Table(path)
    names = table.header.names
    if twice := [name for index, name in enumerate(names) if name and names.index(name) != index]:
        raise ValueError(f"{path} has two columns called {twice[0]!r}. Rename one.")
    mark = table.decimal_mark()
    time = path.stat().st_mtime
    axis = table.header.axis
    epochs = table.header.column("epoch")
    yield Launch(time)
    for cells in table.rows():
        if not _is_complete(table, cells, remarks):
            continue
        step = _whole_in(cells, axis, mark)
        if step is None:
            remarks.leave_out("rows with no step", f"{table.where} has no whole number as its {names[axis]}.")
            continue
        if values := _values(table, cells, axis, mark, remarks):
            yield Numbers(step, time, values, max(_whole_in(cells, epochs, mark) or 0, 0))
    yield from lightning_hparams.read(path.parent, remarks)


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
    """The file's decimal `mark` decides what ``1.234`` is. Any other fraction may have either mark."""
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
    """Keras writes a metric with a result for each class as ``"[0.5, 0.25]"``, in quotes of its own."""
    inner = cell.strip('"')
    if not inner.startswith("[") or not inner.endswith("]"):
        return None
    try:
        return [float(part) for part in inner[1:-1].split(",")]
    except ValueError:
        return None
