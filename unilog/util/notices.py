"""Messages to the user: through the ``unilog`` logger, once per cause."""

from __future__ import annotations

import logging
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from unilog.util.alerts import Messenger
from unilog.util.masking import mask_text
from unilog.util.text import printable

# Keys made up on every step must not flood the log or fill memory.
_SHOWN = 100  # warnings of one sort
_COUNTED = 20_000  # causes of one sort
_SORTS = 1_000


class _Fallback(logging.Handler):
    """Prints our lines, informative ones included, where the program has not configured logging."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(logger.handlers) == 1 and not (logger.propagate and logging.root.handlers):
            _print(record.getMessage())


logger = logging.getLogger("unilog")
logger.addHandler(_Fallback())
if logger.level == logging.NOTSET:
    logger.setLevel(logging.INFO)


def _print(message: str) -> None:
    try:
        sys.stderr.write(f"unilog: {message}\n")
        sys.stderr.flush()
    except (OSError, ValueError, AttributeError, RuntimeError):
        pass  # a closed or full stderr must not end training


def tell(level: int, message: str) -> None:
    logger.log(level, "%s", printable(mask_text(message)))


def show(message: str) -> None:
    """Print a line meant for the person at the terminal, unless the logger is turned down."""
    if logger.isEnabledFor(logging.INFO):
        _print(printable(mask_text(message)))


def describe(error: BaseException) -> str:
    """An error on one short line. It is masked first, since a secret that is cut in two would not be recognised."""
    return f"{type(error).__name__}: {' '.join(mask_text(str(error)).split())[:400]}"


@dataclass
class _Sort:
    """The warnings of one sort so far."""

    causes: set[Hashable] = field(default_factory=set)
    last_held_back: str | None = None


class Notices:
    """One run's warnings. With ``UNILOG_STRICT`` a problem is kept, and `check` raises it on the user's thread.

    A cause is a string, or a tuple whose first item is its sort. Each sort has an allowance of its own.
    """

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self.alerts = Messenger(self._alert_failed)
        self._sorts: dict[Hashable, _Sort] = {}
        self._problem: str | None = None

    def warn(self, cause: Hashable, message: str) -> None:
        """Give `message`, unless `cause` has been reported or its sort has used up its allowance."""
        sort = self._sort_of(cause)
        if cause in sort.causes or len(sort.causes) >= _COUNTED:
            return
        first_held_back = len(sort.causes) >= _SHOWN and sort.last_held_back is None
        sort.causes.add(cause)
        if len(sort.causes) <= _SHOWN:
            self.emit(logging.WARNING, message)
            return
        sort.last_held_back = message
        if first_held_back:
            self.emit(logging.WARNING, f"{message} Further warnings of this sort are held back.")

    def report_held_back(self) -> None:
        """Say how many warnings of each sort were not shown. For the end of a run."""
        for sort in list(self._sorts.values()):
            count = len(sort.causes) - _SHOWN - 1
            if count > 0:
                amount = f"{count:,} or more" if len(sort.causes) >= _COUNTED else f"{count:,}"
                self.emit(logging.WARNING, f"Warnings held back: {amount}, such as: {sort.last_held_back}")

    def _sort_of(self, cause: Hashable) -> _Sort:
        name = cause[0] if isinstance(cause, tuple) and cause else cause
        if name not in self._sorts and len(self._sorts) >= _SORTS:
            self._sorts = {}  # a warning may then come twice, but none is hidden
        return self._sorts.setdefault(name, _Sort())

    def problem(self, cause: Hashable | None, message: str) -> None:
        """Report that something was not logged. With no `cause`, the caller holds back repeats itself."""
        if self.strict:
            self._problem = self._problem or message
        elif cause is None:
            self.emit(logging.WARNING, message)
        else:
            self.warn(cause, message)

    def skipped(self, name: str, reason: object) -> None:
        self.problem(("skipped", name), f"Skipped {name[:120]!r}: {reason}.")

    def _alert_failed(self, error: BaseException) -> None:
        self.problem("on_alert", f"on_alert failed, and training goes on: {describe(error)}")

    def emit(self, level: int, message: str) -> None:
        tell(level, message)

    def check(self) -> None:
        """Raise the problem that strict mode has kept, if there is one."""
        problem = self._problem
        if problem:
            self._problem = None
            raise RuntimeError(f"{mask_text(problem)} (raised because UNILOG_STRICT is set)")

    @contextmanager
    def guard(self, what: str) -> Iterator[None]:
        """Keep an error in logging code from ending training."""
        try:
            yield
        except Exception as error:
            self.failed(what, error)

    def failed(self, what: str, error: Exception, cause: Hashable = None) -> None:
        if self.strict:
            raise error
        self.warn((what, cause), f"{what} failed, and training goes on: {describe(error)}")


class SilentNotices(Notices):
    """Notices that say nothing."""

    def emit(self, level: int, message: str) -> None:
        pass
