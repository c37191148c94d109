"""A W&B run in the trainer's own process, which others can end: the user's `wandb.run`, or a sweep trial's."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from unilog.backends.base import RunInfo
from unilog.backends.errors import PermanentError, Resend
from unilog.backends.wandb.printed import Printed
from unilog.backends.wandb.rows import POSITION, LastRow, Row
from unilog.backends.wandb.session import Past, Session
from unilog.backends.wandb.target import Labels

if TYPE_CHECKING:
    import wandb

_guests: defaultdict[str, set[str]] = defaultdict(set)  # for each W&B id, the runs of this process that wrote there


def users_run() -> wandb.Run | None:
    """The SDK's current run in this process. If the script has not imported the SDK, there is none."""
    return vars(sys.modules["wandb"]).get("run") if sys.modules.get("wandb") else None


def holds_parent(info: RunInfo, id: str | None, run: wandb.Run | None) -> bool:
    """Whether `info` is a fork, and the W&B run `id`, which is `run` if that is open, may be its parent's."""
    if "parent" not in info.tags or id is None:
        return False
    return info.tags["parent"] in _guests[id] or bool(run and run.resumed and run.summary.get(POSITION) is not None)


class SharedRun:
    """Has our values written before anyone finishes `run`.

    Only a run that is `owned` is labelled and ended by us. W&B's log of it gets what is `printed`.
    """

    progress = 0

    def __init__(
        self, run: wandb.Run, info: RunInfo, flush: Callable[[], None], owned: bool, printed: Printed | None = None
    ) -> None:
        self._printed = printed
        self.run = run
        self._owned = owned
        self._session: Session | None = None
        self._ended = False
        self._link = f"offline, in {run.dir}" if run.offline or run.disabled else str(run.url)
        _guests[run.id].add(info.id)
        finish = run.finish

        def finish_after_flush(*args: object, **kwargs: object) -> None:
            flush()
            if self._session is not None:
                self._session.uploads.finish()
            self._ended = True
            finish(*args, **kwargs)

        self._finish = finish
        run.finish = finish_after_flush

    def address(self) -> dict[str, str]:
        """What `unilog sync` needs to find this run again."""
        return {"id": self.run.id, "entity": self.run.entity, "project": self.run.project}

    def open(self, continued: bool) -> str:
        """Begin to write, and say where the run can be seen. It is `continued` if it was sent to W&B before."""
        with self._lasting():
            if self._session is None:
                self._session = Session(
                    self.run, Past(None if continued and self.run.resumed else LastRow()), shared=True
                )
            self._session.check()
        return self._link

    def write(self, rows: Sequence[Row]) -> None:
        """Hand the rows to the SDK."""
        assert self._session is not None
        with self._lasting():
            self._session.write(rows)
        self._write_printed(to_the_end=False)

    def _write_printed(self, to_the_end: bool) -> None:
        text = self._printed.take(to_the_end) if self._printed else ""
        if text and hasattr(self.run, "write_logs"):  # older SDKs have only their own capture, which masks nothing
            self.run.write_logs(text)

    def relabel(self, labels: Labels) -> None:
        """Replace the tags and notes of a run that we opened."""
        if self._owned and self._session and not self._ended:
            self._session.relabel(labels)

    def disown(self) -> None:
        """Leave the run open, for the one of ours that comes next."""
        self._owned = False

    def finish(self, exit_code: int) -> None:
        """End a run that we opened. Raises if the SDK is known to have lost something."""
        assert self._session is not None
        self.run.finish = self._finish
        self._write_printed(to_the_end=True)
        with self._lasting():
            if self._owned and not self._ended:
                self._ended = True
                self._session.finish(exit_code)
            elif not self._ended:
                self._session.uploads.finish()
            self._session.check_files()

    def abandon(self) -> None:
        """The SDK is not ours to end."""
        if self._printed:
            self._printed.stop()

    @contextmanager
    def _lasting(self) -> Iterator[None]:
        """This run cannot be opened a second time, so what it has lost is left to `unilog sync`."""
        from wandb.errors import UsageError

        try:
            yield
        except (Resend, TimeoutError) as error:
            raise PermanentError(str(error)) from None
        except UsageError:
            if not self._ended:
                raise
            raise PermanentError(f"its run {self.run.id} was finished before this one") from None
