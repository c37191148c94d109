"""The arguments ``capture=``, ``stall=`` and ``on_alert=``, checked."""

from __future__ import annotations

import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

WORDS = ("system", "environment", "diff", "output")
DEFAULT = ("system", "environment")


@dataclass(frozen=True)
class Capture:
    words: frozenset[str] = frozenset()
    period: float = 10.0
    """Seconds between two samples of the system."""
    stall: float | None = math.inf
    """None leaves it to the pace of the steps."""
    on_alert: Callable[[str], object] | None = None

    @classmethod
    def parse(cls, capture: object, stall: object, on_alert: object) -> Capture:
        if not (on_alert is None or callable(on_alert)) or inspect.iscoroutinefunction(on_alert):
            raise TypeError(f"on_alert is a plain function that takes the alert's text, not {on_alert!r}.")
        return cls(_words(capture), stall=_stall(stall), on_alert=on_alert)

    def without_function(self) -> Capture:
        return replace(self, on_alert=None)

    def __reduce__(self) -> tuple[object, ...]:
        """The function may be one that cannot be pickled."""
        return Capture, (self.words, self.period, self.stall)


def _words(capture: object) -> frozenset[str]:
    if capture is None or capture is True:
        return frozenset(DEFAULT)
    if capture is False:
        return frozenset()
    if isinstance(capture, str):
        capture = capture.replace(",", " ").split()
    given = list(capture) if isinstance(capture, Iterable) else [capture]
    for word in given:
        if str(word).strip().lower() not in WORDS:
            raise ValueError(f"capture has {word!r}. It lists any of: {', '.join(WORDS)}.")
    return frozenset(str(word).strip().lower() for word in given)


def _stall(stall: object) -> float | None:
    if stall is None or stall is True:
        return None
    if not isinstance(stall, numbers.Real) or not float(stall) >= 0:
        raise ValueError(f"stall is a number of seconds, or 0 for no such alert, not {stall!r}.")
    return float(stall) or math.inf
