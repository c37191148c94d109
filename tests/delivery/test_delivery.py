"""The delivery loop, its cursors and `sync`, with backends of one's own."""

import importlib
import os
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from support import stores
from support.commands import sync
from support.processes import only_run, until, write_script

import unilog
from unilog.backends import PermanentError, QuotaError, Traits, Updatable, Uploading
from unilog.backends.mixins import plain_settings
from unilog.delivery import retries, sender
from unilog.delivery.sync import Job, Request, deliver
from unilog.testing import Memory

PLUGIN = """
import os
from pathlib import Path

import unilog


class Lines(unilog.Backend):
    file: str

    def write(self, records):
        if Path("outage").exists():
            raise ConnectionError
        with open(self.file, "a") as file:
            file.writelines(f"{record.step}\\n" for record in records)


class Hosted(unilog.Backend):
    url: str

    def write(self, records):
        if Path("outage").exists():
            raise ConnectionError
        Path("sent to").write_text(self.url)


class Apart(unilog.backends.MLflow):
    def open(self, run_info):
        (run_info.dir / "pid").write_text(str(os.getpid()))

    def write(self, records):
        pass

    def update(self, run_info):
        pass

    upload = write

    def close(self, status):
        pass
"""
PICTURE = unilog.Image(np.eye(2))


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(retries, "_BACKOFF", (0.01,))
    monkeypatch.setattr(sender, "_PATIENCE", (0,))


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """An installed package with the entry point `lines`."""
    (info := tmp_path / "site" / "lines-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: lines\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[unilog.backends]\nlines = lines:Lines\nhosted = lines:Hosted\n")
    (info.parent / "lines.py").write_text(PLUGIN)
    monkeypatch.syspath_prepend(info.parent)
    yield importlib.import_module("lines")
    del sys.modules["lines"]


def train(backends, steps=3, name="loss", **options):
    with unilog.start(backends, **options) as run:
        for _ in range(steps):
            run.log({name: run.step + 1})
    return run


def send(run, backend):
    return Job(run.dir, Request(timeout=60, backends=[backend])).finish()


class Files(Memory, Uploading):
    """Its uploads raise `error` from the upload number `works` on."""

    uploaded: list = []  # noqa: RUF012
    works: int = 10**9
    error: type = ConnectionError

    def upload(self, records):
        if len(self.uploaded) >= self.works:
            raise self.error("the bucket is gone")
        self.uploaded += [(record.step, name) for record in records for name in record.values]


# Keys and plug-ins


@pytest.mark.parametrize("to", [(), ["lines"]])
def test_sync_serves_each_instance_of_a_plugin_under_its_own_key(to, plugin):
    Path("outage").touch()
    run = train([plugin.Lines(file="a"), plugin.Lines(file="b")], timeout=0)
    Path("outage").unlink()
    for _ in range(2):
        assert sync([run.dir], to, None, 60)
    assert [Path(file).read_text().split() for file in "ab"] == [["1", "2", "3"]] * 2


@pytest.mark.parametrize("url", ["https://tracker.invalid/api", "tracker"])
@pytest.mark.parametrize("named_by", ["command", "environment"])
def test_a_plugin_is_synced_only_to_a_server_that_the_user_names(url, named_by, plugin, monkeypatch, warnings):
    Path("outage").touch()
    run = train(plugin.Hosted(url=url), timeout=0)
    Path("outage").unlink()
    assert warnings()[-1].endswith(f"unilog sync {run.dir} --trust {url}")
    assert not sync([run.dir], (), None, 60) and not sync([run.dir], ["hosted"], None, 60)
    assert f"--trust {url}" in warnings()[-1] and not Path("sent to").exists()
    if named_by == "environment":
        monkeypatch.setenv("HOSTED_URL", url)
    assert sync([run.dir], (), None, 60, trusted=[url + "/"] * (named_by == "command"))
    assert Path("sent to").read_text() == url


def test_a_setting_that_was_given_as_none_is_stored():
    class Tracker(Memory):
        prefix: str | None = "experiments/"
        client: object = None

    assert plain_settings(Tracker(prefix=None, client=object())) == {"prefix": None}


