"""Finds an MLflow run's artifacts, also in a store that was moved, and reads them as media."""

from __future__ import annotations

import csv
import functools
import io
import json
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote, urlparse

from unilog.backends.mlflow.files import WHOLE, aim_at_server
from unilog.importers import decoding
from unilog.importers.items import Medium, Remarks
from unilog.loggables import KINDS, Artifact, File, Histogram, Table, Value
from unilog.util import limits
from unilog.util.masking import without_credentials

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import FileInfo, Run

_IMAGE = re.compile(r"images/(?P<key>.+?)[+%]step[+%](?P<step>-?\d+)[+%]timestamp[+%](?P<time>\d+)[+%].*")
_SENT = re.compile(  # how unilog's own backend stores a value
    r"(?P<kind>histograms|text|table|image|audio|video|file|html)/(?:(?P<key>.+?)/)?"
    r"step-(?P<step>-?\d+)-(?P<position>[0-9a-f]+)(?:\.\w+|/(?P<name>[^/]+))"
)
_WHOLE = re.compile(
    rf"(?P<stem>(?P<kind>\w+)/(?P<key>.+)/step-(?P<step>-?\d+)-(?P<position>[0-9a-f]+)){re.escape(WHOLE)}"
)
_LARGEST = limits.VALUE_BYTES // 8


@dataclass(frozen=True)
class Artifacts:
    sizes: dict[str, int]
    """In bytes, by each file's path."""
    fetch: decoding.Fetch


# Where they lie


def local_path(uri: str) -> Path:
    from urllib.request import url2pathname

    return Path(url2pathname(urlparse(uri).path) if uri.startswith("file:") else uri)


def below(folder: Path) -> dict[str, Path]:
    """The files in `folder`, by their paths in it. No link leads out of it."""
    inside = folder.parent.resolve() / folder.name
    files = (path for path in sorted(folder.rglob("*")) if path.is_file() and path.resolve().is_relative_to(inside))
    return {path.relative_to(folder).as_posix(): path for path in files if path.name != ".DS_Store"}


def of_run_folder(home: Path, uri: str, remarks: Remarks) -> Artifacts | None:
    """The artifacts of a run in an ``mlruns`` folder. `uri` says where they lay when it was written."""
    if any(home.glob("artifacts/*")):
        return _in_folder(home / "artifacts")
    is_own = uri.replace("\\", "/").endswith(f"/{home.parent.parent.name}/{home.parent.name}/{home.name}/artifacts")
    return None if is_own else of_local_store(home.parent.parent.parent, home.name, uri, remarks)


def of_local_store(beside: Path, id: str, uri: str, remarks: Remarks) -> Artifacts | None:
    """The artifacts that a store in the folder `beside` places at `uri`. They may have moved along with it.

    Whoever made the store chose `uri`. So it leads only to a folder that is the run's, and to no web server, which
    would get the user's MLflow token.
    """
    parts = [part for part in re.split(r"[/\\]", unquote(uri)) if part not in ("", "..")]
    scheme = urlparse(uri).scheme
    is_local = len(scheme) < 2 or scheme == "file"  # one letter is a drive
    if parts[-2:] == [id, "artifacts"]:
        tails = [Path(*parts[start:]) for start in range(1, len(parts) - 1)]
        places = [base / tail for base in (beside, beside / "mlartifacts") for tail in tails]
        if found := next(filter(Path.is_dir, places + [local_path(uri)] * is_local), None):
            return _in_folder(found)
    if id in parts and not is_local and scheme not in ("http", "https", "mlflow-artifacts"):
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        bucket = get_artifact_repository(uri)
        return _remote(bucket.list_artifacts, bucket.download_artifacts)
    if not (is_local and local_path(uri).is_relative_to(beside)):  # there, a run without files has no folder
        remarks.notes.append(f"Its artifacts, if it has any, are left out: they lie in {without_credentials(uri)}.")
    return None


def of_server(client: MlflowClient, uri: str, run: Run, remarks: Remarks) -> Artifacts | None:
    id = run.info.run_id
    if urlparse(run.info.artifact_uri).scheme in ("", "file"):  # the client's own disk, or one that it shares
        return of_local_store(Path.cwd(), id, run.info.artifact_uri, remarks)
    aim_at_server(run, uri)
    return _remote(functools.partial(client.list_artifacts, id), functools.partial(client.download_artifacts, id))


