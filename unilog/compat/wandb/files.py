"""``wandb.Artifact``, and the files that ``wandb.save`` and ``log_code`` pick."""

from __future__ import annotations

import glob
import inspect
import json
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from pydantic_core import to_jsonable_python

from unilog import loggables
from unilog.compat.wandb.media import translate
from unilog.driver import StandInDriver
from unilog.journal.folder import is_run, users_files
from unilog.loggables.artifact import Filing
from unilog.util import trees
from unilog.util.masking import mask_text
from unilog.util.notices import Notices
from unilog.util.paths import inside

Location = str | os.PathLike[str]
_REFERENCES = "references.json"
_CODE = (".py", "requirements.txt", "Dockerfile", "pyproject.toml")


class Artifact:
    """A named set of files. Each is copied when it is added, and the set goes into the run when it is logged."""

    def __init__(
        self, name: str, type: str, description: str | None = None, metadata: Mapping[str, object] | None = None,
        incremental: bool = False, use_as: object = None, storage_region: object = None,
    ) -> None:  # fmt: skip
        self.name = name
        self.type = type
        self.description = description
        self.metadata = dict(metadata or {})
        self.aliases: list[str] = []
        self.tags: list[str] = []
        self.ttl: object = None
        self.is_logged = False
        self.folder = Path(tempfile.mkdtemp(prefix="unilog-artifact-"), "files")
        self.folder.mkdir()
        self._references: dict[str, str] = {}
        self._notices = Notices()
        weakref.finalize(self, _remove, self.folder.parent, os.getpid())

    @classmethod
    def of(cls, given: Any, name: str | None, type: str | None) -> Artifact:
        """From ours, the real SDK's, or the path of a file or folder."""
        if isinstance(given, Artifact):
            return given
        if isinstance(given, str | os.PathLike):
            artifact = cls(name or Path(given).absolute().name, type or "unspecified")
            (artifact.add_dir if os.path.isdir(given) else artifact.add_file)(given)
            return artifact
        artifact = cls(given.name.partition(":")[0], given.type, given.description, given.metadata)
        for place, entry in given.manifest.entries.items():
            (artifact.add_reference if entry.ref else artifact.add_file)(entry.ref or entry.local_path, place)
        return artifact

    def _place(self, name: Location) -> Path:
        path = inside(self.folder, os.fspath(name).lstrip("/"))
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def add_file(self, local_path: Location, name: Location | None = None, *_: object, **__: object) -> None:
        """Add a file, under `name` or its own."""
        with self._notices.guard(f"Adding {local_path} to the artifact {self.name!r}"):
            shutil.copyfile(local_path, self._place(name or Path(local_path).name))

    def add_dir(self, local_path: Location, name: Location | None = None, *_: object, **__: object) -> None:
        """Add a folder's files, at the top or under `name`."""
        with self._notices.guard(f"Adding {local_path} to the artifact {self.name!r}"):
            scratch = trees.Scratch(self.folder.parent)
            trees.copy(Path(local_path).resolve(strict=True), copy := scratch.path / "copy", skips=is_run)
            for file in list(filter(Path.is_file, copy.rglob("*"))):
                file.replace(self._place(Path(name or "", file.relative_to(copy))))
            scratch.remove()

    @contextmanager
    def new_file(self, name: str, mode: str = "x", encoding: str | None = None) -> Iterator[IO[Any]]:
        """A file to write to."""
        with self._place(name).open(mode, encoding=None if "b" in mode else encoding or "utf-8") as file:
            yield file

    def add_reference(self, uri: str, name: str | None = None, *_: object, **__: object) -> None:
        """Note where data lies, in ``references.json``. It is not read."""
        self._references[name or str(uri).rstrip("/").rpartition("/")[2]] = mask_text(str(uri))
        self._place(_REFERENCES).write_text(json.dumps(self._references, indent=2), encoding="utf-8")

    def add(self, obj: object, name: str, overwrite: bool = False) -> None:
        """Add a table or a medium, as its file."""
        with self._notices.guard(f"Adding {name!r} to the artifact {self.name!r}"):
            value: Any = translate({name: obj}, self._notices)[name]
            if isinstance(value, loggables.Table):
                for cell in value.media().values():
                    self._place(cell.path).write_bytes(cell.data)
                table = {"_type": "table", "columns": value.columns, "data": value.rows}
                text = json.dumps(table, default=lambda cell: cell.path)
                self._place(f"{name}.table.json").write_text(text, encoding="utf-8")
            else:
                self._place(name + Path(value.path).suffix).write_bytes(value.data)

    def __setitem__(self, name: str, obj: object) -> None:
        self.add(obj, name)

    def filing(self, aliases: Iterable[str]) -> Filing:
        """How a tracker is to file it."""
        metadata = json.loads(mask_text(json.dumps(to_jsonable_python(self.metadata, fallback=_plain))))
        return Filing(
            collection=self.name,
            type=self.type,
            description=self.description,
            aliases=tuple(aliases),
            metadata=metadata,
        )

    def save(self, project: str | None = None, settings: object = None) -> None:
        """Log it to the current run, unless it has been logged."""
        from unilog.compat import wandb

        if not self.is_logged:
            wandb.log_artifact(self)

    def link(self, target_path: str, aliases: object = None) -> None:
        """Only W&B can link, once it has the artifact."""
        self.save()
        tell_of_link(target_path, self._notices)

    def finalize(self) -> None:
        """What it holds is fixed when it is logged."""

    def wait(self, timeout: object = None) -> Artifact:
        """It is safe in the run's folder once it has been logged."""
        return self

    def download(self, root: Location | None = None, *_: object, **__: object) -> str:
        """Copy its files into `root`."""
        return os.fspath(shutil.copytree(self.folder, root or Path("artifacts", self.name), dirs_exist_ok=True))

    def __getattr__(self, name: str) -> Any:
        advice = "Only W&B knows that, once it has the artifact: ask wandb.Api().artifact(name)."
        raise AttributeError(f"unilog's stand-in for wandb.Artifact has no {name!r}. {advice}")


