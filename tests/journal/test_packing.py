"""Packed lines and blocks of steps save room and time, and change no value."""

import itertools
import json
import math
import re
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import stores
from support.journals import Journal, events
from support.processes import TESTS

import unilog
from unilog.journal import lines, packing, reader
from unilog.journal.curves.records import RecordReader
from unilog.journal.entries import decode
from unilog.journal.reader import Reader
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.loggables.record import split
from unilog.util.cadences import Cadences
from unilog.util.notices import Notices

folders = (Path(f"run-{number}") for number in itertools.count())
WIDE = ["train/loss", "train/tokens", "lr", "train/a", "train/b"]
stretches = st.tuples(st.just("stretch"), st.integers(0, 999), st.integers(3, 45))


def made_up(actions):
    """A journal of format 1, in which stretches of steps with the same series alternate with all kinds of events."""
    journal = Journal(next(folders))
    for kind, values, count in actions:
        if kind != "stretch":
            journal.add(kind, values, count)
            continue
        random = np.random.default_rng(values)
        names = WIDE[values % 2 :]
        for _ in range(count):
            numbers = [float(np.float32(one)) if one > 0 else one for one in random.normal(size=len(names)).tolist()]
            numbers[0] = math.nan if random.random() < 0.03 else numbers[0]
            journal.step += int(random.integers(1, 3)) if values % 3 else 1
            journal.add("more", dict(zip(names, numbers, strict=True)), values % 5 and int(random.integers(2)))
    return journal.folder


def repacked(folder):
    """The same lines in format 2."""
    writer = Writer(next(folders), Notices())
    writer.append([line | {"format": 2} if line["t"] == "start" else line for _, line in Reader(folder)])
    writer.close()
    return writer.folder


def records_of(folder, cadences):
    summary = Summary.scan(folder)
    batches = RecordReader(folder, cadences, summary.rewinds, Notices(), dict, marked=False).batches(2**40, True)
    return [(one.position, one.step, one.epoch, one.time, split(one)) for batch in batches for one in batch]


def curves_of(folder, every):
    history = unilog.read(folder)
    curves = {name: history.scalars(name, every) for name in history.contents.curves(every)}
    return repr([sorted(curves.items()), sorted(history.contents.summary.last_values(folder).items()), history.step])


@settings(max_examples=40)
@given(
    st.lists(stretches | events, min_size=2, max_size=10),
    st.sampled_from([1, 4, 20, "epoch", "2s", "auto"]),
    st.integers(0, 400),
)
def test_both_formats_give_the_same_curves_in_blocks_and_line_by_line(monkeypatch, actions, every, cut):
    text = made_up(actions)
    packed = repacked(text)
    cadences = Cadences(every, media_every=every, exclude=("lr",) if cut % 2 else None)
    in_blocks = records_of(packed, cadences)
    curves = curves_of(packed, every)
    assert curves_of(text, every) == curves
    with monkeypatch.context() as patch:
        patch.setattr(packing, "_FEWEST_IN_BLOCK", math.inf)
        assert repr(records_of(packed, cadences)) == repr(in_blocks)
        assert repr([one[1:] for one in records_of(text, cadences)]) == repr([one[1:] for one in in_blocks])
    with monkeypatch.context() as patch:
        patch.setattr(reader, "_BATCH_BYTES", 500 + cut)
        assert repr(records_of(packed, cadences)) == repr(in_blocks)

    whole = (packed / "journal.jsonl").read_bytes()
    (packed / "journal.jsonl").write_bytes(whole[: max(len(whole) - cut, whole.index(b"\n") + 1)])
    kept = len(list(Reader(packed)))
    ends = [offset for offset, _ in Reader(text)][kept:]
    (text / "journal.jsonl").write_bytes((text / "journal.jsonl").read_bytes()[: min(ends, default=None)])
    assert curves_of(packed, every) == curves_of(text, every)


