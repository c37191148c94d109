"""Keeps a framework's checkpoints as artifacts: all of them, the last or the best."""

from __future__ import annotations

import functools
import math
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from unilog.journal import artifacts
from unilog.journal.artifacts import Finder, Logged, Score
from unilog.journal.calls import PassEnd, Scope
from unilog.journal.names import split_key
from unilog.journal.rewinds import Rewinds
from unilog.journal.summary import Summary
from unilog.loggables import Artifact
from unilog.run.lifecycle import Lifecycle

Which = Literal["best", "last", "all"]
Location = str | os.PathLike[str]
Verdict = bool | Score | None
"""Whether a checkpoint is the framework's best so far, or else its score. With None, the run's own values judge."""

_CHOICES: tuple[Which, ...] = ("best", "last", "all")
_SCOPE = Scope(None, "point", shared=True, explicit=True, on_axis=True)
_USUAL_MONITOR = "val/loss"


def which_of(given: object) -> Which | None:
    if given is None or given is False:
        return None
    for choice in _CHOICES:
        if str(given).strip().lower() == choice:
            return choice
    raise ValueError(f"checkpoints is 'best', 'last', 'all' or None, not {given!r}.")


def score_of(key: str, value: float, lower_is_better: bool) -> Score:
    """A checkpoint's score, for a framework that monitors `key`."""
    return Score(str(split_key("train", key)), value if lower_is_better else -value)


@dataclass(frozen=True)
class _Choice:
    """A checkpoint that is to be kept."""

    series: str
    step: int
    score: Score | None = None


