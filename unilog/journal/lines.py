"""Builds the journal's lines, and says what one means. Whoever reads lines asks here, and tests none of their flags."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from unilog.journal.entries import (
    AxesLine,
    Carried,
    CarriedLine,
    Count,
    Entry,
    EpochLine,
    FlushLine,
    HParamsLine,
    IncidentLine,
    Line,
    Media,
    RewindLine,
    Scalars,
    SeekLine,
    Series,
    Status,
    StoredBackend,
    ValueLine,
)
from unilog.journal.incidents import Incident
from unilog.loggables.hparams import Leaf

# A stream is a sequence of lines that completes its own steps. A guest's has the name of its file. The others:
AXIS = "axis"
"""The run's values on its current step, or on the coming one."""
ASIDE = "aside"
"""The run's values on any other step. The next step of the axis completes them too."""
EVALUATION = ""
"""The run's own evaluation of a named step."""
SHARED = "sharers"
"""All sharers' values. They come in any order, so a step is complete only once a line says so."""
BESIDE = "unilog"
"""What is recorded beside the training: system metrics, alerts, stacks, the diff and the output. It has no steps to
complete, and says nothing of where the run stands."""


class Moment(NamedTuple):
    step: int
    epoch: int
    time: float


# Building


def scalars(moment: Moment, values: dict[str, float], weight: float = 1) -> Scalars:
    line: Scalars = {"t": "scalars", "step": moment.step, "epoch": moment.epoch, "time": moment.time, "values": values}
    if weight != 1:
        line["weight"] = weight
    return line


def media(moment: Moment, name: str, stored: dict[str, object]) -> Media:
    return {
        "t": "media",
        "step": moment.step,
        "epoch": moment.epoch,
        "time": moment.time,
        "name": name,
        "value": stored,
    }


def put_off_axis(line: ValueLine, at: int, stream: str = ASIDE) -> None:
    """Make a line of values one of `stream`. `at` is the step of the run that it depends on."""
    line["at"] = at
    if stream != ASIDE:
        line["writer"] = stream


def put_in_pass(line: ValueLine, number: int) -> None:
    """Values of different passes do not merge."""
    line["evaluation"] = number


def put_in_sum(line: Media, number: int, grew: bool) -> None:
    """Say of a matrix or a curve which pass it adds up, and whether it holds that pass's earlier line too."""
    put_in_pass(line, number)
    line["grew"] = grew


def put_late(line: Media, at: int) -> None:
    """Say of a value that later steps were written while it was encoded."""
    line.setdefault("at", at)
    line["late"] = True


def note_copied(line: ValueLine | HParamsLine, guest: str, offset: int) -> None:
    """Say that with this line, the journal has a guest's file up to `offset`."""
    line["writer"] = guest
    line["offset"] = offset


def done(moment: Moment, at: int, stream: str) -> Scalars:
    """All that a guest or an evaluation has added so far is complete."""
    line = scalars(moment, {})
    put_off_axis(line, at, stream)
    line["done"] = True
    return line


def put_among_shared(line: ValueLine) -> None:
    line["shared"] = True


def shared_done(moment: Moment, steps: list[int]) -> Scalars:
    """The sharers have added all to these steps. No rewind takes it back, as it may be of earlier ones."""
    return {**done(moment, 0, SHARED), "steps": steps}


def point_series(name: str) -> Series:
    """A series that unilog records beside the training."""
    return {"t": "series", "name": name, "key": "", "role": "point", "reduce": "last"}


def given_series(name: str) -> Series:
    """A series whose steps are taken as given, and which keeps each value."""
    return {"t": "series", "name": name, "key": name, "role": "step", "reduce": "mean", "repeats": "kept"}


def hparams(moment: Moment, values: dict[str, Leaf], auto: bool = False) -> HParamsLine:
    line: HParamsLine = {
        "t": "hparams",
        "step": moment.step,
        "epoch": moment.epoch,
        "time": moment.time,
        "values": values,
    }
    if auto:
        line["auto"] = True
    return line


def tags(moment: Moment, values: dict[str, str]) -> HParamsLine:
    """Tags go on a line of hyperparameters, which no rewind takes back and no fork inherits."""
    return {**hparams(moment, {}), "tags": values}


def backends(moment: Moment, added: list[StoredBackend]) -> HParamsLine:
    """They go on a line of hyperparameters, as `tags` do."""
    return {**hparams(moment, {}), "backends": added}


def axes(moment: Moment, rules: dict[str, str]) -> AxesLine:
    return {"t": "axes", "step": moment.step, "epoch": moment.epoch, "time": moment.time, "axes": rules}


def epoch_end(moment: Moment) -> EpochLine:
    return {"t": "epoch", "step": moment.step, "epoch": moment.epoch, "time": moment.time}


def seek(moment: Moment, parent: tuple[str, int] | None = None) -> SeekLine:
    line: SeekLine = {"t": "seek", "step": moment.step, "epoch": moment.epoch, "time": moment.time}
    if parent is not None:
        line["parent"] = parent
    return line


def logged_again(moment: Moment, first_steps: dict[str, int], before: int | None = None) -> SeekLine:
    """Takes back some series, each from its step on. It spares the lines from the offset `before` on."""
    line: SeekLine = {**seek(moment), "again": first_steps}
    if before is not None:
        line["before"] = before
    return line


def rewind(moment: Moment, names: Iterable[str] = ()) -> RewindLine:
    """Takes back all after the step, and the series `names` on the step itself."""
    line: RewindLine = {"t": "rewind", "step": moment.step, "epoch": moment.epoch, "time": moment.time}
    if names := list(names):
        line["names"] = names
    return line


