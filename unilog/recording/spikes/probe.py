"""Takes each step's details on the training thread, and queues them for the collector."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Mapping

from unilog.journal.calls import Details, LayerNorms
from unilog.loggables import device
from unilog.recording.recorder import Recorder
from unilog.recording.spikes.layers import LayerReader
from unilog.util import limits
from unilog.util.notices import Notices

_ID = re.compile(
    r"(?i)(.*_)?(ids?|idxs?|index|indices|indexes|u?uids?|keys?|paths?|files?|file_?names?|names?|urls?)_*"
)
_OF_TOKENS = re.compile(r"(?i)input|token|position|label|prompt|completion|chosen|rejected|word|edge")
_MOST_IDS = 4_096
MOST_CALLS = 64
"""Of `remember` on one step, as for its micro-batches. The latest count."""


class SpikeProbe:
    """A plain loop may give a step's details before it logs the step, or after. The first of each kind shows which."""

    def __init__(self, recorder: Recorder, notices: Notices) -> None:
        self._recorder = recorder
        self._notices = notices
        self._layers: LayerReader | None = None
        self._coming = Details(0, 0, 0.0)  # of the step that ends next
        self._ends = 0
        self._comes_after: dict[str, bool] = {}

    def follow(self, model: object) -> None:
        """Read the layers of a torch model, unless those of another are being read."""
        if self._layers is None:
            with self._notices.guard("Following the model for spikes="):
                self._layers = LayerReader(model, self._add_gradients, self._notices)

    def release(self) -> None:
        if self._layers is not None:
            self._layers.release()
            self._layers = None

    def note_update(self) -> None:
        if self._layers is not None:
            self._layers.note_update()

    def remember(self, values: Mapping[str, object]) -> None:
        if not isinstance(values, Mapping):
            raise TypeError(f"remember takes a dict such as {{'batch': ids}}, not a {type(values).__name__}")
        copied: dict[str, object] = {}
        room = _Room()
        for key, value in values.items():
            left = room.left
            try:
                copied[str(key)] = room.copy(value)
            except ValueError as error:
                room.left = left
                copied[str(key)] = f"(not kept: {error})"
                self._notices.warn(("remember", str(key)), f"remember does not keep {key!r}: {error}.")
        details = self._details_for("remembered")
        details.remembered = [*details.remembered[1 - MOST_CALLS :], copied]
        self._recorder.inbox.credit -= 8 * (limits.REMEMBERED - room.left)
        self._queue_if_late(details)

    def remember_batch(self, batch: object, epoch: int | None, index: int | None) -> None:
        """Remember where a framework's batch stands, and its small fields that look like ids."""
        fields = batch if isinstance(batch, Mapping) else batch._asdict() if hasattr(batch, "_asdict") else {}
        found = {key: value for key, value in fields.items() if _looks_like_ids(str(key), value)}
        place = {key: value for key, value in (("epoch", epoch), ("batch_index", index)) if value is not None}
        self.remember(place | found)

    def end_step(self, step: int) -> None:
        """The step is over, or a plain loop has logged on it."""
        self._ends += 1
        details, self._coming = self._coming, Details(0, 0, 0.0)
        if self._layers is not None:
            details.outputs = self._layers.take_outputs()
        self._queue(details, step)

    def _add_gradients(self, gradients: LayerNorms) -> None:
        assert self._layers is not None
        details = self._details_for("gradients")
        details.gradients = gradients
        details.may_be_skipped = self._layers.may_be_skipped
        details.is_sharded = self._layers.is_sharded
        self._queue_if_late(details)

    def _details_for(self, kind: str) -> Details:
        comes_after = self._comes_after.setdefault(kind, self._ends == 1) and not self._recorder.driven
        return Details(0, 0, 0.0) if comes_after else self._coming

    def _queue_if_late(self, details: Details) -> None:
        if details is not self._coming:
            self._queue(details, self._recorder.clock.current)

    def _queue(self, details: Details, step: int) -> None:
        if details.remembered or details.outputs or details.gradients:
            details.step, details.time = step, time.time()
            self._recorder.event(lambda *_: details)


def _looks_like_ids(key: str, value: object) -> bool:
    if not _ID.fullmatch(key) or _OF_TOKENS.search(key):
        return False
    if isinstance(value, list | tuple):
        return len(value) <= _MOST_IDS and all(isinstance(one, str | int) for one in value)
    shape = getattr(value, "shape", None)
    return isinstance(value, str | int) if shape is None else len(shape) <= 1 and math.prod(shape) <= _MOST_IDS


class _Room:
    """Copies one call's values, as far as the limit allows. Arrays are copied where they lie."""

    def __init__(self) -> None:
        self.left = limits.REMEMBERED

    def copy(self, value: object, depth: int = 0) -> object:
        shape = getattr(value, "shape", None)
        self.left -= max(len(value) if isinstance(value, str) else 1 if shape is None else math.prod(shape), 1)
        if self.left < 0 or depth > limits.NESTING:
            raise ValueError(f"one call holds {limits.REMEMBERED:,} numbers and characters at most")
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, Mapping):
            return {str(key): self.copy(one, depth + 1) for key, one in value.items()}
        if isinstance(value, list | tuple | set | range):
            return [self.copy(one, depth + 1) for one in value]
        if shape is None:
            return self.copy(str(value), depth + 1)
        is_text = getattr(getattr(value, "dtype", None), "kind", None) in ("U", "S", "O")
        return self.copy(value.tolist(), depth + 1) if is_text else device.copy(value)  # type: ignore[attr-defined]
