"""How a run has gone, and so the status that it ends with. Pure."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace

from unilog.journal.entries import Status
from unilog.journal.identity import Place

_WINDING_DOWN = 100  # steps that a loop may still take after SIGTERM has told it to stop


@dataclass(frozen=True)
class Ending:
    status: Status = "finished"
    tags: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, error: BaseException | None) -> Ending:
        kinds = {kind.__name__ for kind in type(error).__mro__}  # by name, since their libraries are optional
        if "TrialPruned" in kinds:
            return cls("finished", {"pruned": ""})
        if kinds & {"KeyboardInterrupt", "SIGTERMException"}:
            return cls("killed")
        if error is None or isinstance(error, StopIteration | GeneratorExit):
            return cls()
        return cls() if isinstance(error, SystemExit) and not error.code else cls("failed")


class _Activity(enum.Enum):
    UNKNOWN = enum.auto()  # a plain loop, or a framework that has not begun
    TRAINING = enum.auto()
    RESTING = enum.auto()  # `fit` or `test` has returned
    SUPERSEDED = enum.auto()  # and another run has begun since, to which any later error belongs


class Outcome:
    """What is known of how a run has gone so far."""

    def __init__(self) -> None:
        self.tags: dict[str, str] = {}
        """What was learnt of the run after it had begun."""
        self._activity = _Activity.UNKNOWN
        self._marked: Ending | None = None
        self._signalled_at: Place | None = None

    @property
    def is_resting(self) -> bool:
        return self._activity in (_Activity.RESTING, _Activity.SUPERSEDED)

    @property
    def is_superseded(self) -> bool:
        return self._activity is _Activity.SUPERSEDED

    def begin_training(self, has_end: bool = True) -> None:
        self._activity = _Activity.TRAINING if has_end else _Activity.UNKNOWN
        self._marked = None
        self._signalled_at = None

    def rest(self, ending: Ending) -> None:
        """`fit` or `test` is over. The first thing that went wrong stays, until training begins again."""
        self._activity = _Activity.RESTING
        if self._marked is None and ending != Ending():
            self._marked = ending

    def supersede(self) -> None:
        if self.is_resting:
            self._activity = _Activity.SUPERSEDED

    def signal(self, place: Place) -> None:
        """SIGTERM has come, and a handler of the user's decides what follows."""
        self._signalled_at = place

    def marked(self, place: Place, within_epoch: bool) -> Ending | None:
        """How the run ends whatever else happens, if that is settled."""
        if self._signalled_at is not None and not _carried_on(self._signalled_at, place, within_epoch):
            return Ending("killed")
        return self._marked

    def final(self, seen: Ending, place: Place, within_epoch: bool, deliberate: bool) -> Ending:
        """How the run ends, given what its closer has `seen`. It is not `deliberate` if nobody called `close`."""
        ending = self._ending(seen, place, within_epoch, deliberate)
        return replace(ending, tags=self.tags | ending.tags)

    def _ending(self, seen: Ending, place: Place, within_epoch: bool, deliberate: bool) -> Ending:
        if (marked := self.marked(place, within_epoch)) is not None:
            return marked
        if self._activity is _Activity.SUPERSEDED:
            return Ending()
        if self._activity is _Activity.TRAINING and not deliberate and seen == Ending():
            return Ending("failed")  # something that no hook heard of has left `fit`
        return seen


def _carried_on(signalled_at: Place, place: Place, within_epoch: bool) -> bool:
    """Whether the loop ignored the signal. One that obeys it takes a few more steps, or finishes its epoch."""
    epochs = place.epoch - signalled_at.epoch
    if epochs == 1 and not within_epoch:
        return False
    return epochs > 1 or place.step - signalled_at.step > _WINDING_DOWN
