"""What tells runs apart: their labels, and the hyperparameters on which they differ."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from unilog.reading.history import History


def labels(histories: Sequence[History], names: Sequence[str] | None = None) -> list[str]:
    """A different label for each run: its name, with its id if names repeat, and else its folder."""
    chosen = list(names or (history.name for history in histories))
    with_ids = [f"{name} ({history.id})" for name, history in zip(chosen, histories, strict=True)]
    for longer in (with_ids, [str(history.dir) for history in histories]):
        counts = Counter(chosen)
        chosen = [label if counts[label] == 1 else other for label, other in zip(chosen, longer, strict=True)]
    return chosen


def differing(settings: Sequence[Mapping[str, object]]) -> list[str]:
    """Names that two runs both have and disagree on, the user's own first; then those that only some runs have."""
    values: dict[str, list[str]] = {}
    for one in settings:
        for name, value in one.items():
            values.setdefault(name, []).append(repr(value))
    disputed = {name for name, seen in values.items() if len(set(seen)) > 1}
    found = [name for name, seen in values.items() if name in disputed or len(seen) < len(settings)]
    return sorted(found, key=lambda name: (name not in disputed, "." in name))
