"""Keeps a framework's checkpoints as artifacts: all of them, the last or the best."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic import ConfigDict, TypeAdapter

from unilog.journal import artifacts
from unilog.journal.artifacts import LatestCopies, Logged, Score
from unilog.journal.calls import PassEnd, Scope
from unilog.journal.names import split_key
from unilog.journal.rewinds import Rewinds
from unilog.journal.summary import Summary
from unilog.loggables import Artifact
from unilog.run.lifecycle import Lifecycle
from unilog.util.addresses import is_address

Which = Literal["best", "last", "all"]
Location = str | os.PathLike[str]
Verdict = bool | Score | None
"""Whether a checkpoint is the framework's best so far, or else its score. With None, the run's own values judge."""

_CHOICES: tuple[Which, ...] = ("best", "last", "all")
_SCOPE = Scope(None, "point", shared=True, explicit=True, on_axis=True)
_USUAL_MONITOR = "val/loss"


def which_of(given: object) -> tuple[Which, ...]:
    """The choices in ``checkpoints=``, which is one word or several."""
    words = given if isinstance(given, list | tuple | set) else str(given).split(",") if given else ()
    chosen = {str(word).strip().lower() for word in words}
    if not chosen.issubset(_CHOICES):
        raise ValueError(f"checkpoints is 'best', 'last', 'all', a list of those or None, not {given!r}.")
    return tuple(choice for choice in _CHOICES if choice in chosen)


def score_of(key: str, value: float, lower_is_better: bool) -> Score:
    """A checkpoint's score, for a framework that monitors `key`."""
    return Score(str(split_key("train", key)), value if lower_is_better else -value)


@dataclass(frozen=True)
class _Choice:
    """A checkpoint that is to be kept."""

    series: str
    step: int
    score: Score | None = None


def _scores_of(choice: _Choice | None) -> list[Score]:
    return [] if choice is None or choice.score is None else [choice.score]


@dataclass(frozen=True)
class _Saved:
    """What a checkpoint's state says of the best one, for a run that lacks the steps before it."""

    __pydantic_config__ = ConfigDict(ser_json_inf_nan="constants")

    best: _Choice | None = None
    """Of the earlier checkpoints."""
    scores: list[Score] = field(default_factory=list)
    """Its own, by which it may have become the best just after it was saved."""


class Checkpoints:
    """Chooses and copies the checkpoints to keep. Adapters call it on every rank, through `Driver.checkpoints`."""

    def __init__(self, life: Lifecycle, wanted: Sequence[Which], saved: str | None = None) -> None:
        """`saved` is what `state` has put into the checkpoint that training goes on from."""
        self._life = life
        copies = LatestCopies()
        self._keepers = [_Keeper(life, which, copies, saved, has_last="last" in wanted) for which in wanted]
        self._has_saved = False

    def begin(
        self, resumed: Location | None, verdict: Verdict, earlier: Callable[[Which, int], Location | None]
    ) -> None:
        """Training begins, perhaps from the checkpoint `resumed`. `earlier` may know the trainer's file for a step."""
        if self._writes_run():
            for keeper in self._keepers:
                keeper.begin(resumed, verdict, functools.partial(earlier, keeper.which))

    def state(self) -> str | None:
        """For the checkpoint that is being saved, once the journal has all before it."""
        best = self._keepers[0]
        return best.state() if best.which == "best" and self._life.has_sink else None

    def saved(
        self, path: Location, verdict: Verdict, later: Callable[[Callable[[], None]], object] | None = None,
        step: int | None = None,
    ) -> None:  # fmt: skip
        """All ranks have written a checkpoint, or they are at it and `later` calls back once it is whole."""
        self._has_saved = True
        for keeper in self._keepers if self._writes_run() else ():
            choice = keeper.choose(self._life.recorder.clock.current if step is None else step, verdict)
            if choice is not None and later is None:
                keeper.keep(path, choice)
            elif choice is not None and later is not None:
                later(functools.partial(keeper.keep, path, choice))

    def end(self) -> None:
        """Training has come to its end."""
        if not self._has_saved and not any(keeper.latest for keeper in self._keepers) and self._life.has_sink:
            message = (
                "checkpoints= kept nothing, since the framework saved no checkpoint. Give it a ModelCheckpoint, "
                "in Hugging Face a save_strategy, or in Stable-Baselines3 a callback that saves."
            )
            self._life.notices.warn("no checkpoint", message)

    def _writes_run(self) -> bool:
        """Whether this process writes the run. It first waits until every rank's values are in the journal."""
        if not self._life.is_open or self._life.is_guest:
            return False
        self._life.secure()
        return self._life.has_sink


