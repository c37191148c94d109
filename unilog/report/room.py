"""Shares the bytes of a file among the series that want them. Pure."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Price:
    """What a series of one kind takes in the file, and how few and how many of its items are worth showing."""

    series: int
    item: float
    least: int
    most: int

    def of(self, length: int, limit: int) -> float:
        return self.series + self.item * min(length, limit)

    def total(self, lengths: Sequence[int], limit: int) -> float:
        return sum(self.of(length, limit) for length in lengths)


@dataclass(frozen=True)
class Share:
    """The first `series` series get up to `limit` items each, which takes `size` bytes. The others are left out."""

    series: int
    limit: int
    size: float


def share(room: float, lengths: Sequence[int], price: Price) -> Share:
    """As many series as fit, and then as many items of each. What a short one does not need goes to the others."""
    count = bisect_right(list(accumulate(price.of(length, price.least) for length in lengths)), room)
    fitting = lengths[:count]
    larger = range(price.least + 1, price.most + 1)
    limit = price.least + bisect_right(larger, room, key=lambda limit: price.total(fitting, limit))
    return Share(count, limit, price.total(fitting, limit))
