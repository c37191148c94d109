"""Artifacts in a run's folder: each is a copy at ``artifacts/<token>/<name>``, which never changes."""

from __future__ import annotations

import functools
import os
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from unilog.journal.entries import Media, decode
from unilog.journal.folder import ARTIFACTS, journal_path, remove_if_empty
from unilog.journal.reader import first_start
from unilog.loggables import Artifact, Model, Value
from unilog.loggables.artifact import REPLACED, Filing
from unilog.loggables.base import Fields
from unilog.loggables.model import saver_of
from unilog.util import remote, trees
from unilog.util.addresses import is_mirrored
from unilog.util.notices import Notices, describe
from unilog.util.paths import inside


@dataclass(frozen=True)
class Score:
    """How good a checkpoint is. A lower `loss` is better, so a series that should rise is negated."""

    series: str
    loss: float


@dataclass(frozen=True)
class Registration:
    """Where in the registry a model goes, if anywhere."""

    registered_as: str | None
    alias: str | None


class Copy(BaseModel):
    """What the journal says of an artifact."""

    model_config = ConfigDict(frozen=True)

    token: str = Field(pattern=r"^[0-9a-f]+$")
    name: str = Field(pattern=r"^[^/]+$")
    size: int
    replaceable: bool = False
    score: Score | None = None
    model: Registration | None = None
    """Given if it is a model."""
    filing: Filing | None = None

    @property
    def location(self) -> str:
        return f"{ARTIFACTS}/{self.token}/{self.name}"

    def home(self, folder: Path) -> Path:
        return inside(folder, f"{ARTIFACTS}/{self.token}")

    def is_replaced(self, folder: Path) -> bool:
        return self.replaceable and self.home(folder).with_suffix(REPLACED).exists()

    def is_elsewhere(self, folder: Path) -> bool:
        """Whether only the run's bucket can have it."""
        return is_mirrored(folder) and not self.home(folder).exists()

    def is_gone(self, folder: Path) -> bool:
        """Whether it has been replaced, or its machine has vanished before the bucket had it."""
        if self.is_replaced(folder):
            return True
        with suppress(OSError):
            home = self.home(folder)
            return self.is_elsewhere(folder) and sum(remote.patiently(lambda: remote.sizes(home)).values()) != self.size
        return False

    def fields(self, folder: Path) -> Fields:
        """The fields of the `Artifact` that readers get. Raises if the copy is missing, or leads out of the run."""
        path = inside(folder, self.location)
        if self.name in (".", ".."):
            raise OSError(f"{path} is no artifact")
        try:
            if trees.check_plain(path) < self.size:
                raise OSError(f"{path} is only partly copied")
        except OSError:
            if not self.is_replaced(folder) and not self.is_elsewhere(folder):
                raise
        fields = {"path": path.absolute(), "name": self.name, "size": self.size, "replaceable": self.replaceable}
        return {**fields, "filing": self.filing, **({} if self.model is None else asdict(self.model))}


class Staged(Value):
    """A copy on its way to the journal. If it never gets there, it goes with its scratch folder."""

    model_config = ConfigDict(arbitrary_types_allowed=True)

    described: Copy
    scratch: trees.Scratch

    def move_into(self, folder: Path) -> None:
        """Move the copy into a run. A checkpoint may have changed the run since the call, or since an earlier move."""
        first_run = self.scratch.path.parent
        staged = self.scratch.path / self.described.token
        source = staged if staged.exists() else self.described.home(first_run)
        target = self.described.home(folder)
        if source != target:
            target.parent.mkdir(exist_ok=True)
            shutil.move(source, target)
        self.scratch.remove()
        if first_run != folder:
            remove_if_empty(first_run / ARTIFACTS)
            remove_if_empty(first_run)


def stage(
    key: str, artifact: Artifact, folder: Path, notices: Notices, replaceable: bool = False, score: Score | None = None,
    filing: Filing | None = None,
) -> Staged | None:  # fmt: skip
    """Copy what is there now, for the run in `folder`. If that fails, it warns and leaves nothing."""
    scratch = None
    token = os.urandom(8).hex()
    save = saver_of(artifact) if isinstance(artifact, Model) else None
    try:
        source = artifact.place
        is_remote = is_mirrored(source) and not source.exists()
        if save is None and not is_remote and not source.is_file() and not source.is_dir():
            raise ValueError(f"there is no file or folder {source}")
        scratch = trees.Scratch(folder)
        target = scratch.path / token / artifact.name
        target.parent.mkdir()
        if is_remote:
            copied = trees.Copied(remote.download(source, target))
        elif save is None:
            copied = trees.copy(source, target, functools.partial(_is_ours, folder.resolve()))
        else:
            copied = _saved(save, target)
    except (OSError, ValueError, ImportError) as error:
        if scratch is not None:
            scratch.remove()
        copying = isinstance(error, OSError)
        notices.skipped(key, f"it could not be copied into {folder} ({error})" if copying else error)
        return None
    if copied.left_out is not None:
        message = f"{key!r} leaves out {copied.left_out}, and any other link that leads to no file within its folder."
        notices.warn(("left out", key), message)
    model = Registration(artifact.registered_as, artifact.alias) if isinstance(artifact, Model) else None
    described = Copy(
        token=token,
        name=artifact.name,
        size=copied.size,
        replaceable=replaceable,
        score=score,
        model=model,
        filing=filing,
    )
    return Staged(described=described, scratch=scratch)