class _Keeper:
    """Fills the series of one choice, such as ``checkpoints/best``."""

    def __init__(self, life: Lifecycle, which: Which, copies: LatestCopies, saved: str | None, has_last: bool) -> None:
        self.which = which
        self.latest: _Choice | None = None
        self._life = life
        self._copies = copies
        self._saved = TypeAdapter(_Saved).validate_json(saved) if saved else _Saved()
        self._has_last = has_last
        self._bars: list[Score] = []  # a later checkpoint is not the best unless it beats these
        self._series = f"checkpoints/{which}"

    def begin(self, resumed: Location | None, verdict: Verdict, earlier: Callable[[int], Location | None]) -> None:
        """A kill may have come before `resumed` was copied, and a rewind may have made a replaced one the latest."""
        step = self._life.place().step
        standing = self._standing()
        self.latest = None
        if standing is not None:
            self.latest = _Choice(self._series, standing.line["step"], standing.copy.score)
        elif self.which == "best":
            self.latest = self._saved.best
        choice = None
        if resumed is not None and (standing is None or standing.line["step"] < step):
            choice = self.choose(step, next(iter(self._saved.scores), None) if verdict is None else verdict)
        self._bars = [*self._saved.scores, *_scores_of(self._saved.best)]
        if resumed is not None and choice is not None and choice.series == self._series:
            self.keep(resumed, choice)
            return
        if standing is not None and standing.copy.is_gone(self._life.folder):
            its_step = standing.line["step"]
            source = resumed if its_step == step and resumed is not None else earlier(its_step)
            self._restore(source, _Choice(self._series, its_step, standing.copy.score))
        self._copies.remove_replaced(self._life.folder)

    def state(self) -> str:
        summary = Summary.load(self._life.folder)
        step = self._life.recorder.clock.current
        scores = [
            monitor.score(summary.last_values(self._life.folder))
            for monitor in _monitors(summary)
            if summary.reach.run_steps.get(monitor.series) == step
        ]
        best = self.latest if self.latest is not None and self.latest.series == self._series else None
        return TypeAdapter(_Saved).dump_json(_Saved(best, scores)).decode()

    def _restore(self, source: Location | None, choice: _Choice) -> None:
        if source is not None and (is_address(source) or os.path.exists(source)):
            self.keep(source, choice)
            return
        self._life.notices.warn(
            ("replaced", choice.step),
            f"The checkpoint of step {choice.step:,} is the {self.which} again, but a later one had replaced it, and "
            f"the trainer no longer has it. {self._series!r} is empty until the next is kept.",
        )

    def choose(self, step: int, verdict: Verdict) -> _Choice | None:
        choice: _Choice | None
        if self.which != "best":
            choice = _Choice(self._series, step)
        elif isinstance(verdict, bool):
            choice = _Choice(self._series, step) if verdict else None
        else:
            choice = self._judge(step, verdict)
        if choice is None or choice == self.latest:  # such as last.ckpt, beside a file of the same step
            return None
        self.latest = choice
        return choice

    def _judge(self, step: int, score: Score | None) -> _Choice | None:
        if score is None:
            summary = Summary.load(self._life.folder)
            monitor = next(iter(_monitors(summary)), None)
            if monitor is None:
                message = (
                    f"Nothing says which checkpoint is best at step {step:,}, so it is kept as 'checkpoints/last'. "
                    "Give best=, as in best={'val/acc': 'max'}, and evaluate on the steps that are saved."
                )
                self._life.notices.warn("no monitor", message)
                return None if self._has_last else _Choice("checkpoints/last", step)
            if summary.reach.run_steps.get(monitor.series) != step:
                message = f"The checkpoint of step {step:,} has no {monitor.series!r}, so it cannot be the best."
                self._life.notices.warn("not evaluated", f"{message} Evaluate on the steps that are saved.")
                return None
            score = monitor.score(summary.last_values(self._life.folder))
        to_beat = [*_scores_of(self.latest), *self._bars]
        if not math.isfinite(score.loss) or any(
            one.series == score.series and one.loss <= score.loss for one in to_beat
        ):
            return None
        return _Choice(self._series, step, score)

    def keep(self, path: Location, choice: _Choice) -> None:
        life = self._life
        with life.notices.guard("Keeping a checkpoint"):
            replaceable = self.which != "all"
            staged = artifacts.stage(
                choice.series, Artifact(path), life.folder, life.notices, replaceable, choice.score
            )
            if staged is None:
                return
            life.recorder.record({choice.series: staged}, _SCOPE, step=choice.step)
            if choice.step != life.recorder.clock.current:
                life.recorder.event(PassEnd)
            life.secure()
            self._copies.remove_replaced(self._life.folder)

    def _standing(self) -> Logged | None:
        """The series' latest line that no rewind has taken back."""
        rewinds = Rewinds(Summary.load(self._life.folder).rewinds)
        ours = [one for one in self._copies.logged(self._life.folder) if one.line["name"] == self._series]
        return next((one for one in reversed(ours) if rewinds.surviving(one.offset, one.line)), None)


@dataclass(frozen=True)
class _Monitor:
    series: str
    lower_is_better: bool

    def score(self, values: Mapping[str, float]) -> Score:
        value = values.get(self.series, math.nan)
        return Score(self.series, value if self.lower_is_better else -value)


def _monitors(summary: Summary) -> list[_Monitor]:
    """The series with a best value, where validation comes before the rest. Else the validation loss."""
    known = [_Monitor(one["best_of"], one["reduce"] == "min") for one in summary.series.values() if "best_of" in one]
    if _USUAL_MONITOR in summary.series and not known:
        return [_Monitor(_USUAL_MONITOR, lower_is_better=True)]
    return sorted(known, key=lambda monitor: not monitor.series.startswith("val/"))
