"""A run's hyperparameters, kept for whichever run it turns out to be."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

from unilog.journal.calls import HParamsChange
from unilog.loggables.hparams import Leaf
from unilog.recording.recorder import Recorder


@dataclass
class KeptHParams:
    given: dict[str, Leaf] = field(default_factory=dict)
    found: dict[str, Leaf] = field(default_factory=dict)
    """Those that were collected unasked."""

    def add(self, values: dict[str, Leaf], auto: bool) -> None:
        (self.found if auto else self.given).update(values)

    def record_all(self, recorder: Recorder) -> None:
        record(recorder, self.given, auto=False)
        record(recorder, self.found, auto=True)


def record(recorder: Recorder, values: dict[str, Leaf], auto: bool) -> None:
    if values:
        recorder.event(functools.partial(HParamsChange, values=dict(values), auto=auto))
