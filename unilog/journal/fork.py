"""Copies a run's history up to a step into another run's journal, so that the fork stands alone."""

from __future__ import annotations

import re
from pathlib import Path
from typing import cast

from unilog.journal import artifacts, lines, media
from unilog.journal.entries import Entry
from unilog.journal.folder import ARTIFACTS
from unilog.journal.packing import Packer, Unpacking, each_line
from unilog.journal.reader import Reader
from unilog.journal.rewinds import Rewind, Rewinds
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.util import remote, trees
from unilog.util.addresses import is_mirrored
from unilog.util.notices import Notices, describe
from unilog.util.paths import inside

_DECODED_STEPS = 1_000
_COPY_PATIENCE = 600.0  # a store tells nothing of its progress while it copies a checkpoint
_NUMBERS = re.compile(rb'\{"t":"(?:scalars|packed)","step":(\d+),(?:"names":(\d+),)?')


def copy_history(parent: Path, step: int, writer: Writer, notices: Notices) -> None:
    """Append what survives of `parent` up to `step`: values, epochs and media, but not its hyperparameters or tags.

    Decoding a million lines would take many seconds. So plain lines of numbers are judged by their step alone, and
    only those of the last steps go into the fork's summary.
    """
    summary = Summary.load(parent)
    rewinds = Rewinds([*summary.rewinds, Rewind(summary.offset, step, before=summary.offset)])
    reader = Reader(parent)
    decoded_from = step - _DECODED_STEPS
    far: dict[str, str] = {}  # the files that only the parent's bucket has, each with its series
    while chunk := reader.read_raw(summary.offset):
        untouched_below = min(decoded_from, rewinds.first_step_touched(chunk[0][0]))
        copies: list[tuple[Unpacking | None, bytes]] = []
        new: list[tuple[Unpacking | None, bytes]]
        end = writer.summary.offset
        for offset, line in chunk:
            plain = _NUMBERS.match(line) if b'"at":' not in line else None
            if plain and int(plain[1]) > step:
                continue
            if plain and int(plain[1]) < untouched_below:
                new = [(None, one) for one in _renamed(line, plain, offset, reader, writer.packer, end)]
            else:
                decoded = each_line(reader.decoded([(offset, line)]))
                entries = [left for _, entry in decoded if (left := _inherited(rewinds, offset, entry))]
                for entry in entries:
                    _copy_media(entry, parent, writer.folder, far, notices)
                new = list(writer.packer.pack(entries, end))
            copies += new
            end += sum([len(one) for _, one in new])
        writer.write(copies, is_whole=False)
    _copy_in_bucket(far, parent, writer.folder, notices)
    if decoded_from > 0:
        writer.summary.reach.assume(summary.reach.run_steps, decoded_from - 1)


def _renamed(line: bytes, head: re.Match[bytes], offset: int, reader: Reader, packer: Packer, end: int) -> list[bytes]:
    """A plain line for the fork's journal at `end`. A packed one refers to a line of names, which may come first."""
    if head[2] is None:
        return [line]
    try:
        at, naming = packer.name(reader.names_at(int(head[2]), before=offset), end)
    except ValueError:  # damaged
        return []
    return [*filter(None, [naming]), b"%b%d%b" % (line[: head.start(2)], at, line[head.end(2) :])]


def _inherited(rewinds: Rewinds, offset: int, entry: Entry) -> Entry | None:
    """What the fork gets of a line."""
    if entry["t"] == "media" and lines.is_beside(entry) and entry["value"].get("kind") == "file":
        return None  # the diff, output and stacks of the parent's processes
    if entry["t"] in ("start", "rewind", "end") or (entry["t"] == "flush" and not lines.is_pause(entry)):
        entry = lines.inherited(entry)
    elif entry["t"] not in ("series", "scalars", "media", "epoch", "flush", "carried", "axes", "incident"):
        return None
    left = rewinds.surviving(offset, entry)
    return left and cast(Entry, {"t": left["t"], **left})  # in the order that `_NUMBERS` expects


def _copy_media(entry: Entry, parent: Path, fork: Path, far: dict[str, str], notices: Notices) -> None:
    """Media never change, so the two runs can share the bytes."""
    if entry["t"] != "media":
        return
    try:
        if "artifact" in entry:
            copy = artifacts.Copy.model_validate(entry["artifact"])
            if copy.is_elsewhere(parent) and not copy.is_replaced(parent):
                far[f"{ARTIFACTS}/{copy.token}"] = entry["name"]
            else:
                artifacts.share(copy, parent, fork)
        for file in media.files_of(entry["value"]):
            target = inside(fork, file)
            if is_mirrored(parent) and not inside(parent, file).exists():
                far[file] = entry["name"]
            elif not target.exists():
                target.parent.mkdir(exist_ok=True)
                trees.share(inside(parent, file), target)
    except (OSError, ValueError) as error:
        notices.skipped(entry["name"], f"it could not be copied from the parent run ({describe(error)})")


def _copy_in_bucket(far: dict[str, str], parent: Path, fork: Path, notices: Notices) -> None:
    def copy(relative: str) -> None:
        try:
            remote.copy(parent / relative, fork / relative)
        except FileNotFoundError as error:
            notices.skipped(far[relative], f"it could not be copied from the parent run ({error})")

    try:
        remote.each(copy, list(far), _COPY_PATIENCE)
    except OSError as error:
        notices.problem("far", f"The fork lacks some of its parent's media and artifacts. {error}")
