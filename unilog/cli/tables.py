"""Draws `ls` and `show` in the terminal."""

from __future__ import annotations

import math
import shlex
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from unilog.cli.facts import Facts
from unilog.util.text import for_stdout

_COLOURS = {"running": "cyan", "finished": "green", "failed": "red", "killed": "yellow", "unsent": "yellow"}
_BARS = "▁▂▃▄▅▆▇█"
_RESULTS = ("val/", "test/", "train/")
_MAX_METRICS = 3
_MAX_BESTS = 2
_MAX_HPARAMS = 4
_GAP = 2  # between two columns


@dataclass(frozen=True)
class _Column:
    header: str
    cells: list[Text]

    @property
    def width(self) -> int:
        return _GAP + max(text.cell_len for text in (_text(self.header), *self.cells))


def _console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 200  # nothing is cut short in a pipe
    return console


def _text(value: object, length: int = 200) -> Text:
    text = "" if value is None else f"{value:.4g}" if isinstance(value, float) else for_stdout(str(value))
    mark = "…" if _can_print("…") else "..."
    return Text(text if len(text) <= length else text[: length - len(mark)] + mark)


def _can_print(text: str) -> bool:
    return for_stdout(text) == text


def _state(word: str) -> Text:
    return Text(word, _COLOURS.get(word, ""))


def _table(headers: Iterable[str], rows: Iterable[Sequence[object]], whole: int = 0) -> Table:
    """The first `whole` columns are never wrapped."""
    table = Table(box=None, pad_edge=False, header_style="bold")
    for number, header in enumerate(headers):
        table.add_column(_text(header), overflow="fold", no_wrap=number < whole)
    for row in rows:
        table.add_row(*(value if isinstance(value, Text) else _text(value) for value in row))
    return table


def _age(since: float) -> str:
    seconds = max(time.time() - since, 0)
    size, unit = next((pair for pair in ((86_400, "d"), (3_600, "h"), (60, "m")) if seconds >= pair[0]), (1, "s"))
    return f"{seconds // size:.0f}{unit}"


def _main_metrics(runs: Sequence[Facts]) -> list[str]:
    counts = Counter(name for run in runs for name in run["metrics"] if name.startswith(_RESULTS) or "/" not in name)

    def rank(name: str) -> tuple[int, ...]:
        bare = name.split("/", 1)[-1].lower()
        usual = any(word in bare for word in ("loss", "acc", "f1", "auc", "map", "error", "reward"))
        return (
            bare != "loss" or name.startswith("test/"),
            not usual,
            not name.startswith("val/"),
            -counts[name],
            len(name),
        )

    bests = {name.removeprefix("best/") for run in runs for name in run["metrics"] if name.startswith("best/")}
    shown = [f"best/{name}" for name in sorted(sorted(bests), key=rank)[:_MAX_BESTS]]
    return shown + sorted(sorted(counts.keys() - {"epoch", "train/lr"}, key=rank)[:_MAX_METRICS])


def _differing(runs: Sequence[Facts]) -> list[str]:
    """Those that two runs both have and disagree on, the user's own names first; then those that only some have."""
    names = dict.fromkeys(name for run in runs for name in run["hparams"])
    values = {name: {repr(run["hparams"][name]) for run in runs if name in run["hparams"]} for name in names}
    differing = [name for name in names if len(values[name]) > 1 or any(name not in run["hparams"] for run in runs)]
    return sorted(differing, key=lambda name: (len(values[name]) < 2, "." in name))


def print_runs(runs: Sequence[Facts], root: Path) -> None:
    """A row for each run, with as many results and differing hyperparameters as the terminal has room for."""
    console = _console()
    if not runs:
        console.print(_text(f"There are no runs in {root}."))
        return
    differing = _differing(runs)
    projects = len({run["project"] for run in runs}) > 1
    first = [
        _Column("run", [_text(f"{run['project']}/" * projects + run["name"], 60) for run in runs]),
        _Column("status", [_state(run["status"]) for run in runs]),
        _Column("steps", [Text(f"{run['steps']:,}") for run in runs]),
        _Column("age", [Text(_age(run["created"])) for run in runs]),
    ]
    if any(run["group"] for run in runs):
        first.append(_Column("group", [_text(run["group"], 24) for run in runs]))
    if any(run["parent"] for run in runs):
        names = {run["id"]: run["name"] for run in runs}
        first.append(_Column("parent", [_text(_parent(run["parent"], names), 40) for run in runs]))
    optional = [_Column(name, [_text(run["metrics"].get(name)) for run in runs]) for name in _main_metrics(runs)]
    for name in differing[:_MAX_HPARAMS]:
        optional.append(_Column(name, [_text(str(run["hparams"].get(name, "")), 24) for run in runs]))
    last = []
    if any(run["unsent"] for run in runs):
        last.append(_Column("unsent", [Text(for_stdout(",".join(run["unsent"])), "yellow") for run in runs]))
    room = console.width + _GAP - sum(column.width for column in (*first, *last))
    columns = [*first, *_fitting(optional, room), *last]
    headers = [column.header for column in columns]
    console.print(_table(headers, zip(*(column.cells for column in columns), strict=True), whole=len(headers)))
    if hidden := [name for name in differing if name not in headers]:
        console.print(_text(f"Also differing: {', '.join(hidden)}"), style="dim")


