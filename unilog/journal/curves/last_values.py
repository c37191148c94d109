"""The end of each curve, for tables of runs."""

from __future__ import annotations

import pickle
from dataclasses import dataclass, field
from pathlib import Path

from unilog.journal import lines
from unilog.journal.curves.accumulator import Accumulator
from unilog.journal.curves.assembler import Receiver, StepAssembler
from unilog.journal.curves.replay import Replay
from unilog.journal.entries import Entry
from unilog.journal.lines import Moment
from unilog.journal.rewinds import Rewind


@dataclass
class LastValues(Receiver):
    """A fold that keeps each series' latest point on its furthest step. What is recorded beside has none."""

    assembler: StepAssembler = field(default_factory=StepAssembler)
    values: dict[str, float] = field(default_factory=dict)
    steps: dict[str, int] = field(default_factory=dict)
    newest: dict[str, float] = field(default_factory=dict)
    """The points that came last. They are not in `values` yet, since the next step usually has the same series."""
    newest_step: int = 0

    def feed(self, line: Entry) -> None:
        self.assembler.feed(line, self)

    def pass_over(self, line: Entry, step: int) -> None:
        self.assembler.pass_over(line, self)

    def add_training(self, moment: Moment, values: Accumulator, on_axis: bool) -> None:
        self.add_points(moment, values.peek(self.assembler.table.reducers))

    def add_given(self, moment: Moment, values: dict[str, float]) -> None:
        self.add_points(moment, values)

    def add_points(self, moment: Moment, values: dict[str, float]) -> None:
        if moment.step < self.newest_step or not self.newest.keys() <= values.keys():
            self._keep_newest()
        self.newest = values
        self.newest_step = moment.step

    def _keep_newest(self) -> None:
        for name, value in self.newest.items():
            if self.steps.get(name, self.newest_step) <= self.newest_step:
                self.values[name] = value
                self.steps[name] = self.newest_step

    def result(self) -> dict[str, float]:
        """Each series' last value, if the run ended here."""
        ended: LastValues = pickle.loads(pickle.dumps(self))  # many times faster than deepcopy
        ended.feed(lines.end(Moment(0, 0, 0.0)))
        ended.add_points(Moment(0, 0, 0.0), {})
        return ended.values


def replay_last_values(folder: Path, rewinds: list[Rewind], limit: int) -> Replay[LastValues]:
    """A replay that stands at the last mark up to the offset `limit`."""
    replay = Replay(folder, LastValues(), rewinds, marks="last")
    replay.skip_towards(limit)
    return replay
