"""An attempt is one process's stay with a run: the journal from one ``start`` line to the next."""

from __future__ import annotations

from dataclasses import dataclass

from unilog.journal.entries import Start, Status


@dataclass(frozen=True)
class Attempt:
    """One process's stay with a run.

    It trained the steps from `first_step` to `last_step`. If it trained none, both are the step that it found.
    Times are seconds since 1970, and `end_time` is None while it is ``running``.
    """

    status: str
    first_step: int
    last_step: int
    start_time: float
    end_time: float | None
    host: str
    command: str


@dataclass
class AttemptSoFar:
    """What the lines up to now say of an attempt."""

    offset: int
    start_time: float
    host: str
    origin: dict[str, str]
    """The tags that say how its process was started."""
    last_step: int
    end_time: float
    first_step: int | None = None
    """None until it has trained a step."""
    marked: Status | None = None
    end_offset: int | None = None
    """Where its ``end`` line lies."""

    @classmethod
    def of(cls, offset: int, start: Start) -> AttemptSoFar:
        origin = start.get("origin", start["tags"])
        return cls(offset, start["time"], start["host"], origin, last_step=start["step"], end_time=start["time"])

    def seen(self, running: bool) -> Attempt:
        return Attempt(
            status=self.marked or ("running" if running else "killed"),
            first_step=self.last_step if self.first_step is None else self.first_step,
            last_step=self.last_step,
            start_time=self.start_time,
            end_time=None if running else self.end_time,
            host=self.host,
            command=self.origin.get("command", ""),
        )
