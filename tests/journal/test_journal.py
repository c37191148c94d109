import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import stores
from support.processes import TESTS, cli, only_run, script

import unilog
from unilog.journal.summary import Summary


def make(steps=5, **options):
    with unilog.start(**options) as run:
        for _ in range(steps):
            run.log({"x": run.step + 1})
    return run.dir


@given(st.lists(st.dictionaries(st.text(min_size=1, max_size=5), st.floats(), min_size=1, max_size=3), max_size=8))
def test_any_names_and_floats_come_back_exactly(calls):
    with unilog.start([]) as run:
        for values in calls:
            run.log(values, phase=None)
    history = unilog.read(run.dir)
    for name in {name for values in calls for name in values}:
        expected = [(step, values[name]) for step, values in enumerate(calls, 1) if name in values]
        assert repr(history.scalars(name)) == repr(expected)


def test_a_journal_cut_anywhere_opens_with_all_its_whole_lines():
    folder = make(backends=[])
    whole = (folder / "journal.jsonl").read_bytes()
    for length in range(0, len(whole), 7):
        (folder / "journal.jsonl").write_bytes(whole[:length])
        steps = [line for line in whole[:length].split(b"\n")[:-1] if b'"train/x":' in line]
        assert [step for step, _ in unilog.read(folder).scalars("train/x")] == list(range(1, len(steps) + 1))


def test_a_run_with_a_torn_last_line_can_be_continued():
    folder = make(id="a")
    with open(folder / "journal.jsonl", "ab") as file:
        file.write(b'{"t":"scalars","st')
    make(id="a")
    assert stores.csv_scalars(folder)["train/x"] == [(step, step) for step in range(1, 11)]


def test_a_damaged_line_is_reported_and_skipped(warnings):
    path = make() / "journal.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"train/x":3.0', b"\x00" * 13))
    assert unilog.read(path.parent).scalars("x") == [(1, 1), (2, 2), (4, 4), (5, 5)]
    assert len(warnings()) == 1 and "damaged line" in warnings()[0]


def test_a_newer_format_is_refused():
    path = make(id="a") / "journal.jsonl"
    path.write_bytes(path.read_bytes().replace(b'"format":2', b'"format":3'))
    for action in (lambda: unilog.read(path.parent), lambda: unilog.start(id="a")):
        with pytest.raises(ValueError, match=r"format 3.*Upgrade"):
            action()


def test_two_processes_cannot_write_one_run():
    with unilog.start(id="a"):
        assert "already open" in script("import unilog; unilog.start(id='a')", code=1).stderr


def test_the_summary_is_only_a_cache():
    folder = make(hparams={"a": 1})
    cached = Summary.load(folder)
    (folder / "summary.json").write_text("{broken")
    scanned = Summary.load(folder)
    scanned.last_values(folder)
    when_saved = {"beat": True, "coverage": {"tail"}}
    assert scanned.model_dump(exclude=when_saved) == cached.model_dump(exclude=when_saved)


def test_a_full_disk_is_reported_counted_and_outlasted():
    done = script("""
        import resource, signal, unilog
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with unilog.start() as run:
            for limit in (-1, 0, -1):
                size = (run.dir / "journal.jsonl").stat().st_size + 10
                resource.setrlimit(resource.RLIMIT_FSIZE, (limit or size, -1))
                for _ in range(10):
                    run.log({"x": run.step + 1})
                run.state_dict()
    """)
    assert done.stderr.count("Cannot write to") == 1 and "10 values were lost" in done.stderr
    expected = [(step, step) for step in (*range(1, 11), *range(21, 31))]
    assert unilog.read(only_run()).scalars("x") == stores.csv_scalars(only_run())["train/x"] == expected


@pytest.mark.parametrize("escape", ["path", "link"])
def test_no_path_is_followed_out_of_the_folder(escape, tmp_path):
    (tmp_path / "private.txt").write_text("private")
    with unilog.start([]) as run:
        run.log({"x": 1, "notes": unilog.File(b"public", "a.txt")})
    (stored,), journal = (run.dir / "media").iterdir(), run.dir / "journal.jsonl"
    if escape == "link":
        stored.unlink()
        stored.symlink_to(tmp_path / "private.txt")
    else:
        journal.write_text(journal.read_text().replace(f"media/{stored.name}", "../../../private.txt"))
    assert "leads out of the run's folder" in cli("sync", run.dir, "--to", "csv").stderr
    assert stores.csv_rows(run.dir, "media.csv") == [] and stores.csv_scalars(run.dir)["train/x"] == [(1, 1)]


def test_a_folder_and_a_checkpoint_of_format_1_open_whole():
    folder = Path(shutil.copytree(TESTS / "data" / "format-1", "runs/stored/old"))
    history = unilog.read(folder)
    assert (history.status, history.hparams, history.tags["team"]) == ("finished", {"width": 8}, "vision")
    assert history.scalars("train/loss") == [(1, 4), (2, 2), (3, 1.5), (4, 1)]
    assert history.scalars("train_epoch/loss") == [(2, 3), (4, 1.25)]
    assert history.media("picture")[0][1].to_pil().size == (2, 2) and history.media("spread")[0][1].counts == (1, 2)
    with unilog.start(id="old", project="stored") as run:
        run.load_state_dict(json.loads((folder / "state.json").read_text()))
        run.log({"loss": 0.5})
    assert stores.csv_scalars(folder)["train/loss"] == [(1, 4), (2, 2), (3, 0.5)]


@pytest.mark.parametrize("fork", [False, True])
def test_a_folder_and_a_checkpoint_of_release_0_2_open_go_on_and_sync(fork):
    folder = Path(shutil.copytree(TESTS / "data" / "release-0.2", "runs/stored/old"))
    history = unilog.read(folder)
    assert (history.status, history.hparams, len(history.attempts)) == ("finished", {"width": 8}, 2)
    assert history.scalars("tokens") == [(1, 10), (2, 20), (3, 25)] and history.scalars("test/acc") == [(2, 0.25)]
    assert history.scalars("best/val/acc") == [(1, 0.5), (2, 0.75), (3, 0.75)]
    assert history.media("model")[0][1].path.read_bytes() == b"weights"
    assert history.media("table")[0][1].rows == ((1, "a"),)
    assert unilog.runs().table().iloc[0]["val/acc"] == 0.625
    with unilog.start([], project="stored", fork=fork) as run:
        run.load_state_dict(json.loads((folder / "state.json").read_text()))
        run.log({"loss": 0.5, "tokens": 1})
        run.log({"acc": 0.125}, phase="val")
    cli("sync", run.dir, "--to", "csv")
    sent = stores.csv_scalars(run.dir)
    assert (run.id != "old") == fork and sent["train/loss"] == [(1, 4), (2, 2), (3, 0.5)]
    assert (sent["train/tokens"][-1], sent["best/val/acc"][-1]) == ((3, 21), (3, 0.75))