def test_a_run_that_can_start_no_thread_says_so_and_keeps_its_values(monkeypatch, warnings):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    with unilog.start("csv", capture=()) as run:
        run.log({"x": 1, "picture": PICTURE})
        assert "No thread can be started" in warnings()[0]
    assert stores.csv_scalars(run.dir) == {"train/x": [(1, 1)]}


def test_an_instance_keeps_its_state_in_any_order_and_at_any_cadence():
    found = {}

    class Tracker(Memory):
        server: str

        def open(self, run_info):
            found[self.server] = run_info.state.setdefault("made on", self.server)

    train([Tracker(server="a"), Tracker(server="b")], id="job")
    train([Tracker(server="c"), Tracker(server="b", every=2), Tracker(server="a")], id="job")
    assert found == {"a": "a", "b": "b", "c": "c"}


def test_a_plugins_own_names_mean_nothing_to_the_core(warnings):
    class Tracker(Memory):
        process: bool = True

        def model_post_init(self, context):
            self._settings = {}

        def destination(self):
            raise AssertionError

        upload = update = replace = probe = poll = stored = for_run = destination

    train(tracker := Tracker())
    assert len(tracker.scalars("train/loss")) == 3 and warnings() == []


def test_a_subclass_of_mlflow_runs_in_the_helper(plugin, warnings):
    run = train(plugin.Apart(), hparams={"lr": 1})
    assert int((run.dir / "pid").read_text()) != os.getpid() and warnings() == []


@pytest.mark.parametrize("defined", ["in a function", "in a module that the helper cannot find"])
def test_a_class_that_the_helper_cannot_import_gets_a_thread_and_a_warning(defined, plugin, warnings):
    class JournalSink(plugin.Apart):
        pass

    sys.path.pop(0)
    run = train(JournalSink() if defined == "in a function" else plugin.Apart())
    assert int((run.dir / "pid").read_text()) == os.getpid()
    assert len(warnings()) == 1 and "cannot run in a helper process" in warnings()[0]


def test_a_missing_sdk_is_named_with_its_package():
    class Tracker(Memory):
        traits = Traits(sdk="no_such_sdk", package="some-sdk")

    with pytest.raises(ImportError, match="pip install some-sdk"):
        unilog.start(Tracker())


def test_subscribers_that_flush_do_not_wait_for_themselves_or_each_other():
    both, flushed = threading.Barrier(2), []

    def flush(record):
        if record.step == 1:
            both.wait(60)
            run.flush()
            flushed.append(record.step)

    with unilog.start(Memory(), timeout=100) as run:
        run.subscribe(flush, every=1)
        run.subscribe(flush, every=1)
        run.log({"x": 1})
        run.log({"x": 2})
        until(lambda: flushed == [1, 1])


# A journal that a power cut shortened


