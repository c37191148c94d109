"""What lies under ``cache/``, and ``summary.json``: they save work, and never change an answer."""

import itertools
import json
import os
import shutil
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import stores
from support.journals import Journal, events
from support.processes import TESTS

import unilog
from unilog.journal import marks, reader
from unilog.journal.curves.records import RecordReader
from unilog.journal.curves.replay import Replayed
from unilog.journal.curves.throttle import Throttle
from unilog.journal.marks import sealed, unsealed
from unilog.journal.summary import Summary
from unilog.loggables.record import split
from unilog.reading.store import points as cache
from unilog.util.cadences import Cadences
from unilog.util.notices import Notices

folders = (Path(f"run-{number}") for number in itertools.count())
cadences = st.sampled_from([1, 1, 3, "epoch", "1s", "auto"])
axes = st.sampled_from([None, "tokens", "time"])
stretches = st.lists(events, min_size=1, max_size=12)
MISHAPS = ["none", "none", "none", "deleted", "flipped", "cut", "swapped", "power cut"]


@pytest.fixture(autouse=True)
def small(monkeypatch):
    """So that a few lines make several segments and marks."""
    monkeypatch.setattr(cache, "SEGMENT_BYTES", 1_000)
    monkeypatch.setattr(marks, "WORTH_STORING", 100)
    monkeypatch.setattr(marks, "SPACING", 300)
    monkeypatch.setattr(reader, "_BATCH_BYTES", 200)


@pytest.fixture
def decoded(monkeypatch):
    """The journal's lines that are read."""
    lines = []
    decode = reader.decode
    monkeypatch.setattr(reader, "decode", lambda line: (lines.append(line), decode(line))[1])
    return lines


def from_the_journal(folder, summary, every, x):
    curves = defaultdict(list)
    media = defaultdict(list)
    records = RecordReader(folder, Cadences(every, x=x), summary.rewinds, Notices(), marked=False)
    for record in itertools.chain.from_iterable(records.batches(summary.offset, flush=True)):
        step = record.x.step if x else record.step
        numbers, objects = split(record)
        for name, value in numbers.items():
            curves[name].append((step, record.epoch, record.time, value))
        for name in objects.keys() - {"hparams"}:
            media[name].append((step, objects[name].text))
    for points in (*curves.values(), *media.values()):
        points.sort(key=lambda point: point[0])
    if "train/tokens" in curves:  # a total, of which a late amount corrects the points
        curves["train/tokens"] = list({point[0]: point for point in curves["train/tokens"]}.values())
    places = {name: [records.axes.x.place([name], point[0]) for point in curves[name]] for name in curves if x}
    return repr([sorted(part.items()) for part in (curves, media, places)])


def from_the_cache(history, every, x):
    curves = {
        name: list(zip(*(part.tolist() for part in (one.steps, one.epochs, one.times, one.values)), strict=True))
        for name, one in history.contents.curves(every).items()
    }
    media = {name: [(step, one.text) for step, one in history.media(name)] for name in history.contents.media_counts()}
    places = {name: history.contents.positions(name, x, every).tolist() for name in curves if x}
    return repr([sorted(part.items()) for part in (curves, media, places)])


def befall(folder, mishap, number):
    files = sorted(path for path in folder.glob("cache/*/*") if path.stat().st_size)
    if not files or mishap == "none":
        return
    path = files[number % len(files)]
    data = bytearray(path.read_bytes())
    if mishap == "deleted":
        path.unlink()
    elif mishap == "flipped":
        data[number % len(data)] ^= 1
        path.write_bytes(data)
    elif mishap == "cut":
        path.write_bytes(data[: number % len(data)])
    elif mishap == "swapped":
        path.write_bytes(max(path.parent.iterdir()).read_bytes())


@settings(max_examples=30)
@given(
    st.lists(st.tuples(stretches, st.sampled_from(MISHAPS), st.integers(0, 9_999)), min_size=2, max_size=5),
    cadences,
    axes,
)
def test_the_cache_gives_the_journals_answers_whatever_becomes_of_it(rounds, every, x):
    journal = Journal(next(folders))
    folder = journal.folder
    held = None
    for stretch, mishap, number in rounds:
        if mishap == "power cut" and held:
            journal.cut(number % 500)
            Summary.load(folder).save(folder)  # as the next writer does
            held = None
        for event in stretch:
            journal.add(*event)
        befall(folder, mishap, number)
        history = unilog.read(folder)
        assert from_the_cache(history, every, x) == from_the_journal(folder, Summary.scan(folder), every, x)
        if held:  # its files have been replaced under it
            assert from_the_cache(held, every, x) == from_the_journal(folder, held.contents.summary, every, x)
        held = unilog.read(folder)
        held.contents.curves(every)
    first = unilog.read(folder, attempt=1)
    assert from_the_cache(first, every, x) == from_the_journal(folder, first.contents.summary, every, x)


