"""One attempt's environment, diff and output, each gathered on a thread of its own."""

from __future__ import annotations

import json
import platform
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from unilog.capture import environment, git
from unilog.capture.transcript import Transcript
from unilog.util.notices import Notices, describe
from unilog.util.paths import ENVIRONMENT, attempt_file, write_whole
from unilog.util.printing import Tap
from unilog.util.processes import launch_folder
from unilog.util.threads import start_thread

_OUTPUT = "output.txt"
_PATIENCE = 3.0  # for git, in a large repository on a slow disk
_READ_EVERY = 0.25
_REST = 100  # the output is saved again after this many times as long as saving it took


@dataclass(frozen=True)
class Finished:
    name: str
    file_name: str
    text: str


class Documents:
    """`number` counts the run's attempts from 1. Nothing is gathered before `begin`."""

    def __init__(self, folder: Path, number: int, words: frozenset[str], printed: Tap | None, notices: Notices) -> None:
        self._folder = folder
        self._number = number
        self._words = words
        self._notices = notices
        self._home = folder
        with suppress(FileNotFoundError):  # the working folder may have been deleted
            self._home = launch_folder()
        self._output = None if printed is None else _Output(printed, lambda text: self._save(_OUTPUT, text))
        self._environment: dict[str, object] = {}
        self._seed_of_keras = environment.seed_of_keras()
        self._job = environment.job()
        self._finished: deque[Finished] = deque()
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()  # over the files
        self._closed = False

    def begin(self) -> None:
        self._guarded("The output of an earlier attempt", self._recover_output)
        if "environment" in self._words:
            self._threads += self._start("The environment", self._describe)
        if "diff" in self._words:
            self._threads += self._start("The diff", self._take_diff)
        if self._output is not None:
            self._output.thread = start_thread("output", self._output.follow)

    def _start(self, what: str, work: Callable[[], None]) -> list[threading.Thread]:
        thread = start_thread("capture", lambda: self._guarded(what, work))
        if thread is None:
            self._guarded(what, work)
        return [] if thread is None else [thread]

    def _guarded(self, what: str, work: Callable[[], None]) -> None:
        try:
            work()
        except Exception as error:
            self._notices.problem(("capture", what), f"{what} is not recorded, and training goes on: {describe(error)}")

    def _describe(self) -> None:
        self._amend(
            python=platform.python_version(), packages=environment.packages(), git=None,
            hardware=environment.hardware(), seed=self._seed(), job=self._job,
        )  # fmt: skip
        self._amend(git=git.state(self._home))

    def _seed(self) -> int | None:
        return environment.seed_of_torch() if self._seed_of_keras is None else self._seed_of_keras

    def note_seed(self) -> None:
        """Record the seed again when training begins, since scripts often set it only after `start`."""
        if "environment" in self._words:
            self._guarded("The seed", lambda: self._amend(seed=self._seed()))

    def _amend(self, **facts: object) -> None:
        with self._lock:
            amended = self._environment | facts
            if amended != self._environment and "python" in amended:
                self._write(ENVIRONMENT, json.dumps(amended, indent=2, sort_keys=True))
            self._environment = amended

    def _take_diff(self) -> None:
        text = git.diff(self._home)
        if text is None:
            self._notices.warn("diff", f"No diff is recorded, since git finds no commit in {self._home}.")
        elif text:
            self._finished.append(Finished("diff", "diff.patch", text))

    def _recover_output(self) -> None:
        """Take up the output of attempts that died."""
        for number in range(1, self._number):
            path = attempt_file(self._folder, number, _OUTPUT)
            with suppress(FileNotFoundError):
                self._finished.append(Finished("output", f"output-{number}.txt", path.read_text("utf-8", "replace")))
                path.unlink()

    def _save(self, name: str, text: str) -> None:
        with self._lock:
            self._write(name, text)

    def _write(self, name: str, text: str) -> None:
        if not self._closed:
            with suppress(OSError):  # the journal's writer reports a disk that is full, or a folder that is gone
                path = attempt_file(self._folder, self._number, name)
                path.parent.parent.mkdir(exist_ok=True)
                path.parent.mkdir(exist_ok=True)
                write_whole(path, text.encode(errors="replace"))

    def take(self) -> list[Finished]:
        return [self._finished.popleft() for _ in range(len(self._finished))]

    def settle(self) -> None:
        """Wait a little for the environment and the diff, but only once."""
        deadline = time.monotonic() + _PATIENCE
        while self._threads:
            self._threads.pop().join(max(deadline - time.monotonic(), 0))

    def end(self) -> None:
        """The attempt is over, so its output is complete."""
        self.settle()
        if self._output is not None and (text := self._output.finish()):
            self._finished.append(Finished("output", f"output-{self._number}.txt", text))

    def close(self, ended: bool) -> None:
        """No file is written from now on. If the attempt has `ended` in the journal, its output is there too."""
        with self._lock:
            self._closed = True
        if self._output is not None:
            self._output.stop()
            if ended:
                with suppress(OSError):
                    attempt_file(self._folder, self._number, _OUTPUT).unlink()


class _Output:
    """Keeps the output so far on the disk, for a process that dies."""

    def __init__(self, printed: Tap, save: Callable[[str], None]) -> None:
        self.thread: threading.Thread | None = None
        self._printed = printed
        self._save = save
        self._transcript = Transcript()
        self._stopping = threading.Event()

    def follow(self) -> None:
        unsaved = False
        due = 0.0
        while not self._stopping.wait(_READ_EVERY):
            if text := self._printed.take():
                self._transcript.add(text)
                unsaved = True
            if unsaved and time.monotonic() >= due:
                began = time.thread_time()
                self._save(self._transcript.text())
                unsaved = False
                due = time.monotonic() + _REST * (time.thread_time() - began)

    def stop(self) -> None:
        self._stopping.set()
        if self.thread is not None:
            self.thread.join(_PATIENCE)

    def finish(self) -> str:
        self.stop()
        self._transcript.add(self._printed.take())
        return self._transcript.text()