@given(st.lists(st.lists(st.floats(width=32) | st.floats(), min_size=5, max_size=5), min_size=1, max_size=8))
def test_each_number_comes_back_to_the_bit_and_takes_four_bytes_if_float32_holds_it(rows):
    writer = Writer(next(folders), Notices())
    start = {"t": "start", "format": 2, "id": "a", "project": "p", "name": "a", "tags": {}, "host": "", "backends": []}
    numbers = [
        lines.scalars(lines.Moment(step, 0, 0.0), dict(zip(WIDE, row, strict=True))) for step, row in enumerate(rows)
    ]
    writer.append([start | {"step": 0, "epoch": 0, "time": 0.0}, *numbers])
    writer.close()
    found = [list(line["values"].values()) for _, line in Reader(writer.folder) if line["t"] == "scalars"]
    assert np.array(found).tobytes() == np.array(rows).tobytes()
    stored = list(map(decode, (writer.folder / "journal.jsonl").read_bytes().splitlines()))[2:]
    for row, line in zip(rows, stored, strict=True):
        with np.errstate(all="ignore"):
            narrow = sum(struct.pack("d", np.float32(value)) == struct.pack("d", value) for value in row)
        assert (len(line.get("f4", b"")), len(line.get("f8", b""))) == (4 * narrow, 8 * (5 - narrow))


def train(run, steps, width=6):
    for _ in range(steps):
        run.log({f"x{number}": run.step + 1 + number / 10 for number in range(width)})


def line_of(number, steps):
    return [(step, step + number / 10) for step in steps]


def test_a_wide_run_takes_few_bytes_for_a_value_with_its_caches():
    values = np.random.default_rng(0).random((500, 200), np.float32)
    with unilog.start([], capture=()) as run:
        for row in values:
            run.log({f"layers/{number}/norm": value for number, value in enumerate(row.tolist())})
    assert (unilog.read(run.dir).array("layers/7/norm")[1] == values[:, 7]).all()
    assert sum(path.stat().st_size for path in run.dir.rglob("*") if path.is_file()) < 14 * values.size


def test_a_long_fork_of_packed_lines_has_its_parents_values(monkeypatch):
    monkeypatch.setattr(packing, "_NAMED_EVERY", 1_000)
    with unilog.start([], hparams={"moves": "the offsets"}) as parent:
        train(parent, 700)
        train(parent, 700, width=5)
        state = parent.state_dict()
        train(parent, 3)
    with unilog.start("csv") as fork:
        fork.load_state_dict(state)
        train(fork, 2)
    shutil.rmtree(parent.dir)
    assert stores.csv_scalars(fork.dir)["train/x4"] == line_of(4, range(1, 1_403))
    assert unilog.read(fork.dir).scalars("x5") == line_of(5, [*range(1, 701), 1_401, 1_402])


@pytest.mark.parametrize(
    ("pattern", "blot", "lost"),
    [
        (rb'"step":3,"names":.*?"f8":"(....)', b"====", [3]),
        (rb'"step":3,"names":(\d)', b" ", [3]),
        (rb'"t":"(names)"', b"?????", [1, 2, 3, 4, 5]),
    ],
)
def test_a_damaged_packed_line_is_told_and_costs_only_what_depends_on_it(pattern, blot, lost, warnings):
    for _ in range(2):
        with unilog.start([], id="a") as run:
            train(run, 5)
    data = bytearray((run.dir / "journal.jsonl").read_bytes())
    data[slice(*re.search(pattern, data).span(1))] = blot
    (run.dir / "journal.jsonl").write_bytes(data)
    assert unilog.read(run.dir).scalars("x1") == line_of(1, [step for step in range(1, 11) if step not in lost])
    assert "damaged line" in warnings()[0]


def test_a_guest_adds_to_an_earlier_releases_run_in_that_releases_format():
    folder = Path(shutil.copytree(TESTS / "data" / "release-0.2", "runs/stored/old"))
    with unilog.join(folder) as guest:
        guest.log({f"score{number}": 1.0 for number in range(6)}, phase="test")
    assert unilog.read(folder).scalars("test/score5") == [(3, 1.0)]
    assert not {"packed", "names"} & {json.loads(line)["t"] for line in (folder / "journal.jsonl").open()}
