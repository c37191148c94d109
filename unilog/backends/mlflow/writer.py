"""Translates records into the metrics, params and tags of one MLflow run."""

from __future__ import annotations

import functools
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from unilog.backends.errors import QuotaError
from unilog.backends.mlflow.calls import translated
from unilog.backends.mlflow.curves import Curves
from unilog.loggables import Histogram, HParams, Record
from unilog.loggables.record import split
from unilog.util.notices import tell
from unilog.util.text import rename, shorten

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Run

_PATH_RULES = r"^[/.]|/$|(?<=/)[/.]"
_PARAM_LENGTH = 6_000
_PER_REQUEST = 40  # keeps a request of full-length values below 1 MB
_REFUSALS_IN_A_ROW = 5  # after which the run counts as full
# The web app lists charts by name and by nothing else, which puts these after ``activations/`` and ``gradients/``.
LOSS_COPIES = {"train/loss": "_loss/train", "val/loss": "_loss/val"}
TRAINING_STEP = "_step"
"""A metric beside those that lie on another axis. It says which of them a later rewind takes back."""


@functools.lru_cache(maxsize=2**16)
def key(name: str) -> str:
    return rename(name, rf"[^\w ./-]|{_PATH_RULES}", 240)


def file_key(name: str) -> str:
    return rename(name, rf"[^A-Za-z0-9_ ./-]|{_PATH_RULES}", 120)


def milliseconds(time: float) -> int:
    return round(time * 1000)


