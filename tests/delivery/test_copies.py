"""A copy of a run's folder is synced, updated and synced again. No value is skipped or split."""

import os
import shutil
from pathlib import Path

import pytest
from pydantic import Field
from support import stores

import unilog
from unilog.backends import CSV, MLflow
from unilog.delivery import sync

COPY = Path("copy/p/job")


class Appending(unilog.Backend):
    """It can take nothing back."""

    got: list = Field(exclude=True)

    def write(self, records):
        self.got.extend((name, record.step) for record in records for name in record.values)


def start():
    return unilog.start([], project="p", id="job", capture=())


def update_copy(**options):
    shutil.copytree("runs", "copy", dirs_exist_ok=True, **options)


def send(backend):
    assert sync.Job(COPY, sync.Request(60, backends=[backend])).finish()


@pytest.fixture(params=["csv", "mlflow"])
def store(request):
    """A backend, and a function that reads its curves."""
    if request.param == "csv":
        return CSV(), lambda: stores.csv_scalars(COPY)
    uri = request.getfixturevalue("database")
    return MLflow(tracking_uri=uri, every=1), lambda: stores.mlflow_scalars(uri)


def test_a_copy_from_the_middle_of_a_pass_ends_with_the_mean_of_the_whole_pass(store):
    backend, curves = store
    with start() as run:
        run.log({"loss": 1.0})
        run.log({"acc": 0.0}, phase="val")
        run.state_dict()
        update_copy()
        send(backend)
        run.log({"acc": 1.0}, phase="val")
    update_copy()
    send(backend)
    assert curves()["val/acc"] == [(1, 0.5)]


def test_a_journal_that_another_has_replaced_is_sent_whole():
    with start() as run:
        run.log({"loss": 1.0})
    update_copy()
    with unilog.join(COPY) as guest:
        for _ in range(20):
            guest.log({"acc": 0.5}, phase="val")
    plain = Appending(got=[])
    for backend in (CSV(), plain):
        send(backend)
    with start() as run:
        for _ in range(99):
            run.log({"loss": 2.0})
    update_copy(ignore=shutil.ignore_patterns("summary.json"))
    for backend in (CSV(), plain):
        send(backend)
    assert [step for step, _ in stores.csv_scalars(COPY)["train/loss"]] == list(range(1, 101))
    assert {step for name, step in plain.got if name == "train/loss"} == set(range(1, 101))
    assert "val/acc" not in unilog.read(COPY).names


def test_a_journal_that_is_shorter_for_a_while_repeats_nothing():
    plain = Appending(got=[])
    for shortened in (False, True, False):
        with start() as run:
            for _ in range(30):
                run.log({"loss": 1.0})
        update_copy()
        if shortened:
            os.truncate(COPY / "journal.jsonl", 1_500)
        send(plain)
    assert [step for name, step in plain.got if name == "train/loss"] == list(range(1, 91))


@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_files_that_reach_a_copy_after_their_lines_go_with_the_next_sync(fault, database):
    Path("weights").write_bytes(b"w" * 100)
    with start() as run:
        run.log({"loss": 1.0, "config": unilog.File(b"lr: 0.1", name="a.yaml"), "model": unilog.Artifact("weights")})
    update_copy()
    for path in (*COPY.glob("media/*"), *COPY.glob("artifacts/*/weights")):
        path.unlink() if fault == "missing" else os.truncate(path, 3)
    backends = (CSV(), MLflow(tracking_uri=database), plain := Appending(got=[]))
    for backend in backends:
        send(backend)
    assert not stores.csv_rows(COPY, "media.csv")
    update_copy()
    for backend in backends * 2:
        send(backend)
    assert sorted(row["name"] for row in stores.csv_rows(COPY, "media.csv")) == ["train/config", "train/model"]
    assert sorted(path.stat().st_size for path in stores.mlflow_files(database).values()) == [7, 100]
    assert plain.got.count(("train/config", 1)) == 1
