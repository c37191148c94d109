"""Turns notes into the journal's lines. These stand apart from the training: no window, step or status knows them."""

from __future__ import annotations

import math
import socket
from collections.abc import Iterable

from unilog.journal import lines, media
from unilog.journal.calls import Alert, Document, IncidentNote, Note, Sample
from unilog.journal.entries import Entry
from unilog.journal.lines import BESIDE, Moment
from unilog.journal.names import INCIDENTS
from unilog.journal.writer import Writer
from unilog.loggables import File, Table, Text, Value
from unilog.util import limits
from unilog.util.alerts import ALERTS
from unilog.util.notices import Notices
from unilog.writing.hosts import Hosts

_REMEMBERED = 1_000


class NoteLines:
    def __init__(self, writer: Writer, notices: Notices) -> None:
        self._writer = writer
        self._notices = notices
        self._declared = set(writer.summary.series)
        self._hosts = Hosts(socket.gethostname())
        self._nonfinite_at: int | None = None
        self._first_ranks: dict[tuple[str, int], int] = {}  # that raised each text on each step

    def of(self, note: Note) -> list[Entry]:
        if isinstance(note, Sample):
            return self._numbers(note, self._hosts.add(note))
        if isinstance(note, Document):
            return self._file(note, note.name, note.file_name, note.text, at=0)  # no rewind takes it back
        if isinstance(note, IncidentNote):
            return self._incident(note)
        return self._alert(note) if isinstance(note, Alert) else []

    def of_nonfinite(self, alert: Alert) -> list[Entry]:
        """The alert for a loss that is not finite. An incident on its step then adds none."""
        self._nonfinite_at = alert.step
        return self._alert(alert)

    def _incident(self, note: IncidentNote) -> list[Entry]:
        incident = note.incident
        found: list[Entry] = [lines.incident(Moment(note.step, note.epoch, note.time), incident)]
        found += self._value(note, INCIDENTS, Table(incident.rows(), ("what", "value", "usual")), note.step)
        text = f"{incident.headline()} `unilog why {self._writer.folder.name}` says more."
        self._notices.warn(("incident", note.step), text)
        is_told = note.step == self._nonfinite_at and not math.isfinite(incident.value)
        return found if is_told else found + self._alert(Alert(note.step, note.epoch, note.time, text))

    def _alert(self, alert: Alert) -> list[Entry]:
        found: list[Entry] = []
        if alert.stacks and (not self._is_echo(alert, alert.stacks) or alert.rank == 0):
            name = "stacks" if alert.rank == 0 else f"rank{alert.rank}/stacks"
            found += self._file(alert, name, "stacks.txt", alert.stacks, alert.step)
        if alert.text and not self._is_echo(alert, alert.text):
            found += self._value(alert, ALERTS, Text(alert.text), alert.step)
            self._notices.alerts.post(alert.text)
        return found

    def _is_echo(self, alert: Alert, text: str) -> bool:
        """Whether another rank has said the same, as all do that run the same code."""
        if len(self._first_ranks) > _REMEMBERED:
            self._first_ranks.clear()
        return self._first_ranks.setdefault((text, alert.step), alert.rank) != alert.rank

    def _numbers(self, note: Note, values: dict[str, float]) -> list[Entry]:
        if len(self._declared) > limits.SERIES // 2 and not self._declared.issuperset(values):
            self._notices.warn("hosts", "The run has too many series, so further system metrics are left out.")
            values = {name: value for name, value in values.items() if name in self._declared}
        line = lines.scalars(Moment(note.step, note.epoch, note.time), values)
        lines.put_off_axis(line, note.step, BESIDE)
        return [*self._declare(values), line] if values else []

    def _file(self, note: Note, name: str, file_name: str, text: str, at: int) -> list[Entry]:
        try:
            return self._value(note, name, File(text.encode(errors="replace"), file_name), at)
        except OSError as error:
            self._writer.fail(error, 1)
            return []

    def _value(self, note: Note, name: str, value: Value, at: int) -> list[Entry]:
        line = lines.media(Moment(note.step, note.epoch, note.time), name, media.store(self._writer.folder, value))
        lines.put_off_axis(line, at, BESIDE)
        return [*self._declare([name]), line]

    def _declare(self, names: Iterable[str]) -> list[Entry]:
        new = [name for name in names if name not in self._declared and name not in self._writer.summary.series]
        self._declared.update(new)
        return [lines.point_series(name) for name in new]
