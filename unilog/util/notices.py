"""Messages to the user: through the ``unilog`` logger, once per cause."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from unilog.util.masking import mask_text
from unilog.util.text import printable

_MAX_CAUSES = 1_000  # keys made up on every step must not flood the log or fill memory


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
    return f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"


def switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


class Notices:
    """One run's warnings. With ``UNILOG_STRICT`` a problem is kept, and `check` raises it on the user's thread."""

    def __init__(self, strict: bool = False) -> None:
        self.strict = strict
        self._seen: set[Hashable] = set()
        self._problem: str | None = None

    def warn(self, cause: Hashable, message: str) -> None:
        if cause in self._seen or len(self._seen) > _MAX_CAUSES:
            return
        self._seen.add(cause)
        if len(self._seen) > _MAX_CAUSES:
            message += f" That makes {_MAX_CAUSES:,} different warnings; no more are shown for this run."
        self.emit(logging.WARNING, message)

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

    def emit(self, level: int, message: str) -> None:
        tell(level, message)

    def check(self) -> None:
        problem, self._problem = self._problem, None
        if problem:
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