def tell_of_link(target: str, notices: Notices) -> None:
    message = f"The artifact is logged, but is not linked to {target!r}. Link it afterwards, with wandb.Api()."
    notices.problem(("link", target), message)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else str(value)


class SavedFiles:
    """The files that are to lie among a run's own on the trackers. Each is logged again once it has changed."""

    def __init__(self, driver: StandInDriver) -> None:
        self._driver = driver
        self._watched: dict[str, Path] = {}  # each glob, with the folder that its files' places start from
        self._logged: dict[str, tuple[int, int]] = {}  # the size and time of the file at each place

    def save(self, pattern: Location, base: Location | None, policy: str) -> list[str]:
        """Returns the files that match now."""
        pattern = os.fspath(pattern)
        absolute = os.path.abspath(pattern)
        root = Path(os.path.abspath(base or "."))
        if Path(absolute).is_relative_to(self._driver.run.dir) and base is None:
            root = self._driver.run.dir
        elif (base is None and os.path.isabs(pattern)) or not Path(absolute).is_relative_to(root):
            root = Path(absolute).parent
        if policy != "now":
            self._watched[absolute] = root
        found = _matches(absolute)
        for path in found if policy != "end" else ():
            self._log(path, root)
        return list(map(str, found))

    def finish(self) -> None:
        """Log what has changed, and what the script has put into the run's folder."""
        for pattern, root in self._watched.items():
            for path in _matches(pattern):
                self._log(path, root)
        folder = self._driver.run.dir
        for path in users_files(folder) if is_run(folder) else ():
            self._log(path, folder)

    def _log(self, path: Path, root: Path) -> None:
        for file in sorted(filter(Path.is_file, path.rglob("*"))) if path.is_dir() else [path]:
            place = file.relative_to(root if file.is_relative_to(root) else file.parent).as_posix()
            found = file.stat()
            if self._logged.get(place) != (found.st_size, found.st_mtime_ns):
                self._logged[place] = (found.st_size, found.st_mtime_ns)
                self._driver.keep(file, Filing(place=place))


def _matches(pattern: str) -> list[Path]:
    return [Path(pattern)] if os.path.exists(pattern) else sorted(map(Path, filter(os.path.exists, glob.glob(pattern))))


def code_in(root: Location, include: Callable[..., bool] | None, exclude: Callable[..., bool] | None) -> Iterator[Path]:
    """The source files under `root`, without those of environments, hidden folders and runs."""
    root = os.path.abspath(root)
    for folder, folders, names in os.walk(root):
        inner = (Path(folder, name) for name in sorted(folders) if not name.startswith(".") and name != "wandb")
        folders[:] = [one.name for one in inner if not is_run(one) and not (one / "pyvenv.cfg").exists()]
        for path in (os.path.join(folder, name) for name in sorted(names)):
            is_included = _asked(include, path, root) if include else path.endswith(_CODE)
            if is_included and not (exclude and _asked(exclude, path, root)):
                yield Path(path)


def _asked(question: Callable[..., bool], path: str, root: str) -> bool:
    """W&B's filters take the path, or the path and the root."""
    return question(path, root) if len(inspect.signature(question).parameters) == 2 else question(path)