def fields(value):
    """All that an object holds, as plain data."""
    if isinstance(value, dict):
        return {key: fields(one) for key, one in value.items()}
    if isinstance(value, list | tuple):
        return list(map(fields, value))
    if isinstance(value, set):
        return sorted(value)
    if callable(value):
        return None
    if not type(value).__module__.startswith("unilog"):
        return repr(float(value) if type(value) is int else value)
    names = {*getattr(value, "__dict__", ()), *getattr(value, "__slots__", ())}
    return {name: fields(getattr(value, name)) for name in names}


@given(stretches, cadences, st.sampled_from(["window", "epoch"]), axes)
def test_a_stored_state_holds_all_that_a_reader_keeps(stretch, every, span, x):
    journal = Journal(next(folders))
    for event in stretch:
        journal.add(*event)
    summary = Summary.scan(journal.folder)
    first = RecordReader(journal.folder, Cadences(every, span, every, x), summary.rewinds, Notices())
    list(first.batches(summary.offset, flush=False))
    assert fields(unsealed(Replayed[Throttle], sealed(Replayed[Throttle], first.state))) == fields(first.state)


@settings(max_examples=30)
@given(st.lists(stretches, min_size=2, max_size=4), cadences, axes)
def test_going_on_from_a_mark_gives_the_same_records_and_last_values(rounds, every, x):
    journal = Journal(next(folders))
    folder = journal.folder
    backend = Cadences(every, media_every=every, x=x)
    cursor = 0
    for stretch in rounds:
        for event in stretch:
            journal.add(*event)
        summary = Summary.scan(folder)
        marked = RecordReader(folder, backend, summary.rewinds, Notices())
        marked.skip_towards(cursor)
        sent = []
        for records in (marked, RecordReader(folder, backend, summary.rewinds, Notices(), marked=False)):
            list(records.batches(cursor, flush=False))
            sent.append([(one, one.position) for batch in records.batches(summary.offset, True) for one in batch])
        assert repr(sent[0]) == repr(sent[1])
        cursor = summary.offset

        bare = next(folders)
        bare.mkdir()
        shutil.copy(journal.path, bare)
        with_marks, without = (sorted(Summary.scan(one).last_values(one).items()) for one in (folder, bare))
        assert repr(with_marks) == repr(without)


@settings(max_examples=150)
@given(st.lists(stretches, min_size=1, max_size=3))
def test_each_last_value_is_the_end_of_its_curve_in_any_journal(rounds):
    journal = Journal(next(folders))
    for stretch in rounds:
        for event in stretch:
            journal.add(*event)
        history = unilog.read(journal.folder)
        ends = {name: history.scalars(name)[-1][1] for name in history.contents.curves() if name != "system/cpu"}
        assert repr(sorted(history.contents.summary.last_values(journal.folder).items())) == repr(sorted(ends.items()))


def train(run, steps):
    for _ in range(steps):
        run.log({"x": run.step + 1})
    run.flush()


def line(count):
    return [(step, step) for step in range(1, count + 1)]


def test_a_live_run_is_read_again_from_where_the_last_reader_stopped(decoded):
    with unilog.start([], capture=()) as run:
        train(run, 200)
        unilog.read(run.dir).scalars("x", x="time")
        train(run, 5)
        Summary.load(run.dir).save(run.dir)  # a heartbeat
        decoded.clear()
        assert unilog.read(run.dir).scalars("x") == line(205) and len(decoded) < 15
        assert len(unilog.read(run.dir).scalars("x", x="time")) == 205 and len(decoded) < 50


def test_readers_and_a_writer_at_once_all_see_a_beginning_of_the_curve():
    with unilog.start([]) as run, ThreadPoolExecutor(3) as pool:
        train(run, 1)
        reads = [pool.submit(lambda: unilog.read(run.dir).scalars("x")) for _ in range(12)]
        while not all(read.done() for read in reads) and run.step < 300:
            train(run, 5)
    assert all(read.result() == line(len(read.result())) != [] for read in reads)
    assert unilog.read(run.dir).scalars("x") == line(run.step)


@pytest.mark.parametrize("obstacle", ["file", "link"])
def test_a_cache_that_cannot_be_written_changes_nothing(obstacle, tmp_path, warnings):
    with unilog.start([]) as run:
        train(run, 50)
    shutil.rmtree(run.dir / "cache", ignore_errors=True)
    (tmp_path / "elsewhere").mkdir()
    if obstacle == "file":
        (run.dir / "cache").touch()
    else:
        (run.dir / "cache").symlink_to(tmp_path / "elsewhere")
    assert unilog.read(run.dir).scalars("x") == line(50)
    assert not warnings() and not os.listdir(tmp_path / "elsewhere")