def _saved(save: Callable[[Path], None], target: Path) -> trees.Copied:
    try:
        save(target)
    except Exception as error:  # of the model's own code, or of its framework
        raise ValueError(f"it could not be saved ({describe(error)})") from error
    return trees.Copied(sum(file.stat().st_size for file in target.rglob("*") if file.is_file()))


def _is_ours(run: Path, path: Path) -> bool:
    """Whether `path` holds runs' own files, with which each artifact of a project would hold all before it."""
    is_upload = path.parts[-2:] == ("artifacts", "artifact") and not {"mlruns", "mlartifacts"}.isdisjoint(path.parts)
    owner = path.parent if path.name == ARTIFACTS else path
    return is_upload or owner == run or _has_begun(owner)


def _has_begun(folder: Path) -> bool:
    """Whether it is a run, and no folder of the user's with a file that is called like a journal."""
    try:
        return first_start(folder) is not None
    except (OSError, ValueError):
        return False


def share(copy: Copy, parent: Path, fork: Path) -> None:
    """Give a fork the copy, or the note that it was replaced."""
    target = copy.home(fork)
    target.parent.mkdir(exist_ok=True)
    if copy.is_replaced(parent):
        _note_replaced(target)
    elif not target.exists():
        scratch = trees.Scratch(fork)
        trees.share(copy.home(parent), scratch.path / copy.token)
        (scratch.path / copy.token).rename(target)
        scratch.remove()


def remove_replaced(copy: Copy, folder: Path) -> None:
    """Remove a checkpoint's copy in one move, so that nobody finds half of it."""
    home = copy.home(folder)
    if home.exists():
        _note_replaced(home)
        scratch = trees.Scratch(folder)
        home.rename(scratch.path / copy.token)
        scratch.remove()
    elif is_mirrored(folder):
        _note_replaced(home)


def _note_replaced(home: Path) -> None:
    home.parent.mkdir(exist_ok=True)
    inside(home.parent, home.name + REPLACED).touch()


@dataclass(frozen=True)
class Logged:
    offset: int
    line: Media
    copy: Copy


class Finder:
    """Reads a journal's lines of artifacts, and decodes no other."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._offset = 0

    def further(self) -> Iterator[Logged]:
        """The artifacts since the last call, whether or not a rewind has taken them back."""
        with journal_path(self.folder).open("rb") as file:
            file.seek(self._offset)
            for text in file:
                if not text.endswith(b"\n"):
                    return
                offset = self._offset
                self._offset += len(text)
                if b'"artifact":' in text and (logged := _logged(offset, text)) is not None:
                    yield logged


class LatestCopies:
    """Keeps only the latest copy of each series whose copies are replaceable. Any thread may use it."""

    def __init__(self) -> None:
        self._finder: Finder | None = None
        self._logged: list[Logged] = []
        self._lock = threading.RLock()

    def logged(self, folder: Path) -> list[Logged]:
        """The artifacts of the run in `folder`, without those that `remove_replaced` is done with."""
        with self._lock:
            if self._finder is None or self._finder.folder != folder:
                self._finder, self._logged = Finder(folder), []
            self._logged += self._finder.further()
            return list(self._logged)

    def remove_replaced(self, folder: Path) -> None:
        """Remove each copy for which the journal has the line of one that replaces it."""
        with self._lock:
            latest: dict[str, Logged] = {}
            for logged in self.logged(folder):
                name = logged.line["name"]
                if logged.copy.replaceable:
                    if name in latest:
                        remove_replaced(latest[name].copy, folder)
                    latest[name] = logged
            self._logged = list(latest.values())


def _logged(offset: int, text: bytes) -> Logged | None:
    try:
        line = decode(text)
        if line["t"] == "media" and "artifact" in line:
            return Logged(offset, line, Copy.model_validate(line["artifact"]))
    except ValueError:  # damaged
        pass
    return None
