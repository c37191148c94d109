"""Joins the page's own files, Plotly and the runs' data into one HTML document."""

from __future__ import annotations

import base64
import hashlib
import html
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from string import Template

from pydantic import TypeAdapter

from unilog.reading.history import History
from unilog.report.data import Report
from unilog.report.gather import Choices, Gatherer
from unilog.report.pools import Pools, embedded

_SCRIPTS = ("basics", "data", "runs", "filter", "table", "charts", "curves", "histograms", "frames", "sections", "main")
_SPARE = 0.98  # of the room, since sizes are estimates and a second try takes as long


@dataclass(frozen=True)
class Document:
    html: bytes
    notes: list[str]
    """What is not in it."""


def document_of(histories: Sequence[History], choices: Choices, size: float) -> Document:
    """A report on `histories` of at most `size` bytes."""
    scripts = [_plotly(), "\n".join(_own_file(f"{name}.js") for name in _SCRIPTS)]
    gatherer = Gatherer(histories, choices)
    room = _SPARE * (size - len(_html(gatherer.outline, Pools(), scripts)))
    while room > 0:
        report, pools = gatherer.fill(room)
        page = _html(report, pools, scripts)
        if len(page) <= size:
            return Document(page, report.notes)
        room -= max(len(page) - size, room / 10)
        gatherer = Gatherer(histories, choices)
    raise ValueError(
        f"Plotly, the table and the names do not fit in {size / 1e6:g} MB. Raise --max-mb, or choose with --metric."
    )


def _plotly() -> str:
    try:
        from plotly.offline import get_plotlyjs
    except ImportError:
        raise ImportError('unilog report needs Plotly. Run: pip install "unilog-ml[report]"') from None
    return str(get_plotlyjs())


def _own_file(name: str) -> str:
    return (files("unilog.report") / "page" / name).read_text("utf-8")


def _html(report: Report, pools: Pools, scripts: Sequence[str]) -> bytes:
    """Users' text is only in the title and the JSON. No script runs but `scripts`, which the policy names by hash."""
    hashes = (base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() for script in scripts)
    page = Template(_own_file("report.html")).substitute(
        pools.as_text(),
        title=html.escape(report.title),
        allowed=" ".join(f"'sha256-{digest}'" for digest in hashes),
        style=_own_file("report.css"),
        report=embedded(TypeAdapter(Report).dump_json(report, exclude_defaults=True)).decode(),
        plotly=scripts[0],
        script=scripts[1],
    )
    return page.encode()