def _parent(parent: Facts | None, names: Mapping[str, str]) -> str | None:
    return None if parent is None else f"{names.get(parent['id'], parent['id'])}@{parent['step']}"


def _attempts(attempts: Sequence[Facts]) -> list[Sequence[object]]:
    return [
        (
            number,
            _state(one["status"]),
            " to ".join(f"{step:,}" for step in dict.fromkeys((one["first_step"], one["last_step"]))),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(one["start_time"])),
            one["host"],
            one["command"],
        )
        for number, one in enumerate(attempts, 1)
    ]


def _fitting(columns: Iterable[_Column], room: int) -> Iterator[_Column]:
    for column in columns:
        if column.width <= room:
            room -= column.width
            yield column


def _curve(values: Sequence[float], length: int, bars: str) -> str:
    values = (
        [values[len(values) * i // length] for i in range(length - 1)] + [values[-1]]
        if len(values) > length
        else values
    )
    finite = [value for value in values if math.isfinite(value)]
    low = min(finite, default=0)
    high = max(finite, default=0)
    shares = ((value / 2 - low / 2) / (high / 2 - low / 2) if high > low else 0.5 for value in values)
    return "".join(
        bars[round(share * 7)] if math.isfinite(value) else "!" for share, value in zip(shares, values, strict=True)
    )


def _details(run: Facts, console: Console) -> Group:
    steps = f"{run['steps']:,}" + (f" of {run['total_steps']:,}" if run["total_steps"] else "")
    head = f"  steps: {steps}, epochs: {run['epochs']:,}, last written {_age(run['updated'])} ago"
    parts: list[RenderableType] = [
        Text.assemble((for_stdout(run["name"]), "bold"), "  ", _state(run["status"]), head),
        _text(run["dir"], 2_000),
    ]
    if run["parent"]:
        parts.append(_text(f"parent: {run['parent']['id']} at step {run['parent']['step']:,}"))
    if run["group"]:
        parts.append(_text(f"group: {run['group']}"))
    bars = _BARS if _can_print(_BARS) else "_.,-~=*#"
    length = max(min(console.width - 38 - max(map(len, run["series"]), default=0), 40), 10)
    series = [
        (name, one["last"], one["min"], one["max"], _curve(one["curve"], length, bars))
        for name, one in run["series"].items()
    ]
    backends = [
        (
            one["type"],
            _state(one["state"]),
            (one["link"] or "") + f" ({one['set_aside']:,} refused)" * bool(one["set_aside"]),
        )
        for one in run["backends"]
    ]
    for headers, rows in (
        (("attempt", "status", "steps", "started", "host", "command"), _attempts(run["attempts"])),
        (("hyperparameter", "value"), [(name, _text(str(value))) for name, value in run["hparams"].items()]),
        (("media", "kind", "count"), [(name, one["kind"], one["count"]) for name, one in run["media"].items()]),
        (("series", "last", "lowest", "highest", ""), series),
        (("backend", "state", "link"), backends),
    ):
        parts += ["", _table(headers, rows)] if rows else []
    if run["lost"]:
        parts += ["", f"{run['lost']:,} values could not be written, and are lost."]
    if run["unsent"]:
        parts += ["", _text(f"To send what is unsent, run: unilog sync {shlex.quote(run['dir'])}", 2_000)]
    return Group(*parts)


@contextmanager
def screen(live: bool) -> Iterator[Callable[[Facts], None]]:
    """Gives a function that draws one run. With `live`, each drawing replaces the one before."""
    console = _console()
    if not (live and console.is_terminal):
        yield lambda run: console.print(_details(run, console))
        return
    with Live(console=console, auto_refresh=False) as display:

        def draw(run: Facts) -> None:
            following = run["status"] == "running"  # the curves must fit the screen
            display.update(_details({**run, "hparams": {}, "media": {}} if following else run, console), refresh=True)

        yield draw
