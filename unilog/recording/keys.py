"""Remembers which sets of keys make a training step, so that a usual call needs no checks."""

from __future__ import annotations

from collections.abc import Iterable

from unilog.journal.calls import Scope
from unilog.journal.names import split_key


class KnownKeys:
    """The sets of keys that calls have had, so that the next such call needs no checks."""

    def __init__(self) -> None:
        self.training: dict[tuple[str, ...], bool] = {}
        """Whether one of the keys is a training key."""
        self.usual: list[str] | None = None
        """Those of the latest training call. Comparing them is quicker than hashing."""
        self.has_own_rate = False
        """Whether the user logs the learning rate."""

    def make_usual(self, keys: Iterable[str]) -> bool:
        """False unless they are known to hold a training key."""
        found = tuple(keys)
        if not self.training.get(found):
            return False
        self.usual = list(found)
        return True

    def forget(self) -> None:
        self.training.clear()
        self.usual = None

    def learn(self, keys: tuple[str, ...], scope: Scope) -> bool:
        training = self.training.get(keys)
        if training is None:
            split = [split_key("train", key) for key in keys]
            names = [key.bare for key in split if key.phase == "train"]
            only_a_label = names == ["epoch"] and len(split) > 1  # beside results
            training = bool(names) and not only_a_label
            if len(self.training) > 1_000:
                self.training.clear()
            self.training[keys] = training
            self.has_own_rate |= scope.role == "train" and "lr" in names
        return training
