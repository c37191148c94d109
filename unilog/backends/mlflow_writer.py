"""Translates records into calls on one MLflow run."""

from __future__ import annotations

import functools
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unilog.backends.errors import CredentialsError
from unilog.loggables import File, Histogram, HParams, Image, Record, Table, Text
from unilog.loggables.record import split
from unilog.util.text import folder_name, rename, shorten

_PATH_RULES = r"^[/.]|/$|(?<=/)[/.]"
_QUANTILES = {"p05": 0.05, "p25": 0.25, "p50": 0.5, "p75": 0.75, "p95": 0.95}
_PARAM_LENGTH = 6_000


@functools.lru_cache(maxsize=2**16)
def key(name: str) -> str:
    return rename(name, rf"[^\w ./-]|{_PATH_RULES}", 240)


def _file_key(name: str) -> str:
    return rename(name, rf"[^A-Za-z0-9_ ./-]|{_PATH_RULES}", 120)


@contextmanager
def translated(missing: type[Exception] | None = None) -> Iterator[None]:
    """Raise MLflow's errors as delivery understands them."""
    try:
        yield
    except Exception as error:
        code = getattr(error, "error_code", None)
        answered = re.search(r"failed with error code (\d+)", str(error))
        status = int(answered[1]) if answered else getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403) or code in ("UNAUTHENTICATED", "PERMISSION_DENIED", "CUSTOMER_UNAUTHORIZED"):
            raise CredentialsError(f"check MLFLOW_TRACKING_USERNAME, _PASSWORD or _TOKEN ({error})") from error
        if missing and code == "RESOURCE_DOES_NOT_EXIST":
            raise missing from error
        if status in (400, 413) or code in ("INVALID_PARAMETER_VALUE", "BAD_REQUEST"):
            raise ValueError(str(error)) from error
        raise


class RunWriter:
    def __init__(self, client: Any, run: Any) -> None:
        self.client, self.run_id = client, run.info.run_id
        self._params: dict[str, str] = dict(run.data.params)
        self._tags: dict[str, str] = dict(run.data.tags)
        self._images: set[tuple[int, str]] = set()  # sent by a write that then failed; a repeat would add a second

    def write(self, records: Sequence[Record]) -> None:
        from mlflow.entities import Metric

        metrics = []
        for record in records:
            numbers, objects = split(record)
            stamp = round(record.time * 1000)
            metrics += [Metric(key(name), number, stamp, record.step) for name, number in numbers.items()]
            histograms = {name: value for name, value in objects.items() if isinstance(value, Histogram)}
            for name, value in objects.items():
                if name in histograms:
                    metrics += [Metric(f"{key(name)}/{k}", v, stamp, record.step) for k, v in _curves(value).items()]
                else:
                    self._write_object(record, name, value)
            if histograms:
                bins = json.dumps({name: value.model_dump() for name, value in histograms.items()})
                self._upload("histograms", f"{_stem(record)}.json", bins.encode())
        self.client.log_batch(self.run_id, metrics=metrics, synchronous=True)
        self._images.clear()

    def _write_object(self, record: Record, name: str, value: Any) -> None:
        folder = f"{value.kind}/{_file_key(name)}"
        if isinstance(value, HParams):
            self._write_hparams(value)
        elif isinstance(value, Image):
            if (record.position, name) not in self._images:
                stamp = round(record.time * 1000)
                with _artifact_store():
                    self.client.log_image(
                        self.run_id, value.to_pil(), key=_file_key(name), step=record.step, timestamp=stamp,
                        synchronous=True,
                    )  # fmt: skip
                self._images.add((record.position, name))
        elif isinstance(value, Text):
            self._upload(folder, f"{_stem(record)}.txt", value.text.encode())
        elif isinstance(value, Table):
            self._upload(folder, f"{_stem(record)}.csv", value.to_csv().encode())
        elif isinstance(value, File):
            self._upload(f"{folder}/{_stem(record)}", folder_name(value.name), value.data)
        else:
            self._upload(folder, _stem(record) + value.suffix, value.data)

    def _write_hparams(self, hparams: HParams) -> None:
        """A param can never change, so a later value goes to the tag ``hparams.<name>``."""
        from mlflow.entities import Param

        texts = {key(name): shorten(str(value), _PARAM_LENGTH) for name, value in hparams.values.items()}
        new = [(name, text) for name, text in texts.items() if name not in self._params]
        for start in range(0, len(new), 40):  # keeps a request of full-length values below 1 MB
            chunk = new[start : start + 40]
            self.client.log_batch(self.run_id, params=[Param(*pair) for pair in chunk], synchronous=True)
            self._params.update(chunk)
        changed = (
            name for name, text in texts.items() if text != self._params[name] or f"hparams.{name}" in self._tags
        )
        self.set_tags({f"hparams.{name}": texts[name] for name in changed})
        self._upload(None, "hparams.json", json.dumps(hparams.values, indent=2, ensure_ascii=False).encode())

    def set_tags(self, tags: Mapping[str, str]) -> None:
        from mlflow.entities import RunTag

        new = [RunTag(name, value) for name, value in tags.items() if self._tags.get(name) != value]
        self.client.log_batch(self.run_id, tags=new, synchronous=True)
        self._tags.update(tags)

    def probe(self) -> None:
        from mlflow.entities import RunTag

        name = RunTag("mlflow.runName", self._tags.get("mlflow.runName", ""))
        self.client.log_batch(self.run_id, tags=[name], synchronous=True)

    def end(self, status: str) -> None:
        self.client.set_terminated(self.run_id, status)

    def _upload(self, folder: str | None, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, name)).write_bytes(data)
            with _artifact_store():
                self.client.log_artifact(self.run_id, str(path), folder)


@contextmanager
def _artifact_store() -> Iterator[None]:
    """An artifact store that this machine cannot use at all must not hold back the metrics."""
    try:
        yield
    except Exception as error:
        if isinstance(error, ImportError | PermissionError) or "Credentials" in type(error).__name__:
            raise ValueError(f"the artifact store cannot be used: {error}") from error
        raise


def _stem(record: Record) -> str:
    return f"step-{record.step:08d}-{record.position:x}"  # one step can have several


def _curves(histogram: Histogram) -> dict[str, float]:
    curves = {label: histogram.quantile(q) for label, q in _QUANTILES.items()}
    curves |= {"min": histogram.min, "max": histogram.max, "nonfinite": histogram.nonfinite or None}
    return {label: value for label, value in curves.items() if value is not None}
