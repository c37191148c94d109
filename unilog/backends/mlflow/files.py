"""Stores values as the artifacts of one MLflow run."""

from __future__ import annotations

import inspect
import json
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from unilog.backends.mlflow.writer import PATH_RULES, milliseconds
from unilog.loggables import Artifact, Blob, File, Histogram, HParams, Image, Record, Table, Text
from unilog.loggables.artifact import pinned
from unilog.util.notices import Notices, describe
from unilog.util.text import folder_name, rename

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Run

_THUMBNAIL = (256, 256)
_notices = Notices()


def aim_at_server(run: Run, uri: str) -> None:
    """MLflow 2 sends ``mlflow-artifacts:`` files to the global tracking URI, whichever the client was given."""
    from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository
    from mlflow.store.artifact.mlflow_artifacts_repo import MlflowArtifactsRepository

    knows_uri = "tracking_uri" in inspect.signature(get_artifact_repository).parameters
    if not knows_uri and run.info.artifact_uri.startswith("mlflow-artifacts:"):
        from mlflow.tracking._tracking_service.utils import _artifact_repos_cache  # no public name reaches it

        resolved = MlflowArtifactsRepository.resolve_uri(run.info.artifact_uri, uri)
        _artifact_repos_cache[run.info.run_id] = get_artifact_repository(resolved)


def upload(client: MlflowClient, run_id: str, record: Record) -> None:
    stem = f"step-{record.step:08d}-{record.position:x}"  # one step can have several

    def store(folder: str | None, name: str, data: bytes) -> None:
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, name)).write_bytes(data)
            client.log_artifact(run_id, str(path), folder)

    histograms = {name: value.model_dump() for name, value in record.values.items() if isinstance(value, Histogram)}
    if histograms:
        store("histograms", f"{stem}.json", json.dumps(histograms).encode())
    for name, value in record.values.items():
        key = rename(name, rf"[^A-Za-z0-9_ ./-]|{PATH_RULES}", 120)
        folder = f"{value.kind}/{key}"
        if isinstance(value, HParams):
            store(None, "hparams.json", json.dumps(value.values, indent=2, ensure_ascii=False).encode())
        elif isinstance(value, Image):
            _upload_image(client, run_id, value, key, record)
        elif isinstance(value, Text):
            store(folder, f"{stem}.txt", value.text.encode())
        elif isinstance(value, Table):
            store(folder, f"{stem}.csv", value.to_csv().encode())
        elif isinstance(value, Artifact):
            _upload_artifact(client, run_id, value, folder, stem)
        elif isinstance(value, File):
            store(f"{folder}/{stem}", folder_name(value.name), value.data)
        elif isinstance(value, Blob):
            store(folder, stem + value.suffix, value.data)


def _upload_image(client: MlflowClient, run_id: str, image: Image, key: str, record: Record) -> None:
    """Before 3.11, `log_image` puts ``#`` and ``%`` into file names, which reach a server cut short or changed.

    The web app of those releases also reads names with ``+``, but has no other sign for a slash.
    """
    import mlflow
    from packaging.version import Version  # MLflow depends on it

    picture = image.to_pil()
    stamp = milliseconds(record.time)
    if Version(mlflow.__version__) >= Version("3.11"):
        client.log_image(run_id, picture, key=key, step=record.step, timestamp=stamp, synchronous=True)
        return
    stem = f"images/{key.replace('/', '_')}+step+{record.step}+timestamp+{stamp}+{record.position:x}"
    client.log_image(run_id, picture, artifact_file=f"{stem}.png", synchronous=True)
    thumbnail = picture.copy()
    thumbnail.thumbnail(_THUMBNAIL)
    client.log_image(run_id, thumbnail, artifact_file=f"{stem}+compressed.webp", synchronous=True)
    client.set_tag(run_id, "mlflow.loggedImages", True, synchronous=True)


def _upload_artifact(client: MlflowClient, run_id: str, artifact: Artifact, folder: str, stem: str) -> None:
    with pinned(artifact) as path:
        if path.is_dir():
            client.log_artifacts(run_id, str(path), f"{folder}/{stem}/{folder_name(artifact.name)}")
        else:
            client.log_artifact(run_id, str(path), f"{folder}/{stem}")
    if artifact.replaceable:
        _remove_others(client, run_id, folder, stem)


def _remove_others(client: MlflowClient, run_id: str, folder: str, stem: str) -> None:
    """A failure is not worth a second upload. The next checkpoint tries again."""
    try:
        # The client has no method that deletes, and only it knows how to reach the run's store.
        store = client._tracking_client._get_artifact_repo(run_id)  # noqa: SLF001
        for entry in client.list_artifacts(run_id, folder):
            if entry.path != f"{folder}/{stem}":
                store.delete_artifacts(entry.path)
    except Exception as error:
        _notices.warn((folder, run_id), f"MLflow keeps the replaced checkpoints in {folder} ({describe(error)}).")
