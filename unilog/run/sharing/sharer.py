"""What `Run.share` returns."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping
from dataclasses import replace
from types import TracebackType
from typing import TYPE_CHECKING, Any

from typing_extensions import Self

from unilog.run.sharing.ways import Address

if TYPE_CHECKING:
    from unilog.run.api import Run

_runs: dict[tuple[int, str], Run] = {}  # by process and token: all copies in a process log through one
_lock = threading.Lock()


class Sharer:
    """Adds to a run from any actor, task or worker process. It is small, and can be pickled.

    Sharers' values on one step merge by weight. They never move the run's step.
    """

    def __init__(self, address: Address) -> None:
        self._address = address

    def log(
        self, values: Mapping[str, Any], *, step: int | None = None, phase: str | None = "train", weight: Any = 1
    ) -> None:
        """As `Run.log`, and it never waits for the run. Values without `step` land on the run's latest step."""
        (_runs.get(self._key) or self._open()).log(values, step=step, phase=phase, weight=weight)

    def flush(self) -> None:
        """Wait until the run has what this process has logged."""
        if (run := _runs.get(self._key)) is not None:
            run.flush()

    def close(self) -> None:
        """As `flush`, and the run waits no longer for this process's part of a step. Otherwise this happens at exit."""
        if (run := _runs.pop(self._key, None)) is not None:
            run.close()

    @property
    def _key(self) -> tuple[int, str]:
        return os.getpid(), self._address.token

    def _open(self) -> Run:
        from unilog.run.api import Run
        from unilog.run.options import Options
        from unilog.run.parts import Parts
        from unilog.run.resume import Opening

        address = self._address
        with _lock:
            if self._key not in _runs:
                options = replace(Options.of_guest(None), timeout=address.timeout)
                opening = Opening(address.identity, joins=address.folder_for_files(), shares=address)
                parts = Parts.checked(options.turned_off() if address.is_disabled else options, opening=opening)
                parts.life.open()
                _runs[self._key] = Run(parts)
            return _runs[self._key]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<unilog.Sharer of {self._address.identity.name}>"


def _after_fork() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
