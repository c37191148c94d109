"""The axis of steps and epochs. Pure: times are passed in, and events are given back."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from unilog.journal.calls import EpochEnd, Event, Seek
from unilog.journal.entries import Carried
from unilog.journal.identity import Parent, Place, Progress

_NO_KEYS: Mapping[str, int] = {}


class Clock:
    def __init__(self) -> None:
        self.completed = 0
        """How many training steps are done."""
        self.current = 0
        """Where values land: on the step in progress, else on the last completed."""
        self.epoch = 0
        """How many epochs are finished."""
        self.val_batches = 0
        self.pass_number = 0
        """Of the evaluation values that come outside any `Run.evaluation`."""
        self.anchored = False
        """Whether the user or a checkpoint has said which step this is. Until then, steps only count from 0."""
        self.trained = 0
        """How often a step was completed here, whichever steps those were."""
        self._passes = 0  # begun on this step
        self._epoch_ends: dict[int, int] = {}
        self._ended_early = False  # the next end of an epoch is in the journal already
        self._key_ends = _NO_KEYS

    @property
    def place(self) -> Place:
        return Place(self.completed, self.epoch)

    @property
    def epoch_has_steps(self) -> bool:
        return self.current > self._epoch_ends.get(self.epoch, 0)

    def end_of_epoch(self, number: int) -> int | None:
        """The step on which `number` epochs were finished, if that is known."""
        return self._epoch_ends.get(number)

    def advance(self, steps: int = 1) -> int:
        """Complete further steps. Returns the last of them."""
        step = self.completed + steps
        self.completed = step
        self.current = step
        self.trained += 1
        self.pass_number = 0
        self._passes = 0
        self._key_ends = _NO_KEYS
        return step

    def advance_to(self, step: int) -> int:
        """Complete the step that the user has named. Returns it, or 0 if it does not lie ahead."""
        if step <= self.completed:
            return 0
        self.anchored = True
        return self.advance(step - self.completed)

    def begin_step(self, steps: int = 1) -> None:
        """Values now belong to the coming step, or to the last of several that will be taken at once."""
        self.current = self.completed + steps

    def leave_step(self) -> None:
        self.current = self.completed

    def move_to(self, step: int, keys: Iterable[str], time: float) -> list[Event]:
        """Training values name their `step`. A continued run goes back if it begins by logging one of `keys` anew."""
        events: list[Event] = []
        if step <= self.completed and any(self._is_logged_anew(key, step) for key in keys):
            events = self.seek(Place(max(step - 1, 0)), time, inferred=True)
        self.reach(step)
        self.anchored = True
        return events

    def _is_logged_anew(self, key: str, step: int) -> bool:
        """A value that each launch logs once, such as the model's size on step 0, does not count."""
        end = self._key_ends.get(key, -1)
        return step < end or step == end == self.completed

    def reach(self, step: int) -> None:
        """Go on to `step`, if that lies ahead."""
        if step > self.completed:
            self.advance(step - self.completed)

    def new_pass(self) -> int:
        """A number for an evaluation. It counts from each step anew, so that ranks agree on it again."""
        self._passes += 1
        return self._passes

    def end_epoch(self, time: float) -> list[Event]:
        repeated = self._ended_early and not self.epoch_has_steps
        self._ended_early = False
        if repeated:
            return []
        end = EpochEnd(self.current, self.epoch, time)
        self.completed = self.current
        self.epoch += 1
        self._epoch_ends[self.epoch] = self.current
        return [end]

    def reopen_epoch(self, epoch: int) -> None:
        """A trainer that was stopped within `epoch` goes on with it, although its end was logged."""
        self.epoch = min(self.epoch, epoch)

    def seek(
        self,
        place: Place,
        time: float,
        inferred: bool = False,
        parent: Parent | None = None,
        carried: Carried | None = None,
    ) -> list[Event]:
        """Go on from a checkpoint's place.

        A checkpoint may be saved just before its epoch's end is logged. If the end was logged, the trainer's repeat
        of it is dropped. If a crash fell between the two, it is logged now.
        """
        had_steps = self.completed > 0
        self._epoch_ends = {number: end for number, end in self._epoch_ends.items() if end <= place.step}
        logged_ends = max(self._epoch_ends, default=0)
        self.completed = place.step
        self.current = place.step
        self.epoch = logged_ends
        self.anchored = True
        self._key_ends = _NO_KEYS
        self._ended_early = logged_ends > place.epoch
        if had_steps and place.epoch == logged_ends + 1 and self.epoch_has_steps:
            return [Seek(place.step, self.epoch, time, inferred, parent, carried), *self.end_epoch(time)]
        if place.epoch > logged_ends:
            self.epoch = place.epoch
            self._epoch_ends[place.epoch] = place.step - 1  # unknown; the trainer may yet end it on this very step
        return [Seek(place.step, self.epoch, time, inferred, parent, carried)]

    def go_on_from(self, progress: Progress) -> None:
        """The steps so far, counted from 0, turn out to come after those of an earlier attempt."""
        self._key_ends = _NO_KEYS if self.completed else progress.key_ends
        own_ends = {
            number + progress.place.epoch: end + progress.place.step for number, end in self._epoch_ends.items()
        }
        self._epoch_ends = {**progress.epoch_ends, **own_ends}
        self.completed += progress.place.step
        self.current += progress.place.step
        self.epoch += progress.place.epoch
        self.val_batches = max(self.val_batches, progress.val_batches)
