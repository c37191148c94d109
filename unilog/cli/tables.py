"""Draws one run in the terminal, for `show`."""

from __future__ import annotations

import math
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.text import Text

from unilog.cli import terminal
from unilog.cli.facts import Facts
from unilog.util.text import for_stdout

_BARS = "▁▂▃▄▅▆▇█"
_INCIDENTS = 5
_SHOWN_ELSEWHERE = ("command", "group", "parent", "parent_step")


def _attempts(attempts: Sequence[Facts]) -> list[Sequence[object]]:
    return [
        (
            number,
            terminal.state(one["status"]),
            " to ".join(f"{step:,}" for step in dict.fromkeys((one["first_step"], one["last_step"]))),
            time.strftime("%Y-%m-%d %H:%M", time.localtime(one["start_time"])),
            one["host"],
            one["command"],
        )
        for number, one in enumerate(attempts, 1)
    ]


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


def _details(run: Facts, console: Console, values_only: bool) -> Group:
    steps = f"{run['steps']:,}" + (f" of {run['total_steps']:,}" if run["total_steps"] else "")
    head = (
        f"  steps: {steps}, epochs: {run['epochs']:,}, last written {terminal.span(time.time() - run['updated'])} ago"
    )
    parts: list[RenderableType] = [
        Text.assemble((for_stdout(run["name"]), "bold"), "  ", terminal.state(run["status"]), head),
        terminal.text(run["dir"], 2_000),
    ]
    if run["parent"]:
        parts.append(terminal.text(f"parent: {run['parent']['id']} at step {run['parent']['step']:,}"))
    if run["group"]:
        parts.append(terminal.text(f"group: {run['group']}"))
    bars = _BARS if terminal.can_print(_BARS) else "_.,-~=*#"
    length = max(min(console.width - 38 - max(map(len, run["series"]), default=0), 40), 10)
    series = [
        (name, one["last"], one["min"], one["max"], _curve(one["curve"], length, bars))
        for name, one in run["series"].items()
    ]
    backends = [
        (
            one["type"],
            terminal.state(one["state"]),
            (one["link"] or "") + f" ({one['set_aside']:,} refused)" * bool(one["set_aside"]),
        )
        for one in run["backends"]
    ]
    tags = [(name, value) for name, value in run["tags"].items() if name not in _SHOWN_ELSEWHERE]
    hparams = [(name, terminal.text(str(value))) for name, value in run["hparams"].items()]
    if not values_only:
        parts += terminal.section(
            ("attempt", "status", "steps", "started", "host", "command"), _attempts(run["attempts"])
        )
        parts += terminal.section(("tag", "value"), tags)
        parts += terminal.section(("hyperparameter", "value"), hparams)
    media = [(name, one["kind"], one["count"]) for name, one in run["media"].items()]
    parts += terminal.section(("media", "kind", "count"), media)
    parts += terminal.section(("series", "last", "lowest", "highest", ""), series)
    if incidents := run["incidents"]:
        parts += ["", *(Text(terminal.plain(one["text"], 500), "yellow") for one in incidents[-_INCIDENTS:])]
        count = f"{len(incidents):,} incident{'s' * (len(incidents) > 1)}"
        parts.append(terminal.text(f"{count}. For the causes, run: unilog why {shlex.quote(run['id'])}", 2_000))
    if not values_only:
        parts += terminal.section(("backend", "state", "link"), backends)
    if run["lost"]:
        parts += ["", f"{run['lost']:,} values could not be written, and are lost."]
    if run["unsent"]:
        parts += ["", terminal.text(f"To send what is unsent, run: {run['sync_command']}", 2_000)]
    return Group(*parts)


@contextmanager
def screen(live: bool, values_only: bool) -> Iterator[Callable[[Facts], None]]:
    """Gives a function that draws one run. With `live`, each drawing replaces the one before."""
    console = terminal.console()
    if not (live and console.is_terminal):
        yield lambda run: console.print(_details(run, console, values_only))
        return
    with Live(console=console, auto_refresh=False) as display:

        def draw(run: Facts) -> None:
            if run["status"] == "running" and not values_only:  # the curves must fit the screen
                run = {**run, "tags": {}, "hparams": {}, "media": {}}
            display.update(_details(run, console, values_only), refresh=True)

        yield draw
