"""Stores values as the artifacts of one MLflow run."""

from __future__ import annotations

import inspect
import io
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.backends.fallbacks import as_text, distinct
from unilog.backends.mlflow.models import RunModels
from unilog.backends.mlflow.writer import file_key, milliseconds
from unilog.loggables import (
    Artifact,
    Blob,
    Counted,
    Dataset,
    File,
    Histogram,
    HParams,
    Image,
    Model,
    Record,
    Table,
    Value,
)
from unilog.loggables.artifact import pinned
from unilog.loggables.record import split
from unilog.util.notices import Notices, describe
from unilog.util.text import folder_name, rename

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

WHOLE = ".unilog.json"
"""Ends the name of a file with all fields of a value of which MLflow shows only a part. An import reads it."""
_TABLES = "mlflow.loggedArtifacts"
_TAG_LENGTH = 5_000
_THUMBNAIL = (256, 256)
_NOT_IN_NAMES = r"[#%?\\\x00-\x1f\x7f]"
_notices = Notices()


def size_of(record: Record) -> int:
    """The bytes of its files."""
    values = split(record)[1].values()
    return sum(one.size if isinstance(one, Artifact) else len(getattr(one, "data", b"")) for one in values)


class RunFiles:
    """Uploads to one run. A value's path is the same each time, so a retry leaves no second copy."""

    def __init__(self, client: MlflowClient, run: Run, uri: str, check: Callable[[str], None]) -> None:
        """`check` raises for an address that may not get files."""
        self._client = client
        self._models = RunModels(client, run, check)
        self._run_id: str = run.info.run_id
        aim_at_server(run, uri)

    def upload(self, record: Record) -> None:
        stem = f"step-{record.step:08d}-{record.position:x}"  # one step can have several
        objects = split(record)[1]
        if histograms := {name: value.model_dump() for name, value in objects.items() if isinstance(value, Histogram)}:
            self.store("histograms", f"{stem}.json", json.dumps(histograms).encode())
        for name, value in objects.items():
            key = file_key(name)
            folder = f"{value.kind}/{key}"
            if isinstance(value, HParams):
                self.store(None, "hparams.json", as_text(value).encode())
            elif isinstance(value, Image):
                self._store_image(value.drawn(), key, record)
            elif isinstance(value, Counted):
                self._store_image(value.drawn(), key, record)
                self.store(folder, f"{stem}.csv", value.table().to_csv().encode())
            elif isinstance(value, Table) and value.media():
                self._store_gallery(value, folder, stem)
            elif isinstance(value, Table):
                self.store(folder, f"{stem}.csv", value.to_csv().encode())
            elif isinstance(value, Dataset):
                self._models.add_input(name, value)
            elif isinstance(value, Model):
                if (model_id := self._models.log(name, value, record.step)) is None:
                    self._store_artifact(value, folder, stem)
                self._models.register(value, model_id, f"{folder}/{stem}/{_allowed(folder_name(value.name))}")
            elif isinstance(value, Artifact):
                self._store_artifact(value, folder, stem)
            elif isinstance(value, File):
                self.store(f"{folder}/{stem}", _allowed(folder_name(value.name)), value.data)
            elif isinstance(value, Blob):
                self.store(folder, stem + value.suffix, value.data)
            elif name not in histograms:
                self.store(folder, f"{stem}.txt", as_text(value).encode())
            if _is_shown_in_part(value):
                self.store(folder, stem + WHOLE, value.model_dump_json().encode())

    def store(self, folder: str | None, name: str, content: bytes | Path) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, name)  # MLflow takes the name from the file
            if isinstance(content, bytes):
                path.write_bytes(content)
            else:
                path = content if content.name == name else shutil.copyfile(content, path)
            self._client.log_artifact(self._run_id, str(path), folder)

    def _store_image(self, image: Image, key: str, record: Record) -> None:
        """Under the names that `log_image` gives from 3.11 on, for the web app, which before that knows no ``~``.

        That method would fail on a thin picture, and store a second copy at each retry.
        """
        import mlflow
        from packaging.version import Version  # MLflow depends on it

        name = key.replace("/", "~" if Version(mlflow.__version__) >= Version("3.11") else "_")
        unique = uuid.uuid5(uuid.NAMESPACE_URL, f"{key} {record.position} {image.path}").hex
        stem = f"{name}+step+{record.step}+timestamp+{milliseconds(record.time)}+{unique}"
        self.store("images", f"{stem}.png", image.data)
        self.store("images", f"{stem}+compressed.webp", _thumbnail(image))
        self._client.set_tag(self._run_id, "mlflow.loggedImages", True, synchronous=True)

    def _store_gallery(self, table: Table, folder: str, stem: str) -> None:
        """A table with media, as `log_table` would store it. That method would double the rows at each retry."""
        rows: list[list[object]] = [list(row) for row in table.rows]
        with tempfile.TemporaryDirectory() as directory:
            for (y, x), cell in table.media().items():
                shown = cell.drawn() if isinstance(cell, Image) else cell
                file = Path(directory, Path(shown.path).name)
                file.write_bytes(shown.data)
                rows[y][x] = path = f"{folder}/{stem}/{file.name}"
                if isinstance(shown, Image):
                    file.with_suffix(".webp").write_bytes(_thumbnail(shown))
                    small = path.removesuffix(".png") + ".webp"
                    rows[y][x] = {"type": "image", "filepath": path, "compressed_filepath": small}
            self._client.log_artifacts(self._run_id, directory, f"{folder}/{stem}")
        self.store(folder, f"{stem}.json", json.dumps({"columns": distinct(table.columns), "data": rows}).encode())
        self._list_table(f"{folder}/{stem}.json")

    def _list_table(self, path: str) -> None:
        """The web app shows a file as a table only if a tag lists it. Once that is full, the earliest give way."""
        listed = json.loads(self._client.get_run(self._run_id).data.tags.get(_TABLES, "[]"))
        if (entry := {"path": path, "type": "table"}) not in listed:
            listed.append(entry)
            while len(json.dumps(listed)) > _TAG_LENGTH:
                del listed[0]
            self._client.set_tag(self._run_id, _TABLES, json.dumps(listed), synchronous=True)

    def _store_artifact(self, artifact: Artifact, folder: str, stem: str) -> None:
        if artifact.filing is not None and artifact.filing.place is not None:
            self._store_at(artifact.filing.place, artifact)
            if artifact.filing.type == "table":
                self._list_table(artifact.filing.place)
            return
        with pinned(artifact) as path:
            if path.is_dir():
                self._store_folder(f"{folder}/{stem}/{_allowed(folder_name(artifact.name))}", path)
            else:
                self._store_missing(f"{folder}/{stem}", [path])
        if artifact.replaceable:
            self._remove_others(folder, stem)

    def _store_at(self, place: str, artifact: Artifact) -> None:
        """In place of whatever lies there."""
        parts = [_allowed(part) for part in place.split("/") if part]
        with pinned(artifact) as path:
            if not path.is_dir():
                self.store("/".join(parts[:-1]) or None, parts[-1], path)
            elif all(_allowed(one.name) == one.name for one in path.rglob("*")):
                self._client.log_artifacts(self._run_id, str(path), "/".join(parts) or None)
            else:
                for file in filter(Path.is_file, path.rglob("*")):
                    *inner, name = map(_allowed, file.relative_to(path).parts)
                    self.store("/".join([*parts, *inner]) or None, name, file)

    def _store_folder(self, folder: str, path: Path) -> None:
        """In one call, which some stores serve in parallel, unless a name must change or a part is there already."""
        if all(_allowed(one.name) == one.name for one in path.rglob("*")) and not self._sizes(folder):
            self._client.log_artifacts(self._run_id, str(path), folder)
            return
        for directory, _, names in os.walk(path):
            inner = map(_allowed, Path(directory).relative_to(path).parts)
            self._store_missing("/".join([folder, *inner]), [Path(directory, name) for name in names])

    def _sizes(self, folder: str) -> dict[str, int | None]:
        try:
            return {entry.path: entry.file_size for entry in self._client.list_artifacts(self._run_id, folder)}
        except Exception:  # a store may take files and list none. An outage shows in the upload
            return {}

    def _store_missing(self, folder: str, paths: list[Path]) -> None:
        """Pass over the files that an earlier try has stored, even if its answer never came."""
        sizes = self._sizes(folder)
        for path in paths:
            if sizes.get(f"{folder}/{_allowed(path.name)}") != path.stat().st_size:
                self.store(folder, _allowed(path.name), path)

    def _remove_others(self, folder: str, stem: str) -> None:
        """Delete the series' earlier checkpoints. A failure is not worth a second upload: the next tries again."""
        try:
            # The client has no method that deletes, and only it knows how to reach the run's store.
            store = self._client._tracking_client._get_artifact_repo(self._run_id)  # noqa: SLF001
            for entry in self._client.list_artifacts(self._run_id, folder):
                if entry.path != f"{folder}/{stem}":
                    store.delete_artifacts(entry.path)
        except Exception as error:
            message = f"MLflow keeps the replaced checkpoints in {folder} ({describe(error)})."
            _notices.warn((folder, self._run_id), message)