def test_an_edited_journal_is_read_anew_and_its_damage_is_told_each_time(warnings):
    with unilog.start([]) as run:
        train(run, 100)
    assert unilog.read(run.dir).scalars("x") == line(100)
    path = run.dir / "journal.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"train/x":1.0', b"\x00" * 13))
    assert unilog.read(run.dir).scalars("x") == unilog.read(run.dir).scalars("x") == line(100)[1:]
    assert len(warnings()) == 2


def test_a_resume_reads_only_the_journals_end(decoded):
    with unilog.start(id="a", capture=()) as run:
        train(run, 500)
    decoded.clear()
    with unilog.start(id="a", capture=()) as run:
        train(run, 5)
    assert len(decoded) < 150 and stores.csv_scalars(run.dir)["train/x"] == line(505)


def test_a_table_opens_no_journal_once_each_summary_is_refreshed(monkeypatch):
    shutil.copytree(TESTS / "data" / "format-1", "runs/stored/old")
    with unilog.start([], name="rewound") as run:
        run.log({"x": 1, "y": 1})
        state = run.state_dict()
        run.log({"x": 2, "y": 2})
        run.load_state_dict(state)
        run.log({"x": 3})
    killed = Journal(Path("runs/killed"))
    killed.add("step", {"lr": 0.5}, 1)
    killed.add("torn", {}, 0)
    first = unilog.runs().table()
    assert json.loads(Path("runs/stored/old/summary.json").read_text())["format"] == Summary().format

    opened = []
    real = Path.open
    monkeypatch.setattr(
        Path, "open", lambda path, *args, **kwargs: (opened.append(path.name), real(path, *args, **kwargs))[1]
    )
    table = unilog.runs().table()
    assert "summary.json" in opened and "journal.jsonl" not in opened
    assert table.equals(first) and table.set_index("name").loc["rewound", ["train/x", "train/y"]].tolist() == [3, 1]


def test_a_wide_table_has_a_row_for_each_repeat_of_a_step():
    journal = Journal(next(folders))
    journal.add("step", {"lr": 0.5, "kept": 1.0}, 1)
    journal.add("more", {"kept": 2.0}, 0)
    journal.add("step", {"replaced": 3.0}, 0)
    frame = unilog.read(journal.folder).dataframe(wide=True)
    assert list(frame.index) == [1, 2, 2, 3] and list(frame.columns) == ["kept", "lr", "replaced"]
    assert frame.fillna(0).values.tolist() == [[1, 0.5, 0], [1, 0.5, 0], [2, 0, 0], [0, 0, 3]]


def test_the_work_for_a_rewind_does_not_grow_with_the_rewinds_before_it(decoded, monkeypatch):
    monkeypatch.setattr(marks, "SPACING", 2**21)
    monkeypatch.setattr(reader, "_BATCH_BYTES", 2**18)
    counts = []
    with unilog.start("csv", capture=(), best={"train/x": "max"}) as run:
        for _ in range(20):
            decoded.clear()
            train(run, 30)
            state = run.state_dict()
            run.log({"x": -1})
            run.flush()
            run.load_state_dict(state)
            run.flush()
            counts.append(len(decoded))
    assert min(counts[-5:]) < 2 * max(counts[1:4])
    assert stores.csv_scalars(run.dir)["train/x"] == line(600)


def test_a_rewind_sends_only_the_runs_end_again_and_leaves_one_clean_curve(decoded):
    with unilog.start(["csv", {"type": "tensorboard", "every": 1}], id="a", capture=(), hparams={"lr": 1}) as run:
        train(run, 400)
        train(run, 80)
        state = run.state_dict()
        run.log({"x": -1, "only_once": 1})
        run.log({"x": -1}, phase="val")
        train(run, 20)
    for _ in range(2):
        decoded.clear()
        with unilog.start(["csv", {"type": "tensorboard", "every": 1}], id="a", capture=()) as run:
            run.load_state_dict(state)
            train(run, 30)
        assert not any(b'"step":100,' in one for one in decoded)
        for curves in (stores.csv_scalars(run.dir), stores.tensorboard_scalars(run.dir)):
            assert curves["train/x"] == line(510) and not {"train/only_once", "val/x"} & curves.keys()
    assert stores.csv_rows(run.dir, "hparams.csv") == [{"name": "lr", "value": "1"}]


@given(stretches, cadences)
def test_the_long_table_has_each_point_by_step_and_then_by_series(stretch, every):
    journal = Journal(next(folders))
    for event in stretch:
        journal.add(*event)
    history = unilog.read(journal.folder)
    expected = [
        (step, epoch, time, name, value)
        for name, one in history.contents.curves(every).items()
        for step, epoch, time, value in zip(
            one.steps.tolist(), one.epochs.tolist(), one.times.tolist(), one.values.tolist(), strict=True
        )
    ]
    expected.sort(key=lambda row: row[0])
    assert repr(list(history.dataframe(every).itertuples(index=False, name=None))) == repr(expected)