def flush(moment: Moment, status: Status | None = None) -> FlushLine:
    line: FlushLine = {"t": "flush", "step": moment.step, "epoch": moment.epoch, "time": moment.time}
    if status is not None:
        line["status"] = status
    return line


def pause(moment: Moment) -> FlushLine:
    """Nothing has come since the step for a while."""
    return {**flush(moment), "quiet": True}


def end(moment: Moment, status: Status | None = None, tags: dict[str, str] | None = None) -> FlushLine:
    line: FlushLine = {**flush(moment, status), "t": "end"}
    if tags:
        line["tags"] = tags
    return line


def inherited(event: Entry) -> FlushLine:
    """What a fork has in place of its parent's start, rewind, flush or end: it cuts windows and time alike."""
    assert event["t"] != "series"
    line = pause(moment_of(event)) if event["t"] == "rewind" else flush(moment_of(event))
    if event["t"] in ("start", "rewind"):
        line["after_gap"] = True
    return line


def carried(moment: Moment, state: Carried) -> CarriedLine:
    step, epoch, time = moment
    totals, extremes = state["totals"], state["extremes"]
    return {"t": "carried", "step": step, "epoch": epoch, "time": time, "totals": totals, "extremes": extremes}


def incident(moment: Moment, found: Incident) -> IncidentLine:
    return {"t": "incident", "step": moment.step, "epoch": moment.epoch, "time": moment.time, "incident": found}


def plan(moment: Moment, last_step: int) -> Count:
    return {"t": "plan", "step": moment.step, "epoch": moment.epoch, "time": moment.time, "count": last_step}


def lost(moment: Moment, values: int) -> Count:
    return {"t": "lost", "step": moment.step, "epoch": moment.epoch, "time": moment.time, "count": values}


# Meaning


def moment_of(line: Line) -> Moment:
    return Moment(line["step"], line["epoch"], line["time"])


def stream_of(line: Scalars | Media) -> str:
    if "at" not in line:
        return AXIS
    return SHARED if "shared" in line else line.get("writer", ASIDE)


def run_step(line: Scalars | Media) -> int:
    """The step of the run that a line's values depend on, which decides whether a rewind takes them back."""
    return line.get("at", line["step"])


def judged_step(line: Entry) -> int:
    """The step by which a rewind judges any line: -1 for those that none takes back."""
    if line["t"] == "scalars" or line["t"] == "media":
        at = line.get("at", line["step"])
        return at + ("shared" in line and line["step"] == at + 1)  # sharers work on the coming step
    if line["t"] == "series" or line["t"] in ("hparams", "axes", "rewind", "lost"):
        return -1
    return line["step"]


def is_plain(line: ValueLine) -> bool:
    """Whether it lies on the axis, and belongs to no numbered pass."""
    return "at" not in line and "evaluation" not in line


def is_beside(line: Entry) -> bool:
    return line.get("writer") == BESIDE


def is_runs_own(line: Entry) -> bool:
    """Whether the training wrote it: neither a guest, nor what records beside it."""
    return not line.get("writer")


def is_done(line: Entry) -> bool:
    return "done" in line


def steps_done(line: Entry) -> list[int] | None:
    """The steps that a line completes, where that is not all of its stream."""
    return line.get("steps") if line["t"] == "scalars" else None


def is_pause(line: Entry) -> bool:
    return bool(line.get("quiet"))


def is_late(line: Media) -> bool:
    return "late" in line


def follows_gap(line: Entry) -> bool:
    """Whether the time before it was none of the run's."""
    return line["t"] in ("start", "seek", "rewind") or bool(line.get("after_gap"))


def moves_run(line: Entry) -> bool:
    """Whether the run goes on from the line's step and epoch."""
    return line["t"] == "rewind" or (line["t"] == "seek" and "again" not in line)


def is_sum(line: Media) -> bool:
    """Whether further batches may yet be added to it."""
    return "grew" in line


def grew_from(line: Media, earlier: Media) -> bool:
    """Whether it is of the same sum as an earlier line of its step, and holds more batches."""
    return bool(line.get("grew")) and (line["name"], pass_of(line)) == (earlier["name"], pass_of(earlier))


def pass_of(line: Scalars | Media) -> int:
    return line.get("evaluation", 0)


def copied_by(line: Entry) -> tuple[str, int] | None:
    """The guest whose call it is, and how much of that guest's file the journal has with it."""
    if (line["t"] == "scalars" or line["t"] == "media" or line["t"] == "hparams") and "offset" in line:
        return line.get("writer", ""), line["offset"]
    return None


def stored_value(line: Media) -> dict[str, object]:
    """The Loggable's fields."""
    return line.get("artifact", line["value"])


def tags_of(line: Entry) -> Mapping[str, str]:
    """The tags that a line adds to the run's."""
    return line.get("tags", {}) if line["t"] == "hparams" or line["t"] == "flush" or line["t"] == "end" else {}


def backends_of(line: Entry) -> list[StoredBackend]:
    """The backends that a line adds to the run's."""
    return line.get("backends", []) if line["t"] == "start" or line["t"] == "hparams" else []


def count_values(line: Entry) -> int:
    return len(line["values"]) if line["t"] == "scalars" else int(line["t"] == "media")


def completes(event: Entry, stream: str) -> bool:
    """Whether a line without values completes the open steps of a stream. A guest's outlast the trainer's flush."""
    if event["t"] == "scalars":
        return is_done(event) and stream == stream_of(event)
    if event["t"] == "flush":
        return not is_pause(event) and stream in (AXIS, ASIDE, EVALUATION)
    return stream in (AXIS, ASIDE) if event["t"] == "epoch" else event["t"] in ("start", "end")