def _is_shown_in_part(value: Value) -> bool:
    if isinstance(value, Image):
        return bool(value.masks or value.boxes or value.caption)
    return isinstance(value, Counted | Dataset) or (isinstance(value, Table) and bool(value.media()))


def _thumbnail(image: Image) -> bytes:
    picture = image.to_pil()
    picture.thumbnail(_THUMBNAIL)
    picture.save(thumbnail := io.BytesIO(), "WEBP")
    return thumbnail.getvalue()


def _allowed(name: str) -> str:
    """A file's name, without what a server refuses or reads as part of a URL. Its ending stays."""
    stem, ending = os.path.splitext(name)
    if re.search(_NOT_IN_NAMES, ending):
        return rename(name, _NOT_IN_NAMES, 255)
    return rename(stem, _NOT_IN_NAMES, 255 - len(ending)) + ending


def aim_at_server(run: Run, uri: str) -> None:
    """MLflow 2 sends ``mlflow-artifacts:`` files to the global tracking URI, whichever the client was given."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

    knows_uri = "tracking_uri" in inspect.signature(get_artifact_repository).parameters
    if not knows_uri and run.info.artifact_uri.startswith("mlflow-artifacts:"):
        from mlflow.tracking._tracking_service.utils import _artifact_repos_cache  # no public name reaches it

        resolved = MlflowArtifactsRepository.resolve_uri(run.info.artifact_uri, uri)
        _artifact_repos_cache[run.info.run_id] = get_artifact_repository(resolved)
