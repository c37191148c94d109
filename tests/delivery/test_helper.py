"""The helper process that a trainer's runs share."""

import importlib
import json
import os
import shutil
import sys
import threading
from pathlib import Path

import psutil
import pytest
from support import stores
from support.processes import expect, helpers, script, started, until, write_script

import unilog
from unilog.delivery.cursor import is_claimed

PLUGIN = """
import json, os, time
from pathlib import Path

import unilog
from unilog.backends import Addressed, Traits, Uploading


class Reporter(unilog.Backend, Addressed):
    server: str = "a"
    traits = Traits(helper_process=True)

    def destination(self):
        return self.server

    def open(self, run_info):
        self._folder = run_info.dir

    def write(self, records):
        while (self._folder / "hang").exists():
            (self._folder / "hanging").touch()
            time.sleep(0.02)
        self._note(steps=[record.step for record in records])

    def close(self, status):
        self._note(status=status)

    def _note(self, **facts):
        facts |= {"pid": os.getpid(), "cwd": os.getcwd(), "team": os.environ.get("TEAM")}
        facts |= {"key": os.environ.get("TRACKER_API_KEY")}
        with (self._folder / "seen").open("a") as file:
            print(json.dumps(facts), file=file)


class Uploader(Reporter, Uploading):
    kinds = frozenset({unilog.Scalar, unilog.Text})

    def upload(self, records):
        time.sleep(0.3)  # so that the trainer hears of it while it lasts
        (self._folder / "uploaded").touch()
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "reporter.py").write_text(PLUGIN)
    sys.path.append(str(folder))
    yield folder
    sys.path.remove(str(folder))


@pytest.fixture
def reporter(site):
    return importlib.import_module("reporter").Reporter


def begin(backend, **options):
    run = unilog.start(backend, capture=(), **options)
    run.log({"x": 1})
    return run


def seen(folder):
    """All that the plug-in has noted of a run, the latest word counting."""
    notes = [json.loads(line) for line in (folder / "seen").read_text().splitlines()]
    return {**notes[-1], "steps": [step for note in notes for step in note.get("steps", ())]}


def close(*runs):
    for run in runs:
        run.close()
    return [seen(run.dir) for run in runs]


def test_runs_in_a_row_share_a_helper_and_each_has_its_own_environment_and_folder(reporter, monkeypatch, warnings):
    threads, notes, home = set(threading.enumerate()), [], Path.cwd()
    for team in ("red", "blue"):
        (home / team).mkdir()
        monkeypatch.chdir(home / team)
        monkeypatch.setenv("TEAM", team)
        notes += close(begin(reporter(server=team)))
    monkeypatch.delenv("TEAM")
    notes += close(begin(reporter()))
    assert [(note["team"], Path(note["cwd"]).name) for note in notes] == [
        ("red", "red"), ("blue", "blue"), (None, "blue"),
    ]  # fmt: skip
    assert len({note["pid"] for note in notes} - {os.getpid()}) == 1
    assert set(threading.enumerate()) <= threads and warnings() == []


def test_other_credentials_get_another_helper_and_few_are_kept(reporter, monkeypatch):
    pids = []
    for token in ("first-secret", "second-secret", "third-secret"):
        monkeypatch.setenv("TRACKER_API_KEY", token)
        pids.append(close(begin(reporter()))[0]["pid"])
    assert len(set(pids)) == 3 and list(map(psutil.pid_exists, pids)) == [False, True, True]


def test_open_runs_share_a_helper_only_for_one_destination_and_environment(reporter, monkeypatch):
    runs = [begin(reporter()), begin(reporter(server="b"))]
    monkeypatch.setenv("PL_GLOBAL_SEED", "7")
    runs.append(begin(reporter()))
    monkeypatch.setenv("TEAM", "red")
    runs.append(begin(reporter()))
    first, elsewhere, seeded, red = close(*runs)
    assert first["pid"] == seeded["pid"] and len({first["pid"], elsewhere["pid"], red["pid"]}) == 3
    assert (first["team"], red["team"]) == (None, "red")


def test_a_run_that_hangs_holds_up_no_other_and_its_helper_ends_with_the_last_of_them(reporter, warnings):
    stuck, other = begin(reporter(), timeout=0), begin(reporter())
    (stuck.dir / "hang").touch()
    stuck.log({"x": 2})
    until((stuck.dir / "hanging").exists)
    other.flush()
    stuck.close()
    assert "unilog sync" in warnings()[0]
    other.log({"x": 2})
    (note,) = close(other)
    assert (note["steps"], note["status"], len(warnings())) == ([1, 2], "finished", 1)
    assert not psutil.pid_exists(note["pid"])
    assert not is_claimed(stuck.dir, next(stuck.dir.glob("delivery/*.lock")).stem)


def test_all_the_runs_of_a_helper_that_dies_go_on(reporter, warnings):
    runs = [begin(reporter()) for _ in range(3)]
    for run in runs:
        run.flush()
    (pid,) = {seen(run.dir)["pid"] for run in runs}
    psutil.Process(pid).kill()
    for run in runs:
        run.log({"x": 2})
    assert [(note["steps"], note["status"]) for note in close(*runs)] == [([1, 2], "finished")] * 3
    assert warnings() == []


def test_the_trainer_hears_that_an_upload_has_ended(site, warnings):
    run = begin(importlib.import_module("reporter").Uploader(), timeout=5)
    run.log({"note": "hello"})
    run.flush()
    assert (run.dir / "uploaded").exists()
    assert close(run)[0]["status"] == "finished" and warnings() == []


def test_an_idle_helper_that_has_died_is_replaced(reporter, warnings):
    (first,) = close(begin(reporter()))
    psutil.Process(first["pid"]).kill()
    (second,) = close(begin(reporter()))
    assert second["pid"] != first["pid"] and second["steps"] == [1] and warnings() == []


def test_a_frozen_idle_helper_neither_blocks_the_next_run_nor_keeps_it(reporter, monkeypatch, warnings):
    monkeypatch.setattr("unilog.util.child._PING_PATIENCE", 0.2)
    (first,) = close(begin(reporter()))
    psutil.Process(first["pid"]).suspend()
    monkeypatch.setenv("TEAM", "more than a pipe holds " * 4_000)
    (second,) = close(begin(reporter()))
    assert second["steps"] == [1] and not psutil.pid_exists(first["pid"]) and warnings() == []


def test_a_renewed_token_is_used_but_not_one_that_came_with_another_server(reporter, monkeypatch):
    monkeypatch.setenv("TRACKER_URL", "http://a.invalid")
    monkeypatch.setenv("TRACKER_API_KEY", "first")
    run = begin(reporter())
    monkeypatch.setenv("TRACKER_API_KEY", "renewed")
    run.flush()
    monkeypatch.setenv("TRACKER_URL", "http://b.invalid")
    monkeypatch.setenv("TRACKER_API_KEY", "for b")
    assert close(run)[0]["key"] == "renewed"


def test_a_helper_imports_nothing_from_the_working_folder(reporter, monkeypatch, no_helper):
    for name in ("json", "linecache", "pickle", "sitecustomize", "reporter"):
        Path(f"{name}.py").write_text(f"open({str(Path('executed').absolute())!r}, 'w').close()")
    monkeypatch.setattr(sys, "path", ["", *sys.path])
    monkeypatch.setenv("PYTHONPATH", ".")
    (note,) = close(begin(reporter()))
    assert note["pid"] != os.getpid() and note["cwd"] == os.getcwd() and not Path("executed").exists()


def test_a_forked_trainer_has_its_own_helper_and_exit_leaves_none(site):
    code = f"""
        import os, sys, unilog
        sys.path.append({str(site)!r})
        from reporter import Reporter

        def train(id):
            with unilog.start(Reporter(), project="p", id=id) as run:
                run.log({{"x": 1}})

        train("before")
        if os.fork() == 0:
            train("forked")
            sys.exit()
        os.wait()
        train("after")
    """
    assert "Traceback" not in script(code).stderr
    before, forked, after = (seen(Path("runs/p", id))["pid"] for id in ("before", "forked", "after"))
    assert before == after != forked and not psutil.pid_exists(before) and not psutil.pid_exists(forked)


def test_after_kill_9_all_open_runs_are_ended_and_then_the_helper(site):
    code = f"""
        import sys, unilog
        sys.path.append({str(site)!r})
        from reporter import Reporter

        runs = [unilog.start(Reporter(), project="p", id=id) for id in "ab"]
        for run in runs:
            run.log({{"x": 1}})
            run.state_dict()
        print("ready")
        input()
    """
    with started(write_script(code)) as child:
        expect(child, "ready")
        (helper,) = until(lambda: helpers(child.pid))
    until(lambda: not helper.is_running() or helper.status() == "zombie")
    assert [(note["steps"], note["status"]) for note in map(seen, Path("runs/p").iterdir())] == [([1], "killed")] * 2


def test_a_database_that_was_replaced_between_runs_gets_the_next(database, empty_database, warnings):
    for _ in range(3):
        Path("mlflow.db").unlink()
        shutil.copy(empty_database, "mlflow.db")
        (run := begin("mlflow")).close()
    assert stores.mlflow_scalars(database, run.id)["train/x"] == [(1, 1)] and warnings() == []
