"""Copies a run's history up to a step into another run's journal, so that the fork stands alone."""

from __future__ import annotations

import re
from pathlib import Path

from unilog.journal import artifacts, lines
from unilog.journal.entries import Entry, decode, encode
from unilog.journal.folder import journal_path
from unilog.journal.rewinds import Rewind, Rewinds
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.util import trees
from unilog.util.notices import Notices, describe
from unilog.util.paths import inside

_CHUNK = 2**20
_DECODED_STEPS = 1_000
_PLAIN_SCALARS = re.compile(rb'\{"t":"scalars","step":(\d+),')


def copy_history(parent: Path, step: int, writer: Writer, notices: Notices) -> None:
    """Append what survives of `parent` up to `step`: values, epochs and media, but not its hyperparameters or tags.

    Decoding a million lines would take many seconds. So plain lines of scalars are judged by their step alone, and
    only those of the last steps go into the fork's summary.
    """
    summary = Summary.load(parent)
    rewinds = Rewinds([*summary.rewinds, Rewind(summary.offset, step, before=summary.offset)])
    decoded_from = step - _DECODED_STEPS
    offset = 0
    with journal_path(parent).open("rb") as file:
        while offset < summary.offset and (chunk := file.readlines(_CHUNK)):
            untouched_below = min(decoded_from, rewinds.first_step_touched(offset))
            entries: list[Entry | None] = []
            encoded: list[bytes] = []
            for line in chunk:
                if offset >= summary.offset:
                    break
                plain = _PLAIN_SCALARS.match(line) if b'"at":' not in line else None
                if plain and int(plain[1]) < untouched_below:
                    entries.append(None)
                    encoded.append(line)
                elif not (plain and int(plain[1]) > step) and (entry := _inherited(rewinds, offset, line)):
                    entries.append(entry)
                    encoded.append(encode(entry))
                    _copy_media(entry, parent, writer.folder, notices)
                offset += len(line)
            writer.write(entries, encoded)
    if decoded_from > 0:
        writer.summary.reach.assume(summary.reach.run_steps, decoded_from - 1)


def _inherited(rewinds: Rewinds, offset: int, line: bytes) -> Entry | None:
    """What the fork gets of a line."""
    try:
        entry = decode(line)
    except ValueError:  # damaged
        return None
    if entry["t"] == "media" and lines.is_beside(entry) and entry["value"].get("kind") == "file":
        return None  # the diff, output and stacks of the parent's processes
    if entry["t"] in ("start", "rewind", "end") or (entry["t"] == "flush" and not lines.is_pause(entry)):
        entry = lines.inherited(entry)
    elif entry["t"] not in ("series", "scalars", "media", "epoch", "flush"):
        return None
    return rewinds.surviving(offset, entry)


def _copy_media(entry: Entry, parent: Path, fork: Path, notices: Notices) -> None:
    """Media never change, so the two runs can share the bytes."""
    if entry["t"] != "media":
        return
    try:
        if "artifact" in entry:
            artifacts.share(artifacts.Copy.model_validate(entry["artifact"]), parent, fork)
        elif "file" in entry["value"]:
            target = inside(fork, str(entry["value"]["file"]))
            if not target.exists():
                target.parent.mkdir(exist_ok=True)
                trees.share(inside(parent, str(entry["value"]["file"])), target)
    except (OSError, ValueError) as error:
        notices.skipped(entry["name"], f"it could not be copied from the parent run ({describe(error)})")
