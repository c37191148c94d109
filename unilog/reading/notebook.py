"""Runs as HTML for a notebook: small charts in SVG, and a table. It needs no library and no script."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from unilog.journal.names import BEST, EPOCH, is_bookkeeping
from unilog.reading.thinning import Floats, thin

if TYPE_CHECKING:
    from unilog.reading.history import History

_CHARTS = 12
_POINTS = 400
_WIDTH, _HEIGHT = 320, 170
_LEFT, _TOP, _RIGHT, _BOTTOM = 52, 8, 310, 148
_COLOURS = {"train": "#2f6fde", "train_epoch": "#16b1c4", "val": "#f08a24", "test": "#25a05a"}


def results_of(names: Iterable[str]) -> list[str]:
    """The series that a person looks at first."""
    found = [name for name in names if not is_bookkeeping(name) and not name.startswith(BEST) and name != EPOCH]
    return sorted(found, key=lambda name: (_metric(name).lower() != "loss", _metric(name), name))


def _metric(name: str) -> str:
    phase, _, rest = name.partition("/")
    return rest if phase in _COLOURS and rest else name


def curves(history: History, names: Sequence[str]) -> str:
    """A chart for each metric, with its phases together."""
    metrics: dict[str, list[str]] = {}
    for name in names:
        metrics.setdefault(_metric(name), []).append(name)
    charts = "".join(_chart(history, series) for series in list(metrics.values())[:_CHARTS])
    more = f", with {_CHARTS} of {len(metrics):,} charts" if len(metrics) > _CHARTS else ""
    heading = f"<b>{escape(history.name)}</b>: {history.status} at step {history.step:,}{more}"
    return f'<div>{heading}</div><div style="display:flex;flex-wrap:wrap;gap:12px">{charts}</div>'


def _chart(history: History, names: Sequence[str]) -> str:
    lines = {}
    for name in names:
        values = history.contents.curves()[name].values
        kept = thin(values, _POINTS)
        lines[name] = (history.contents.positions(name, None)[kept].astype(float), values[kept])
    across, up = (_extent(np.concatenate([line[axis] for line in lines.values()])) for axis in (0, 1))
    key, paths = [], []
    for name, (x, y) in lines.items():
        colour = _COLOURS.get(name.partition("/")[0], _COLOURS["train"])
        key.append(f'<span style="color:{colour}">{escape(name)} {y[-1]:.4g}</span>')
        path = _path(np.interp(x, across, (_LEFT, _RIGHT)), np.interp(y, up, (_BOTTOM, _TOP)), np.isfinite(y))
        width = 1.5 if len(y) > 1 else 6
        paths.append(f'<path d="{path}" fill="none" stroke="{colour}" stroke-width="{width}" stroke-linecap="round"/>')
    labels = [
        (_LEFT - 5, _TOP + 6, "end", f"{up[1]:.3g}"), (_LEFT - 5, _BOTTOM, "end", f"{up[0]:.3g}"),
        (_LEFT, _HEIGHT - 7, "start", f"{across[0]:,.9g}"), (_RIGHT, _HEIGHT - 7, "end", f"{across[1]:,.9g}"),
    ]  # fmt: skip
    texts = "".join(f'<text x="{x}" y="{y}" text-anchor="{anchor}">{text}</text>' for x, y, anchor, text in labels)
    frame = f'<path d="M{_LEFT} {_TOP}V{_BOTTOM}H{_RIGHT}" fill="none" stroke="gray"/>'
    svg = f'<svg width="{_WIDTH}" height="{_HEIGHT}" font-size="10" fill="gray">{frame}{texts}{"".join(paths)}</svg>'
    return f'<div style="width:{_WIDTH}px;overflow-wrap:anywhere"><div>{" · ".join(key)}</div>{svg}</div>'


def _extent(values: Floats) -> tuple[float, float]:
    finite = values[np.isfinite(values)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 1.0)
    return (low, high) if low < high else (low - (abs(low) / 10 or 1), high + (abs(high) / 10 or 1))


def _path(x: Floats, y: Floats, is_finite: Iterable[bool]) -> str:
    """With a gap at each value that is not finite."""
    parts, is_drawing = [], False
    for across, up, is_point in zip(x.tolist(), y.tolist(), is_finite, strict=True):
        if is_point:
            parts.append(f"L{across:.1f} {up:.1f}" if is_drawing else f"M{across:.1f} {up:.1f}h0")
        is_drawing = is_point
    return "".join(parts)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]], caption: str) -> str:
    head = "".join(f"<th>{escape(header)}</th>" for header in headers)
    body = "".join(f"<tr>{''.join(f'<td>{_cell(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table><p>{escape(caption)}</p>"


def _cell(value: object) -> str:
    return "" if value is None else f"{value:.4g}" if isinstance(value, float) else escape(str(value)[:80])
