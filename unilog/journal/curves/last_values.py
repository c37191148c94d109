"""The end of each curve, for tables of runs."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from unilog.journal import lines
from unilog.journal.blocks import Block
from unilog.journal.curves.accumulator import Accumulator
from unilog.journal.curves.assembler import Receiver, StepAssembler
from unilog.journal.curves.replay import Replay
from unilog.journal.entries import Carried, Entry, Series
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

    def feed_block(self, block: Block) -> bool:
        return self.assembler.feed_block(block, self)

    def compact(self) -> None:
        self.assembler.compact()

    def add_block(self, block: Block) -> None:
        self.add_points(block.moment(-1), block.row(-1))

    def add_training(self, moment: Moment, values: Accumulator, on_axis: bool) -> None:
        self.add_points(moment, values.result(self.assembler.table.reducers))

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

    def ended(self) -> LastValues:
        """A copy whose `values` are all there, as if the run ended here."""
        self.compact()
        ended: LastValues = pickle.loads(pickle.dumps(self))  # many times faster than deepcopy
        ended.feed(lines.end(Moment(0, 0, 0.0)))
        ended.add_points(Moment(0, 0, 0.0), {})
        return ended

    def carried(self, series: list[Series], declared: Mapping[str, Series]) -> Carried:
        """`series` are those of totals and of best values, among all that are `declared`."""
        bests = self.assembler.bests
        followed = [declared[name] for name in bests.series if name in declared and declared[name] not in series]
        known = {name: bests.extremes[name] for name in bests.series if name in bests.extremes}
        extremes = {name: (one.lowest, one.highest) for name, one in known.items() if one.lowest <= one.highest}
        totals = {name: total.so_far for name, total in self.assembler.totals.items()}
        return {"series": [*followed, *series], "totals": totals, "extremes": extremes}


def replay_last_values(folder: Path, rewinds: list[Rewind], limit: int) -> Replay[LastValues]:
    """A replay that stands at the last mark up to the offset `limit`."""
    replay = Replay(folder, LastValues(), rewinds, marks="last")
    replay.skip_towards(limit)
    return replay