class RunWriter:
    """Writes to one run, and remembers which params and tags that has."""

    def __init__(self, client: MlflowClient, run: Run, histogram_curves: Sequence[str] | None, is_shared: bool) -> None:
        """If the run `is_shared`, the user logs to it too."""
        self._is_shared = is_shared
        self.client = client
        self.run_id: str = run.info.run_id
        self._status: str = run.info.status
        self._end_time: int = run.info.end_time or 0
        self._params: dict[str, str] = dict(run.data.params)
        self._tags: dict[str, str] = dict(run.data.tags)
        self._copies_loss = any(copy in run.data.metrics for copy in LOSS_COPIES.values())
        self._curves = Curves(histogram_curves, run.data.metrics)
        self._told_of_tags = False
        self._names: set[str] = set()

    def write(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        metrics = []
        hides_loss = False
        for record in records:
            numbers, objects = split(record)
            self._note_originals(numbers, key)
            self._note_originals(objects, file_key)
            stamp = milliseconds(record.time)
            metrics += [Metric(key(name), number, stamp, record.step) for name, number in numbers.items()]
            if record.x is not None:
                metrics.append(Metric(TRAINING_STEP, record.x.step, stamp, record.step))
            self._curves.meet(key(name) for name, value in objects.items() if isinstance(value, Histogram))
            for name, value in objects.items():
                if isinstance(value, Histogram):
                    metrics += [Metric(*pair, stamp, record.step) for pair in self._curves.of(key(name), value).items()]
                    hides_loss |= name < "train"
                elif isinstance(value, HParams):
                    self._write_hparams(value)
        if hides_loss and not self._copies_loss:
            earlier = [point for name in LOSS_COPIES for point in self.client.get_metric_history(self.run_id, name)]
            self._log_metrics(_loss_copies(earlier))
            self._copies_loss = True
        self._log_metrics(metrics + _loss_copies(metrics) if self._copies_loss else metrics)

    def copy(self, records: Sequence[Record]) -> None:
        """Store metrics of another run under the keys that they have there."""
        from mlflow.entities import Metric

        metrics = []
        for record in records:
            numbers = split(record)[0] | ({} if record.x is None else {TRAINING_STEP: record.x.step})
            metrics += [
                Metric(name, number, milliseconds(record.time), record.step) for name, number in numbers.items()
            ]
        self._log_metrics(metrics)

    def _note_originals(self, names: Mapping[str, object], renamed: Callable[[str], str]) -> None:
        """A name that had to be changed ends in a hash. A tag of that hash holds the original, for an import."""
        if new := names.keys() - self._names:
            self.set_tags({f"unilog.name.{renamed(name)[-8:]}": name for name in new if renamed(name) != name})
            self._names |= new

    def _log_metrics(self, metrics: list[Metric]) -> None:
        self.client.log_batch(self.run_id, metrics=metrics, synchronous=True)

    def _write_hparams(self, hparams: HParams) -> None:
        """A param can never change, so a later value goes to the tag ``hparams.<name>``."""
        self._note_originals(hparams.values, key)
        texts = {key(name): shorten(str(value), _PARAM_LENGTH) for name, value in hparams.values.items()}
        if self._is_shared:
            texts = {name: one if one == self._params.get(name) else _respelled(one) for name, one in texts.items()}
        new = {name: text for name, text in texts.items() if name not in self._params}
        refusal = self._log_what_fits(new, self._log_params)
        changed = {
            f"hparams.{name}": text
            for name, text in texts.items()
            if text != self._params.get(name, text) or f"hparams.{name}" in self._tags
        }
        self.set_tags(changed)
        if refusal is not None:
            left_out = len(texts.keys() - self._params.keys())
            message = f"{left_out:,} of {len(texts):,} were left out of the params, and are only in hparams.json"
            raise (QuotaError if isinstance(refusal, QuotaError) else ValueError)(f"{message}: {refusal}")

    def _log_params(self, params: Mapping[str, str]) -> None:
        from mlflow.entities import Param

        self.client.log_batch(self.run_id, params=[Param(*pair) for pair in params.items()], synchronous=True)
        self._params.update(params)

    def has_tag(self, name: str) -> bool:
        return name in self._tags

    def set_tags(self, tags: Mapping[str, str]) -> None:
        """Tags that MLflow refuses hold back nothing else."""
        new = {name: value for name, value in tags.items() if self._tags.get(name) != value}
        refusal = self._log_what_fits(new, self._log_tags)
        if refusal is not None and not self._told_of_tags:
            self._told_of_tags = True
            left_out = [name for name, value in new.items() if self._tags.get(name) != value]
            tell(logging.WARNING, f"MLflow refuses {len(left_out):,} tags, such as {left_out[0]!r} ({refusal}).")

    def _log_tags(self, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        self.client.log_batch(self.run_id, tags=[RunTag(*pair) for pair in tags.items()], synchronous=True)
        self._tags.update(tags)

    def _log_what_fits(self, items: Mapping[str, str], log: Callable[[Mapping[str, str]], None]) -> Exception | None:
        """Hosted servers limit the number of params and tags. Returns the last refusal, if any item was left out."""
        names = list(items)
        refusal = None
        in_a_row = 0
        for start in range(0, len(names), _PER_REQUEST):
            chunk = {name: items[name] for name in names[start : start + _PER_REQUEST]}
            if self._refusal(log, chunk) is None:
                continue
            for name, value in chunk.items():
                error = self._refusal(log, {name: value})
                refusal = error or refusal
                in_a_row = in_a_row + 1 if error else 0
                if in_a_row == _REFUSALS_IN_A_ROW:
                    return refusal
        return refusal

    def _refusal(self, log: Callable[[Mapping[str, str]], None], items: Mapping[str, str]) -> Exception | None:
        try:
            with translated():
                log(items)
        except QuotaError as error:
            return error
        except ValueError as error:
            self.probe()  # an overloaded server refuses everything
            return error
        return None

    def probe(self) -> None:
        """Make a write that changes nothing. The name is read first, since the user may have given another."""
        self._log_tags({"mlflow.runName": self.client.get_run(self.run_id).data.tags.get("mlflow.runName", "")})

    def reopen(self) -> None:
        if self._status != "RUNNING":
            self.client.update_run(self.run_id, status="RUNNING")
            self._status = "RUNNING"

    def end(self, status: str, time: float) -> None:
        """A run that had ended so already, and was only evaluated since, stays as it is."""
        if self._status != status or self._end_time < milliseconds(time):
            self.client.set_terminated(self.run_id, status, milliseconds(time))
            self._status = status
            self._end_time = milliseconds(time)


def _respelled(text: str) -> str:
    """A list as MLflow's own `log_params` spells it, which would take any other spelling for a change, and raise."""
    with suppress(ValueError):
        if text.startswith("["):
            return shorten(str(json.loads(text)), _PARAM_LENGTH)
    return text


def _loss_copies(metrics: Sequence[Metric]) -> list[Metric]:
    from mlflow.entities import Metric

    losses = (metric for metric in metrics if metric.key in LOSS_COPIES)
    return [Metric(LOSS_COPIES[loss.key], loss.value, loss.timestamp, loss.step) for loss in losses]
