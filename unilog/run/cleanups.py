"""What is to be undone when a run closes."""

from __future__ import annotations

from collections.abc import Callable

from unilog.util.notices import Notices


class Cleanups:
    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._waiting: list[Callable[[], object]] = []

    def add(self, cleanup: Callable[[], object]) -> None:
        self._waiting.append(cleanup)

    def run(self) -> None:
        """The latest first, and each once. One that fails does not stop the others."""
        while self._waiting:
            with self._notices.guard("Detaching"):
                self._waiting.pop()()
