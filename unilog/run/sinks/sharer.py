"""A sharer's sink: it passes values on to the process that writes the run."""

from __future__ import annotations

import secrets
import shutil
from collections.abc import Sequence
from pathlib import Path

from unilog.journal.artifacts import Copy
from unilog.journal.calls import End, Item
from unilog.journal.guests import GuestCall
from unilog.journal.media import files_of
from unilog.journal.summary import Summary
from unilog.run.sharing.ways import Address, ByFolder, ByRay, RunEndedError
from unilog.run.sinks.guest import GuestCalls
from unilog.run.sinks.plain import PlainSink
from unilog.util.notices import Notices, describe


class SharerSink(PlainSink):
    def __init__(self, address: Address, notices: Notices) -> None:
        self.identity = address.identity
        self.summary = Summary()
        self.found = self.summary.progress()
        self._address = address
        self._notices = notices
        self._name = secrets.token_hex(4)
        self._folder = address.folder_for_files()
        self._is_apart = self._folder != address.folder
        if self._is_apart:
            self._folder.mkdir(mode=0o700, exist_ok=True)
        self._way = ByRay(address) if self._is_apart else ByFolder(address)
        self._calls = GuestCalls(self._folder, notices, self._send)

    def write(self, items: Sequence[Item]) -> bool:
        self._calls.write(items)
        if ends := [item for item in items if isinstance(item, End)]:
            self._send([GuestCall.farewell(ends[0].time)])
        return super().write(items)

    def _send(self, calls: Sequence[GuestCall]) -> None:
        calls = [call for call in calls if not call.done]  # the run says when the sharers' steps are complete
        for call in calls:
            call.sharer = self._name
        try:
            if calls:
                self._way.send(calls, self._files(calls) if self._is_apart else [])
        except RunEndedError:
            if any(call.numbers or call.media for call in calls):
                where = (
                    "" if self._is_apart or self._folder.is_dir() else f", or this machine cannot see {self._folder}"
                )
                advice = "Close the run only once its workers are done."
                message = f"The run {self.identity.name} has ended{where}, so a sharer's values are not kept. {advice}"
                self._notices.problem("ended", message)
        except OSError as error:
            self._notices.problem("sharer", f"Some of a sharer's values may be lost: {describe(error)}")

    def _files(self, calls: Sequence[GuestCall]) -> list[Path]:
        found: set[Path] = set()
        for stored in (stored for call in calls for stored in call.media.values()):
            found.update(self._folder / file for file in files_of(stored))
            if "token" in stored:
                found.update(filter(Path.is_file, Copy.model_validate(stored).home(self._folder).rglob("*")))
        return sorted(found)

    def close(self, at_most: float | None, discard: bool = False) -> None:
        if self._is_apart:
            shutil.rmtree(self._folder, ignore_errors=True)
