"""Values that can be worked out only on the host, from numbers that a device has yet to compute."""

from __future__ import annotations

from dataclasses import replace

from unilog.journal.calls import Call, Derive, Item
from unilog.util.notices import Notices


class Deriver:
    """Puts the calls that a `Derive` gives in the place of the one that held it.

    Such a loop runs ahead of its device. So a step counts as no earlier than the last time at which the device was
    seen to be behind. Otherwise the speed would be that of queueing the steps.
    """

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._samples = 0.0  # of the step in progress
        self._busy_until = 0.0

    def derive(self, items: list[Item]) -> list[Item]:
        """Their numbers are on the host by now."""
        done: list[Item] = []
        for item in items:
            if type(item) is not Call:
                done.append(item)
                continue
            if item.pending is not None and item.pending.derive is not None:
                self._busy_until = max(self._busy_until, item.pending.busy_until)
                done += self._calls_of(item, item.pending.derive)
                continue
            if item.time < self._busy_until:
                item.time = self._busy_until
            if self._samples and item.samples is not None:
                item.samples += self._samples
                self._samples = 0.0
            done.append(item)
        return done

    def _calls_of(self, call: Call, derive: Derive) -> list[Call]:
        try:
            derived = derive(call.numbers)
        except Exception as error:
            self._notices.failed("Working out a step's values", error)
            return []
        self._samples += derived.samples
        time = max(call.time, self._busy_until)
        return [
            replace(call, time=time, numbers=group.numbers, scope=group.scope, weight=group.weight, pending=None)
            for group in derived.groups
            if group.numbers
        ]
