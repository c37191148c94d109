"""Translates the calls that write to an MLflow run. They have the signatures of `MlflowClient`'s, without the run."""

from __future__ import annotations

import json
import os
import posixpath
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from unilog import loggables
from unilog.driver import StandIn, StandInDriver, guarded
from unilog.loggables.artifact import Filing
from unilog.loggables.media import is_picture

Location = str | os.PathLike[str]
CLIENT_CALLS = frozenset({
    "log_artifact", "log_artifacts", "log_batch", "log_dict", "log_figure", "log_image", "log_inputs", "log_metric",
    "log_param", "log_table", "log_text", "set_tag",
})  # fmt: skip


class Calls(StandIn):
    """Writes to the run that `driver` drives, and remembers what a script may ask for again."""

    def __init__(self, driver: StandInDriver) -> None:
        self._driver = driver
        self.params: dict[str, str] = {}
        self.tags: dict[str, str] = {}
        self._tables: dict[str, list[dict[str, object]]] = {}

    @property
    def driver(self) -> StandInDriver:
        """MLflow lets a run that has ended be written to, which here continues it."""
        if self._driver.has_left:
            self._driver = self._driver.reopened()
        return self._driver

    @property
    def last_driver(self) -> StandInDriver:
        """The `driver`, without continuing anything."""
        return self._driver

    # Values

    @guarded
    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None, timestamp: int | None = None) -> None:
        values = {key: float(value) if isinstance(value, str) else value for key, value in metrics.items()}
        driver = self.driver
        driver.record(values, 0 if step is None and driver.owns else step, timestamp and timestamp / 1000)

    def log_metric(
        self, key: str, value: object, timestamp: int | None = None, step: int | None = None, *_: object, **__: object
    ) -> None:
        self.log_metrics({key: value}, step, timestamp)

    @guarded
    def log_params(self, params: Mapping[str, object]) -> None:
        """A param keeps its first value. MLflow would raise for another, which here becomes a tag."""
        new = {}
        for given, value in params.items():
            key, text = str(given), str(value)
            if key not in self.params:
                self.params[key] = text
                new[key] = value if value is None or type(value) in (bool, int, float) else text
            elif self.params[key] != text:
                self.set_tag(f"hparams.{key}", text)
                message = (
                    f"The param {key!r} keeps its first value, as in MLflow. The later one is the tag 'hparams.{key}'."
                )
                self.driver.notices.warn(("param", key), message)
        self.driver.run.log_hparams(new)

    def log_param(self, key: str, value: object, synchronous: object = None) -> object:
        self.log_params({key: value})
        return value

    @guarded
    def set_tags(self, tags: Mapping[str, object]) -> None:
        texts = {str(key): str(value) for key, value in tags.items()}
        self.tags |= texts
        self.driver.tag(texts)

    def set_tag(self, key: str, value: object, synchronous: object = None) -> None:
        self.set_tags({key: value})

    @guarded
    def log_batch(
        self,
        metrics: Iterable[Any] = (),
        params: Iterable[Any] = (),
        tags: Iterable[Any] = (),
        synchronous: object = None,
    ) -> None:
        rows: dict[tuple[int, int], list[dict[str, object]]] = {}
        for metric in metrics:
            alike = rows.setdefault((metric.step, metric.timestamp), [{}])
            alike += [{}] * (metric.key in alike[-1])
            alike[-1][metric.key] = metric.value
        for (step, timestamp), alike in rows.items():
            for row in alike:
                self.log_metrics(row, step, timestamp)
        self.log_params({param.key: param.value for param in params})
        self.set_tags({tag.key: tag.value for tag in tags})

    @guarded
    def log_dataset(self, dataset: Any, context: str | None) -> None:
        """`dataset` is one of ``mlflow.data``, or the entity that stands for it."""
        source = dataset.source if isinstance(dataset.source, str) else dataset.source.to_json()
        fields = json.loads(source) if source.startswith("{") else {"uri": source}
        where = next((fields[key] for key in ("uri", "url", "path") if fields.get(key)), dataset.name)
        self.driver.record({context or "dataset": loggables.Dataset(where, dataset.name, dataset.digest)}, None)

    def log_inputs(self, datasets: Iterable[Any] | None = None, models: object = None) -> None:
        for given in datasets or ():
            context = next((tag.value for tag in given.tags if tag.key == "mlflow.data.context"), None)
            self.log_dataset(given.dataset, context)

    # Files

    @guarded
    def log_artifact(self, local_path: Location, artifact_path: str | None = None) -> None:
        name = Path(os.path.abspath(local_path)).name
        self.driver.keep(local_path, Filing(place=posixpath.join(artifact_path or "", name)))

    @guarded
    def log_artifacts(self, local_dir: Location, artifact_path: str | None = None) -> None:
        self.driver.keep(local_dir, Filing(place=os.fspath(artifact_path or "")))

    def _write(self, place: str, write: Callable[[Path], object], type: str | None = None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            write(path := Path(folder, posixpath.basename(place)))
            self.driver.keep(path, Filing(place=place, type=type))

    def _show(self, place: str, value: object) -> None:
        """Beside its file, a picture or a table is a series, which every tracker shows."""
        self.driver.record({posixpath.splitext(place)[0]: value}, None)

    @guarded
    def log_text(self, text: str, artifact_file: str) -> None:
        self._write(artifact_file, lambda path: path.write_text(text, encoding="utf-8"))

    @guarded
    def log_dict(self, dictionary: object, artifact_file: str) -> None:
        if artifact_file.endswith((".yml", ".yaml")):
            import yaml

            self.log_text(yaml.dump(dictionary, indent=2, default_flow_style=False), artifact_file)
        else:
            self.log_text(json.dumps(dictionary, indent=2, default=str), artifact_file)

    @guarded
    def log_figure(self, figure: Any, artifact_file: str, *, save_kwargs: Mapping[str, object] | None = None) -> None:
        is_page = artifact_file.endswith(".html")
        save = getattr(figure, "savefig", None) or (figure.write_html if is_page else figure.write_image)
        usual = {"include_plotlyjs": "cdn"} if is_page else {}
        self._write(artifact_file, lambda path: save(str(path), **{**usual, **(save_kwargs or {})}))
        self._show(artifact_file, figure)

    @guarded
    def log_image(
        self, image: Any, artifact_file: str | None = None, key: str | None = None, step: int | None = None,
        timestamp: int | None = None, synchronous: object = None,
    ) -> None:  # fmt: skip
        picture = _picture(image)
        if artifact_file is not None:
            self._write(artifact_file, picture.to_pil().save)
            self._show(artifact_file, picture)
        elif key is not None:
            self.log_metrics({key: picture}, step, timestamp)
        else:
            raise TypeError("it needs artifact_file= or key=")

    @guarded
    def log_table(self, data: Any, artifact_file: str) -> None:
        """The rows are added to those that the file has had."""
        if hasattr(data, "to_dict"):
            data = data.to_dict("list")
        columns = {name: list(cells) if _is_column(cells) else [cells] for name, cells in data.items()}
        rows = self._tables.setdefault(artifact_file, [])
        rows += [dict(zip(columns, map(_cell, row), strict=True)) for row in zip(*columns.values(), strict=True)]
        table = loggables.Table(rows)
        self._show(artifact_file, table)
        cells = [[row.get(name) for name in dict.fromkeys(name for row in rows for name in row)] for row in rows]
        text = json.dumps({"columns": table.columns, "data": cells}, default=_plain)
        self._write(artifact_file, lambda path: path.write_text(text, encoding="utf-8"), type="table")


def _picture(image: Any) -> loggables.Image:
    """MLflow takes whole numbers to 255, and fractions to 1."""
    if hasattr(image, "to_pil"):
        return loggables.Image(image.to_pil())
    if not hasattr(image, "dtype"):
        return loggables.Image(image)
    return loggables.Image(image, layout="HWC"[: image.ndim], value_range=(0, 255 if image.dtype.kind in "iu" else 1))


def _is_column(cells: object) -> bool:
    return isinstance(cells, Iterable) and not isinstance(cells, str | bytes | Mapping)


def _cell(value: Any) -> object:
    return _picture(value) if hasattr(value, "to_pil") or is_picture(value) else value


def _plain(cell: Any) -> object:
    return cell.path if isinstance(cell, loggables.Image) else cell.tolist() if hasattr(cell, "tolist") else str(cell)