class Checkpoints:
    """Chooses and copies the checkpoints to keep. Adapters call it on every rank, through `Driver.checkpoints`."""

    def __init__(self, life: Lifecycle, which: Which) -> None:
        self._life = life
        self._which = which
        self._series = f"checkpoints/{which}"
        self._latest: _Choice | None = None
        self._has_saved = False
        self._finder: Finder | None = None
        self._logged: list[Logged] = []
        self._lock = threading.Lock()  # over these two, since a framework may save on a thread of its own

    def begin(self, resumed: Location | None, verdict: Verdict, earlier: Callable[[int], Location | None]) -> None:
        """Training begins, perhaps from the checkpoint `resumed`. `earlier` may know the trainer's file for a step.

        A kill may have come before `resumed` was copied, and a rewind may have made a replaced one the latest again.
        """
        if not self._writes_run():
            return
        step = self._life.place().step
        standing = self._standing()
        self._latest = None
        if standing is not None:
            self._latest = _Choice(self._series, standing.line["step"], standing.copy.score)
        if resumed is not None and (standing is None or standing.line["step"] < step):
            choice = self._choose(step, verdict)
            if choice is not None and choice.series == self._series:
                self._keep(resumed, choice)
                return
        if standing is not None and standing.copy.is_replaced(self._life.folder):
            its_step = standing.line["step"]
            source = resumed if its_step == step and resumed is not None else earlier(its_step)
            self._restore(source, _Choice(self._series, its_step, standing.copy.score))
        self._remove_replaced()

    def _restore(self, source: Location | None, choice: _Choice) -> None:
        if source is not None and os.path.exists(source):
            self._keep(source, choice)
            return
        self._life.notices.warn(
            ("replaced", choice.step),
            f"The checkpoint of step {choice.step:,} is the {self._which} again, but a later one had replaced it, and "
            f"the trainer no longer has it. {self._series!r} is empty until the next is kept.",
        )

    def saved(
        self, path: Location, verdict: Verdict, later: Callable[[Callable[[], None]], object] | None = None,
        step: int | None = None,
    ) -> None:  # fmt: skip
        """All ranks have written a checkpoint, or they are at it and `later` calls back once it is whole."""
        self._has_saved = True
        if not self._writes_run():
            return
        choice = self._choose(self._life.recorder.clock.current if step is None else step, verdict)
        if choice is None:
            return
        if later is None:
            self._keep(path, choice)
        else:
            later(functools.partial(self._keep, path, choice))

    def end(self) -> None:
        """Training has come to its end."""
        if not self._has_saved and self._latest is None and self._life.has_sink:
            message = (
                f"checkpoints={self._which!r} kept nothing, since the framework saved no checkpoint. "
                "Give it a ModelCheckpoint, or in Hugging Face a save_strategy."
            )
            self._life.notices.warn("no checkpoint", message)

    def _writes_run(self) -> bool:
        """Whether this process writes the run. It first waits until every rank's values are in the journal."""
        if not self._life.is_open or self._life.is_guest:
            return False
        self._life.secure()
        return self._life.has_sink

    def _choose(self, step: int, verdict: Verdict) -> _Choice | None:
        choice: _Choice | None
        if self._which != "best":
            choice = _Choice(self._series, step)
        elif isinstance(verdict, bool):
            choice = _Choice(self._series, step) if verdict else None
        else:
            choice = self._judge(step, verdict)
        if choice is None or choice == self._latest:  # such as last.ckpt, beside a file of the same step
            return None
        self._latest = choice
        return choice

    def _judge(self, step: int, score: Score | None) -> _Choice | None:
        if score is None:
            summary = Summary.load(self._life.folder)
            monitor = _monitor(summary)
            if monitor is None:
                message = (
                    f"Nothing says which checkpoint is best at step {step:,}, so it is kept as 'checkpoints/last'. "
                    "Give best=, as in best={'val/acc': 'max'}, and evaluate on the steps that are saved."
                )
                self._life.notices.warn("no monitor", message)
                return _Choice("checkpoints/last", step)
            if summary.reach.run_steps.get(monitor.series) != step:
                message = f"The checkpoint of step {step:,} has no {monitor.series!r}, so it cannot be the best."
                self._life.notices.warn("not evaluated", f"{message} Evaluate on the steps that are saved.")
                return None
            value = summary.last_values(self._life.folder).get(monitor.series, math.nan)
            score = Score(monitor.series, value if monitor.lower_is_better else -value)
        to_beat = self._latest.score if self._latest is not None else None
        if not math.isfinite(score.loss) or (to_beat and to_beat.series == score.series and to_beat.loss <= score.loss):
            return None
        return _Choice(self._series, step, score)

    def _keep(self, path: Location, choice: _Choice) -> None:
        life = self._life
        with life.notices.guard("Keeping a checkpoint"):
            replaceable = self._which != "all"
            staged = artifacts.stage(
                choice.series, Artifact(path), life.folder, life.notices, replaceable, choice.score
            )
            if staged is None:
                return
            life.recorder.record({choice.series: staged}, _SCOPE, step=choice.step)
            if choice.step != life.recorder.clock.current:
                life.recorder.event(PassEnd)
            life.secure()
            self._remove_replaced()

    def _read_further(self) -> None:
        if self._finder is None:
            self._finder = Finder(self._life.folder)
        self._logged += self._finder.further()

    def _standing(self) -> Logged | None:
        """The series' latest line that no rewind has taken back."""
        rewinds = Summary.load(self._life.folder).rewinds
        with self._lock:
            self._read_further()
            ours = [one for one in self._logged if one.line["name"] == self._series]
        return next((one for one in reversed(ours) if Rewinds(rewinds).surviving(one.offset, one.line)), None)

    def _remove_replaced(self) -> None:
        """Remove each copy for which the journal has the line of one that replaces it."""
        with self._lock:
            self._read_further()
            latest: dict[str, Logged] = {}
            for logged in self._logged:
                name = logged.line["name"]
                if logged.copy.replaceable:
                    if name in latest:
                        artifacts.remove_replaced(latest[name].copy, self._life.folder)
                    latest[name] = logged
            self._logged = list(latest.values())


@dataclass(frozen=True)
class _Monitor:
    series: str
    lower_is_better: bool


def _monitor(summary: Summary) -> _Monitor | None:
    """The first series with a best value, where validation comes before the rest. Else the validation loss."""
    known = [_Monitor(one["best_of"], one["reduce"] == "min") for one in summary.series.values() if "best_of" in one]
    if _USUAL_MONITOR in summary.series and not known:
        return _Monitor(_USUAL_MONITOR, lower_is_better=True)
    return min(known, key=lambda monitor: not monitor.series.startswith("val/"), default=None)
