"""What matrices and curves share: how they are counted late, and how two of them add up."""

from __future__ import annotations

import functools
import io
import zipfile
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from typing_extensions import Self

from unilog.loggables.base import Fields, Later, Value, pending, unfinished
from unilog.loggables.device import Array, OnDevice, on_host
from unilog.util import limits

if TYPE_CHECKING:
    from unilog.loggables.media import Image
    from unilog.loggables.table import Table


@dataclass(frozen=True)
class Tally:
    """Counts as an array, in which form a thousand classes add up quickly."""

    classes: tuple[str, ...]
    counts: Array
    thresholds: tuple[float, ...] = ()

    def to_bytes(self) -> bytes:
        """As NumPy's ``.npz`` file, with an array for each field."""
        counts = self.counts.astype(np.min_scalar_type(self.counts.max(initial=0)))
        np.savez_compressed(buffer := io.BytesIO(), classes=self.classes, counts=counts, thresholds=self.thresholds)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Tally:
        try:
            with np.load(io.BytesIO(data)) as arrays:
                limits.check(sum(one.file_size for one in arrays.zip.infolist()), limits.VALUE_BYTES, "bytes")
                classes, thresholds = (tuple(arrays[name].tolist()) for name in ("classes", "thresholds"))
                return cls(classes, arrays["counts"].astype(np.int64), thresholds)
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            raise ValueError(f"its counts are damaged ({error})") from error


@dataclass(frozen=True, kw_only=True)
class _Counting(Later):
    tally: Callable[[], Tally]


class Counted(Value):
    """A result that consists of counts for each of its `classes`."""

    kind: str
    classes: tuple[str, ...]
    class_axes: ClassVar[int]
    """How many of the tally's first axes run over the classes."""

    def drawn(self) -> Image:
        """The result as a picture."""
        raise NotImplementedError

    def table(self) -> Table:
        """The result as plain numbers."""
        raise NotImplementedError

    def _tally_of_fields(self) -> Tally:
        raise NotImplementedError

    @classmethod
    def _fields_of(cls, tally: Tally) -> Fields:
        raise NotImplementedError

    @classmethod
    def counting(cls, count: Callable[..., Tally], *copies: OnDevice | Array, nbytes: int = 0) -> Later:
        """The rest of a conversion, in which `count` gets the `copies` on the host."""
        waiting = list(copies)

        @functools.cache
        def tally() -> Tally:
            counted = count(*map(on_host, waiting))
            waiting.clear()
            return counted

        last = next((one for one in reversed(copies) if isinstance(one, OnDevice)), None)
        return _Counting(lambda: cls._fields_of(tally()), last, nbytes, tally=tally)

    @classmethod
    def of_tally(cls, tally: Tally) -> Self:
        """The value that has these counts."""
        return unfinished(cls, cls.counting(lambda: tally, nbytes=tally.counts.nbytes))

    @classmethod
    def loading(cls, read: Callable[[], bytes]) -> Self:
        """The value whose tally `read` gives, as bytes, when it is first used."""
        return unfinished(cls, cls.counting(lambda: Tally.from_bytes(read())))

    def tally(self) -> Tally:
        """The counts as an array. Raises if the data was bad."""
        later = pending(self)
        return later.tally() if isinstance(later, _Counting) else self._tally_of_fields()

    def plus(self, other: Value) -> Self | None:
        """The result of both values' samples together. None if they are not counted alike."""
        if not isinstance(other, type(self)):
            return None
        ours, theirs = self.tally(), other.tally()
        classes = _union(ours.classes, theirs.classes)
        if classes is None or ours.thresholds != theirs.thresholds:
            return None
        counts = self._widened(ours, classes) + self._widened(theirs, classes)
        return self.of_tally(Tally(classes, counts, ours.thresholds))

    def _widened(self, tally: Tally, classes: tuple[str, ...]) -> Array:
        if tally.classes == classes:
            return tally.counts
        axes = self.class_axes
        place = {name: index for index, name in enumerate(classes)}
        wide = np.zeros((len(classes),) * axes + tally.counts.shape[axes:], np.int64)
        np.add.at(wide, np.ix_(*[[place[name] for name in tally.classes]] * axes), tally.counts)
        return wide


def _union(ours: tuple[str, ...], theirs: tuple[str, ...]) -> tuple[str, ...] | None:
    """Without ``classes=``, each batch knows only the classes that it has met."""
    for one, other in ((ours, theirs), (theirs, ours)):
        if set(one) >= set(other):
            return one
    both = in_order([*{*ours, *theirs}])
    return both if len(both) <= limits.CLASSES else None


def in_order(names: Sequence[str]) -> tuple[str, ...]:
    """Sorted, and as numbers if all are."""
    are_numbers = all(name.removeprefix("-").isdecimal() for name in names)
    return tuple(sorted(names, key=int) if are_numbers else sorted(names))


def class_axis(truth: Sequence[int], scores: Sequence[int], channels_first: bool) -> int | None:
    """The axis of `scores` that runs over the classes, by the two shapes. None if each sample has one number."""
    samples = [length for length in truth if length != 1]
    if not all(truth) or not all(scores):
        raise ValueError("the batch is empty")
    if samples == [length for length in scores if length != 1]:
        return None
    second, last = min(1, len(scores) - 1), len(scores) - 1
    for axis in (second, last) if channels_first else (last, second):
        if (
            samples == [length for index, length in enumerate(scores) if index != axis and length != 1]
            and scores[axis] > 1
        ):
            limits.check(scores[axis], limits.CLASSES, "classes")
            return axis
    raise ValueError(f"the lengths differ: truth has the shape {tuple(truth)}, and the prediction {tuple(scores)}")


def check_scores(scores: Array) -> None:
    if scores.dtype.kind == "U":
        raise ValueError("its scores are no numbers")
    if missing := int(np.isnan(scores).sum()):
        raise ValueError(f"its scores hold NaN ({missing:,} of them)")
