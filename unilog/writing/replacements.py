"""Decides which old points give way when a continued run logs them again. Pure."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from unilog.journal.names import EPOCH
from unilog.journal.summary import Summary


class Replacements:
    """There are two cases.

    A job that resumes from a checkpoint often validates that checkpoint again. Those values replace the old ones.

    A run that is continued by its id may log earlier steps anew, with no checkpoint to say so. From then on, each
    series that it logs loses its old points from that series' first new step on. The other series keep theirs.
    """

    def __init__(self, summary: Summary) -> None:
        self.began_at = summary.offset
        """This attempt's own lines are never taken back for being logged again."""
        self._reached = dict(summary.reach.run_steps)  # of series that only earlier attempts have logged
        if summary.position.epoch_ends:
            self._reached.setdefault(EPOCH, max(summary.position.epoch_ends.values()))
        self._found_at = summary.step
        self._early: dict[str, int] = {}  # the steps of what was logged before going back was noticed
        self._gone_back = False
        self._resumed_at: int | None = None
        self._replaceable: set[str] = set()

    def concern(self, at: int) -> bool:
        """Whether anything logged on the run's step `at` can take points back."""
        return at == self._resumed_at or (bool(self._reached) and (self._gone_back or at == self._found_at))

    def resume(self, step: int, reached: Mapping[str, int]) -> None:
        """A checkpoint has taken the run to `step`. Tests are no part of resuming, so their results always stay."""
        self._reached = {}
        self._resumed_at = step
        self._replaceable = {name for name, last in reached.items() if last >= step and not name.startswith("test/")}

    def replaced(self, names: Iterable[str], step: int, at: int) -> list[str]:
        """Those of `names` whose points on the checkpoint's step give way to new ones."""
        if not step == at == self._resumed_at:
            return []
        again = self._replaceable.intersection(names)
        self._replaceable -= again
        return sorted(again)

    def go_back(self, step: int) -> dict[str, int]:
        """The run turns out to log the steps after `step` anew. Returns what that takes back already."""
        self._gone_back = True
        again: dict[str, int] = {}
        for name, first in self._early.items():
            if first > step:
                again |= self.logged_again([name], first, first)
        return again

    def logged_again(self, names: Iterable[str], step: int, at: int) -> dict[str, int]:
        """Those of `names` that now lose their old points, each with the first step that it loses."""
        if not self._gone_back:
            for name in names:
                self._early.setdefault(name, step)
            return {}
        first = step if step == at + 1 else at
        return {name: first for name in names if self._reached.pop(name, -1) >= first}
