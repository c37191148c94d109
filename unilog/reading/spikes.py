"""Finds spikes in a run's stored curves, and what was unusual just before one."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from unilog.journal.curves.spikes import losses_among, spikes_in
from unilog.journal.incidents import Incident
from unilog.journal.names import is_bookkeeping
from unilog.reading.history import History

_BEFORE = 20  # points of a series, up to an incident's step, in which something may have led to it
_CONTEXT = 300  # points before those, which show what is usual
_MOST_SERIES = 500
_CHANGED_RATE = 2.0


@dataclass(frozen=True)
class Sign:
    """A series that left its `usual` range on an incident's step, or shortly before."""

    step: int
    series: str
    value: float
    usual: float


def find(history: History) -> list[Incident]:
    """The spikes of the training losses, with what the curves and the kept checkpoints tell of each."""
    curves = history.contents.curves()
    saved = [step for name in history.names if name.startswith("checkpoints/") for step, _ in history.media(name)]
    found: dict[int, Incident] = {}
    for name in watched(history):
        steps, values = history.array(name)
        by_rank = {int(one[4 : one.index("/")]): curves[one] for one in curves if _is_share_of(one, name)}
        for index, usual in spikes_in(name, values.tolist()):
            step = int(steps[index])
            ranks = {rank: float(own) for rank, one in by_rank.items() for own in one.values[one.steps == step]}
            checkpoint = max((one for one in saved if one < step), default=None)
            incident = Incident(step, name, float(values[index]), usual, ranks, checkpoint=checkpoint)
            found.setdefault(step, incident.with_odd_rank())
    return [found[step] for step in sorted(found)]


def watched(history: History) -> list[str]:
    names = [name for name in history.contents.curves() if not is_bookkeeping(name)]
    return losses_among(name for name in names if name.startswith("train/")) or losses_among(names)


def _is_share_of(name: str, whole: str) -> bool:
    rank, _, rest = name.partition("/")
    return rest == whole and rank.startswith("rank") and rank[4:].isdecimal()


def signs_of(history: History, incident: Incident) -> list[Sign]:
    """The earliest come first."""
    names = [name for name in history.contents.curves() if name.startswith(("train/", "gradients/"))]
    signs = [sign for name in names[:_MOST_SERIES] if name != incident.series for sign in _in(history, name, incident)]
    if incident.series != "gradients/global_norm":
        norms = [(step, norm) for step, _, norm in incident.before if norm is not None]
        usual = float(np.median([norm for _, norm in norms[: len(norms) // 2 + 1]])) if norms else 0
        signs += [Sign(step, "the gradient norm", norm, usual) for step, norm in norms if norm > 5 * usual > 0][:1]
    return sorted(signs, key=lambda sign: sign.step)


def _in(history: History, name: str, incident: Incident) -> Iterator[Sign]:
    steps, values = history.array(name)
    end = int(np.searchsorted(steps, incident.step, "right"))
    window = slice(max(end - _BEFORE - _CONTEXT, 0), end)
    steps, values = steps[window], values[window]
    recent = max(len(steps) - _BEFORE, 1)
    if not len(steps) or incident.step - steps[-1] > _BEFORE:
        return
    if name.split("/")[1] == "lr":  # a schedule has no noise, so each of its bends would count
        rises = np.flatnonzero((values[recent:] > _CHANGED_RATE * values[recent - 1 : -1]) & (steps[recent:] > _BEFORE))
        found = [(recent + int(index), float(values[recent + index - 1])) for index in rises]
    else:
        found = [(index, usual) for index, usual in spikes_in(name, values.tolist()) if index >= recent]
    for index, usual in found[:1]:
        yield Sign(int(steps[index]), name, float(values[index]), usual)