def _in_folder(folder: Path) -> Artifacts:
    sizes = {name: path.stat().st_size for name, path in below(folder).items()}
    return Artifacts(sizes, functools.partial(decoding.fetch, folder))


def _remote(entries: Callable[[str | None], list[FileInfo]], download: Callable[[str, str], str]) -> Artifacts:
    def files(folder: str | None) -> Iterator[FileInfo]:
        for entry in entries(folder):
            yield from files(entry.path) if entry.is_dir else [entry]

    def fetch(path: str) -> bytes:
        with tempfile.TemporaryDirectory() as folder:
            return Path(download(path, folder)).read_bytes()

    return Artifacts({file.path: file.file_size or 0 for file in files(None)}, fetch)


# What they hold


def media(artifacts: Artifacts, time: float, is_unilogs: bool, remarks: Remarks) -> list[Medium]:
    """The files as media, by step. One that was logged with no step lies on step 0, under its path."""
    models = {path.parent for path in map(PurePosixPath, artifacts.sizes) if path.name == "MLmodel"}
    remarks.left_out.update(["models"] * len(models))
    wholes = [match for match in map(_WHOLE.fullmatch, artifacts.sizes) if match and is_unilogs]
    found = [
        (
            int(one["position"], 16),
            Medium(int(one["step"]), time, one["key"], functools.partial(_whole, one, artifacts.fetch)),
        )
        for one in wholes
    ]
    shown_parts = tuple(one["stem"] + after for one in wholes for after in "./")
    drawn = {(one["key"], int(one["step"])) for one in wholes}
    for path, size in artifacts.sizes.items():
        load = functools.partial(decoding.of_file, path, artifacts.fetch)
        if path.startswith(shown_parts) or not models.isdisjoint(PurePosixPath(path).parents):
            continue
        if is_unilogs and (sent := _SENT.fullmatch(path)):
            found += [(int(sent["position"], 16), one) for one in _sent(sent, artifacts.fetch, time)]
        elif not path.lower().endswith(decoding.MEDIA_SUFFIXES) or size > _LARGEST:
            remarks.leave_out("files that are large or no media")
        elif (image := _IMAGE.fullmatch(path)) is None:
            found.append((0, Medium(0, time, path, load)))
        elif path.endswith(".png"):  # beside it lies a thumbnail
            name = re.sub("[~#]", "/", image["key"])
            if (name, int(image["step"])) not in drawn:
                found.append((0, Medium(int(image["step"]), int(image["time"]) / 1000, name, load)))
    return [one for _, one in sorted(found, key=lambda pair: (pair[1].step, pair[1].time, pair[0]))]


def _sent(match: re.Match[str], fetch: decoding.Fetch, time: float) -> list[Medium]:
    path = match[0]
    medium = functools.partial(Medium, int(match["step"]), time)
    if match["kind"] == "histograms":  # all of one step
        return [medium(name, functools.partial(_histogram, fetch, path, name)) for name in _json(fetch, path)]
    loaders: dict[str, Callable[[], Value]] = {
        "text": lambda: decoding.text(fetch(path)),
        "table": lambda: _table(fetch(path).decode()),
        "file": lambda: File(decoding.masked(path, fetch(path)), match["name"]),
    }
    return [medium(match["key"] or path, loaders.get(match["kind"], lambda: decoding.of_file(path, fetch)))]


def _whole(match: re.Match[str], fetch: decoding.Fetch) -> Value:
    kind = KINDS[match["kind"]]
    if issubclass(kind, Artifact):  # it would name a file of this machine
        raise ValueError("it is no value")
    return kind.model_validate_json(fetch(match[0]))


@functools.lru_cache(maxsize=1)
def _json(fetch: decoding.Fetch, path: str) -> dict[str, Any]:
    return dict(json.loads(fetch(path)))


def _histogram(fetch: decoding.Fetch, path: str, name: str) -> Histogram:
    return Histogram(**_json(fetch, path)[name])


def _table(text: str) -> Table:
    """The reverse of `Table.to_csv`, which keeps no types, and puts an apostrophe before what looks like a formula."""
    columns, *rows = csv.reader(io.StringIO(text, newline=""))
    cells = [[_text(cell) if cell.startswith("'") else decoding.typed(cell or "None") for cell in row] for row in rows]
    return Table(cells, list(map(_text, columns)))


def _text(cell: str) -> str:
    return re.sub(r"^'(?=\s*[=+@-])", "", cell)
