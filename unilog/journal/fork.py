"""Copies a run's history up to a step into another run's journal, so that the fork stands alone."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from pathlib import Path

from unilog.journal import artifacts
from unilog.journal.entries import CAPTURED, Entry, FlushLine, decode, encode
from unilog.journal.folder import journal_path
from unilog.journal.rewinds import Rewind, surviving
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
    rewinds = [*summary.rewinds, Rewind(summary.offset, step, before=summary.offset)]
    decoded_from = step - _DECODED_STEPS
    offset = 0
    with journal_path(parent).open("rb") as file:
        while offset < summary.offset and (chunk := file.readlines(_CHUNK)):
            untouched_below = min(decoded_from, _first_step_touched(rewinds, offset))
            entries: list[Entry | None] = []
            lines: list[bytes] = []
            for line in chunk:
                if offset >= summary.offset:
                    break
                plain = _PLAIN_SCALARS.match(line) if b'"at":' not in line else None
                if plain and int(plain[1]) < untouched_below:
                    entries.append(None)
                    lines.append(line)
                elif not (plain and int(plain[1]) > step) and (entry := _inherited(rewinds, offset, line)):
                    entries.append(entry)
                    lines.append(encode(entry))
                    _copy_media(entry, parent, writer.folder, notices)
                offset += len(line)
            writer.write(entries, lines)
    if decoded_from > 0:
        writer.summary.tally.doubt()
        writer.summary.latest.doubt(summary.latest.scalar_names(), before=decoded_from)


def _first_step_touched(rewinds: Sequence[Rewind], offset: int) -> float:
    return min((rewind.first_step for rewind in rewinds if rewind.offset > offset), default=math.inf)


def _inherited(rewinds: Sequence[Rewind], offset: int, line: bytes) -> Entry | None:
    """What the fork gets of a line."""
    try:
        entry = decode(line)
    except ValueError:  # damaged
        return None
    if entry["t"] == "media" and entry.get("writer") == CAPTURED and entry["value"].get("kind") == "file":
        return None  # the diff, output and stacks of the parent's processes
    if entry["t"] in ("start", "rewind", "end") or (entry["t"] == "flush" and not entry.get("quiet")):
        entry = _as_flush(entry)
    elif entry["t"] not in ("series", "scalars", "media", "epoch", "flush"):
        return None
    return surviving(rewinds, offset, entry)


def _as_flush(line: Entry) -> FlushLine:
    """The parent's attempts are none of the fork's, but they cut its windows and its time in the same places."""
    assert line["t"] != "series"
    flush: FlushLine = {"t": "flush", "step": line["step"], "epoch": line["epoch"], "time": line["time"]}
    if line["t"] in ("start", "rewind"):
        flush["after_gap"] = True
    if line["t"] == "rewind":
        flush["quiet"] = True
    return flush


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
