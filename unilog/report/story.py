"""What has happened to a run: its parent, attempts, rewinds and incidents."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from unilog.journal.summary import Summary
from unilog.reading.history import History
from unilog.report.data import Happening
from unilog.util.text import encodable

_MOST = 50  # of a run's, the latest


def story_of(history: History, histories: Sequence[History], labels: Sequence[str], x: str | None) -> list[Happening]:
    """In the order in which it happened, with the incidents last. Each lies on the axis `x`."""
    found = [*_parent(history, histories, labels), *_returns(history), *_incidents(history)][-_MOST:]
    places = history.contents.on_axis([one.step for one in found], x)
    return [Happening(one.kind, one.step, one.text, place) for one, place in zip(found, places.tolist(), strict=True)]


def parent_among(history: History, histories: Sequence[History]) -> int | None:
    """The number of the run that this one was made from. Of several with its id, that of the same project."""
    others = [number for number, other in enumerate(histories) if history.parent and other.id == history.parent[0]]
    others = [number for number in others if histories[number] is not history]
    return max(others, key=lambda number: histories[number].dir.parent == history.dir.parent, default=None)


def _parent(history: History, histories: Sequence[History], labels: Sequence[str]) -> Iterator[Happening]:
    if history.parent is not None:
        number = parent_among(history, histories)
        name = encodable(history.parent[0]) if number is None else labels[number]
        yield Happening("fork", history.parent[1], f"Forked from {name} at step {history.parent[1]:,}.")


def _returns(history: History) -> Iterator[Happening]:
    summary = history.contents.summary
    for number, attempt in enumerate(history.attempts):
        rewinds = list(_rewinds_in(summary, number))
        trained = summary.attempts[number].first_step is not None
        if number and trained:
            earlier = history.attempts[number - 1]
            step = rewinds.pop(0) if rewinds else max(min(attempt.first_step - 1, earlier.last_step), 0)
            ended = "was killed" if earlier.status == "killed" else earlier.status
            moved = f", on {encodable(attempt.host)}" * (attempt.host != earlier.host)
            text = (
                f"Attempt {number} {ended} at step {earlier.last_step:,}. The next resumed from step {step:,}{moved}."
            )
            yield Happening("resume", step, text)
        for step in rewinds:
            yield Happening("rewind", step, f"Went back to step {step:,}.")


def _rewinds_in(summary: Summary, attempt: int) -> Iterator[int]:
    """The steps that an attempt has gone back to. One going back may take several lines."""
    offsets = [*(one.offset for one in summary.attempts), summary.offset]
    own = [one for one in summary.rewinds if offsets[attempt] <= one.offset < offsets[attempt + 1] and not one.names]
    yield from sorted({max(one.first_step - 1, 0) for one in own if one.again})[:1]
    yield from (one.step for one in own if not one.again)


def _incidents(history: History) -> Iterator[Happening]:
    for incident in history.incidents[-_MOST:]:
        yield Happening("incident", incident.step, encodable(incident.headline()))