@pytest.mark.parametrize("later", [10, 500])
def test_after_a_cut_journal_files_equal_it_and_trackers_get_all_that_follows(later):
    positions = []

    class Tracker(Files):
        def write(self, records):
            positions.extend(record.position for record in records)
            super().write(records)

    backends = ["csv", "tensorboard", tracker := Tracker()]
    with unilog.start(backends, id="job") as run:
        for step in range(200):
            run.log({"early": step, "picture": PICTURE if step == 199 else None})
    os.truncate(run.dir / "journal.jsonl", (run.dir / "journal.jsonl").stat().st_size // 2)
    with unilog.start(backends, id="job") as run:
        for step in range(later):
            run.log({"later": step, "new picture": PICTURE if step == 0 else None})
    history = unilog.read(run.dir)
    curves = {name: history.scalars(name) for name in ("train/early", "train/later")}
    assert len(curves["train/early"]) < 110 and len(curves["train/later"]) == later
    for stored in (stores.csv_scalars(run.dir), stores.tensorboard_scalars(run.dir)):
        assert {name: stored[name] for name in curves} == curves
    assert tracker.scalars("train/later") == curves["train/later"]
    assert [name for _, name in tracker.uploaded] == ["train/picture", "train/new picture"]
    assert positions == sorted(set(positions))


def test_sync_brings_files_back_in_line_with_a_cut_journal():
    run = train("csv", 200)
    os.truncate(run.dir / "journal.jsonl", (run.dir / "journal.jsonl").stat().st_size // 2)
    assert deliver(run.dir, 60)
    assert stores.csv_scalars(run.dir)["train/loss"] == unilog.read(run.dir).scalars("loss")


# Files apart from scalars


def test_scalars_and_the_status_do_not_wait_behind_an_upload():
    released = threading.Event()

    class Slow(Files):
        def upload(self, records):
            released.wait(60)
            super().upload(records)

        def close(self, status):
            self.status = (status, len(self.scalars("train/x")), len(self.uploaded))
            released.set()

    with unilog.start(slow := Slow()) as run:
        for step in range(3):
            run.log({"x": step, "picture": PICTURE})
    assert slow.status == ("finished", 3, 0)
    assert slow.uploaded == [(step, "train/picture") for step in (1, 2, 3)]


@pytest.mark.parametrize(("error", "timeout"), [(ConnectionError, 2), (PermanentError, 1e6)])
def test_files_that_a_store_did_not_take_stay_due_and_sync_sends_each_once(error, timeout, warnings):
    with unilog.start(files := Files(works=3, error=error), timeout=timeout) as run:
        for step in range(3):
            run.log({"x": step, "a": PICTURE, "b": "text"})
    assert len(files.scalars("train/x")) == 3 and files.status == "finished"
    failing, unsent = warnings()
    assert "file store" in failing and "files are unsent" in unsent and "unilog sync" in unsent
    assert send(run, later := Files()) and send(run, later)
    assert sorted(files.uploaded + later.uploaded) == [(step, f"train/{name}") for step in (1, 2, 3) for name in "ab"]
    assert later.records == []


def test_files_that_a_rewind_took_back_are_not_uploaded_later():
    with unilog.start(files := Files(works=0), id="job") as run:
        run.log({"x": 1, "picture": PICTURE})
        checkpoint = run.state_dict()
        run.log({"x": 1, "abandoned": PICTURE})
        run.log({"x": 1})
        until(lambda: files.values("train/abandoned"))
        run.load_state_dict(checkpoint)
        run.log({"x": 1, "picture": PICTURE})
        run.log({"x": 1})
        until(lambda: len(files.values("train/picture")) == 2)
        files.works = 100
    assert files.uploaded == [(1, "train/picture"), (2, "train/picture")]


def test_the_files_of_a_killed_runs_last_step_are_uploaded():
    with unilog.start([]) as run:
        run.log({"x": 1, "picture": PICTURE})
    lines = (run.dir / "journal.jsonl").read_bytes().splitlines(keepends=True)
    (run.dir / "journal.jsonl").write_bytes(b"".join(line for line in lines if b'"t":"end"' not in line))
    assert send(run, files := Files())
    assert (files.uploaded, files.status) == ([(1, "train/picture")], "killed")


def test_more_files_on_one_step_than_it_has_positions_are_all_uploaded():
    with unilog.start(files := Files()) as run:
        for _ in range(1_100):
            run.log({"sample": "text"}, step=1)
    assert len(files.uploaded) == len(unilog.read(run.dir).media("train/sample")) == 1_100


# Lasting errors, and what is said


@pytest.mark.parametrize("method", ["open", "write", "close"])
@pytest.mark.parametrize("error", [PermanentError("the run was deleted"), SystemExit(1)], ids=["permanent", "exit"])
def test_a_lasting_error_is_said_once_and_not_waited_for(method, error, warnings):
    def fail(*arguments):
        raise error

    train(type("Tracker", (Memory,), {method: fail})(), timeout=1e6)
    said, unsent = warnings()
    assert "cannot go on" in said and "unilog sync" in unsent


def test_a_series_over_its_quota_is_counted_and_the_others_go_on(warnings, capsys):
    calls = []

    class Capped(Memory):
        def write(self, records):
            calls.append(records)
            if any("train/extra" in record.values for record in records):
                raise QuotaError("too many series")
            super().write(records)

    with unilog.start(capped := Capped()) as run:
        for step in range(2_000):
            run.log({"x": step, "extra": step})
    assert len(capped.scalars("train/x")) == 2_000 and len(calls) < 50
    quota, count = warnings()
    assert "too many series" in quota and "2,000 values" in count
    assert send(run, capped) and "set aside: 2,000" in capsys.readouterr().err


def test_a_close_that_always_fails_does_not_keep_exit_waiting(warnings):
    class Queueing(Memory):
        traits = Traits(confirms_at_close=True)

        def close(self, status):
            raise ConnectionError

    run = train(Queueing(), timeout=1)
    assert "unilog sync" in warnings()[-1] and len(warnings()) <= 3
    assert send(run, mended := type("Queueing", (Memory,), {})()) and len(mended.scalars("train/loss")) == 3


def test_a_deleted_run_folder_is_not_called_safe(warnings):
    with unilog.start(Memory(), timeout=60) as run:
        run.log({"x": 1})
        run.flush()
        shutil.rmtree(shutil.move(run.dir, "gone"))
        run.log({"x": 2})
    assert any("deleted or moved" in text for text in warnings())
    assert not [text for text in warnings() if "on disk" in text or "unilog sync" in text]


def test_files_deleted_during_the_run_are_written_again(warnings):
    with unilog.start(["csv", "tensorboard"]) as run:
        run.log({"x": 1})
        run.flush()
        (run.dir / "csv" / "metrics.csv").unlink()
        shutil.rmtree(run.dir / "tensorboard")
        run.log({"x": 2})
    assert stores.csv_scalars(run.dir) == stores.tensorboard_scalars(run.dir) == {"train/x": [(1, 1), (2, 2)]}
    assert warnings() == []


def test_a_rewind_reaches_files_that_windows_keeps_for_a_viewer(monkeypatch, warnings):
    def unless_viewed(operation):
        def refusing(*paths):
            if Path(paths[-1]).name == "metrics.csv" or "tfevents" in Path(paths[-1]).name:
                raise PermissionError
            return operation(*paths)

        return refusing

    with unilog.start(["csv", "tensorboard"]) as run:
        run.log({"x": 1})
        checkpoint = run.state_dict()
        run.log({"x": 99})
        run.log({"x": 99})
        run.flush()
        monkeypatch.setattr(Path, "unlink", lambda path, missing_ok=False: unless_viewed(os.unlink)(path))
        monkeypatch.setattr(
            "unilog.backends.files.replace",
            lambda new, path: (unless_viewed(os.replace) if path.exists() else os.replace)(new, path),
        )
        run.load_state_dict(checkpoint)
        run.log({"x": 2})
    assert stores.csv_scalars(run.dir) == stores.tensorboard_scalars(run.dir) == {"train/x": [(1, 1), (2, 2)]}
    assert warnings() == []


def test_a_closed_output_pipe_changes_neither_the_exit_code_nor_the_wait():
    path = write_script("import unilog; unilog.start(['console', 'csv'], timeout=1e6).log({'x': 1})")
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([sys.executable, path], stdout=writer, stderr=subprocess.PIPE, text=True)
    os.close(writer)
    assert done.returncode == 0 and "Console" not in done.stderr, done.stderr
    assert stores.csv_scalars(only_run()) == {"train/x": [(1, 1)]}


# What a backend is told of the run


def test_a_backend_learns_the_runs_times_and_hears_of_changes_to_its_status():
    seen = []

    class Tracker(Memory, Updatable):
        def open(self, run_info):
            seen.append((run_info.status, run_info.start_time))

        def update(self, run_info):
            seen.append((run_info.status, run_info.end_time))

    began = time.time()
    with unilog.start(Tracker()) as run:
        run.log({"x": 1})
        run.flush()
    ended = time.time()
    assert [status for status, _ in seen] == ["running", "finished"]
    assert began <= seen[0][1] <= seen[1][1] <= ended
    assert send(run, type("Other", (Tracker,), {})()) and seen[2] == ("finished", seen[0][1])


def test_several_callers_deliver_an_ended_run_quietly_and_once(plugin, capsys, warnings):
    train(plugin.Lines(file="a"), id="job")
    run = train([], id="job")
    capsys.readouterr()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda _: deliver(run.dir, 60), range(8)))
    assert Path("a").read_text().split() == list("123456")
    assert capsys.readouterr().err == "" and warnings() == []
