"""Runs in a bucket, against a real S3 server. Each `machine` is an empty disk."""

import json
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
from support import stores
from support.commands import call, printed
from support.processes import expect, started, write_script

import unilog
from unilog.journal.bucket import push
from unilog.util.addresses import address_of, path_of

pytestmark = pytest.mark.xdist_group("bucket")


def train(run, steps, loss=1.0):
    for _ in range(steps):
        run.log({"loss": loss, "tokens": 10})


def losses(address):
    return [value for _, value in unilog.read(address).scalars("train/loss")]


def picture(shade):
    return unilog.Image(np.full((4, 4), shade, np.uint8))


def test_a_run_is_read_on_another_machine_and_media_come_only_when_used(bucket, machine, warnings):
    Path("weights.bin").write_bytes(b"w" * 1000)
    with unilog.start(dir=bucket.root, project="p", id="a", hparams={"lr": 0.1}) as run:
        train(run, 3)
        run.log({"picture": picture(7), "weights": unilog.Artifact("weights.bin")})
    journal = (run.dir / "journal.jsonl").read_bytes()

    machine()
    history = unilog.read(f"{bucket.root}/p/a")
    assert (history.dir / "journal.jsonl").read_bytes() == journal
    assert (history.status, history.hparams["lr"]) == ("finished", 0.1)
    assert history.scalars("train/loss") == [(1, 1), (2, 1), (3, 1)]
    assert not bucket.asked("GET", "/media/") and not bucket.asked("GET", "weights.bin")
    assert history.media("train/weights")[0][1].path.read_bytes() == b"w" * 1000
    assert history.media("train/picture")[0][1].to_pil().getpixel((0, 0)) == 7
    assert history.environment["python"]
    assert not warnings() and not Path("s3:").exists()


def test_a_checkpoint_continues_and_forks_on_empty_disks(bucket, machine, warnings):
    options = {"dir": bucket.root, "project": "p", "reduce": {"tokens": "total"}, "backends": []}
    with pytest.raises(MemoryError), unilog.start(**options) as run:
        train(run, 2, loss=1)
        run.log({"picture": picture(7)})
        state = run.state_dict()
        train(run, 2, loss=9)
        raise MemoryError
    machine()
    with unilog.start(**options) as second:
        second.load_state_dict(state)
        train(second, 2, loss=2)
    assert not bucket.asked("GET", "/media/")
    machine()
    with unilog.start(**options | {"backends": "csv"}, fork=True) as fork:
        fork.load_state_dict(state)
        train(fork, 1, loss=3)

    machine()
    found = {history.id: history for history in unilog.runs(bucket.root)}
    assert set(found) == {run.id, fork.id} and second.id == run.id
    assert found[run.id].scalars("train/loss") == [(1, 1), (2, 1), (3, 2), (4, 2)]
    assert found[run.id].scalars("train/tokens")[-1] == (4, 40)
    assert found[fork.id].scalars("train/loss") == [(1, 1), (2, 1), (3, 3)]
    assert found[fork.id].media("train/picture")[0][1].to_pil().getpixel((0, 0)) == 7
    assert stores.csv_scalars(fork.dir)["train/loss"] == [(1, 1), (2, 1), (3, 3)]
    assert not warnings()


def test_the_trackers_cursors_travel_with_the_run(bucket, machine, database):
    backend = {"type": "mlflow", "tracking_uri": database, "every": 1, "process": False}
    for loss in (1, 2):
        machine()
        with unilog.start(backend, dir=bucket.root, id="a") as run:
            train(run, 2, loss)
    assert stores.mlflow_scalars(database)["train/loss"] == [(1, 1), (2, 1), (3, 2), (4, 2)]
    machine()
    (listed,) = json.loads(printed("ls", bucket.root, "--json"))
    assert not listed["unsent"]
    assert unilog.read(listed["dir"]).links["mlflow"].id == stores.mlflow_run(database).info.run_id


@pytest.mark.slow
def test_an_older_attempt_that_is_still_alive_cannot_mix_its_lines_in(bucket, machine, warnings):
    code = f"""
        import unilog
        with unilog.start(dir={bucket.root!r}, project="p", id="a") as run:
            run.log({{"loss": 1}})
            run.state_dict()
            print("saved")
            input()
            for _ in range(5):
                run.log({{"loss": 9}})
                run.state_dict()
    """
    with started(write_script(code)) as older:
        expect(older, "saved")
        machine()
        with unilog.start(dir=bucket.root, project="p", id="a") as run:
            train(run, 2, loss=2)
        said = older.communicate("\n")[1]
    assert said.count("Another attempt has gone on") == 1
    machine()
    assert losses(f"{bucket.root}/p/a") == [1, 2, 2]
    assert [one.step for one in unilog.runs(bucket.root)] == [3]
    assert not warnings()


@pytest.mark.parametrize(
    "fault", [403, pytest.param("hang", marks=pytest.mark.slow), pytest.param("refuse", marks=pytest.mark.slow)]
)
def test_a_bucket_that_fails_is_reported_once_and_the_printed_command_finishes_it(fault, bucket, machine, warnings):
    with unilog.start(dir=bucket.root, project="p", id="a", timeout=0.1) as run:
        train(run, 2)
        run.state_dict()
        bucket.fault = fault
        for _ in range(3):
            train(run, 1)
            run.state_dict()
    (said,) = warnings()
    bucket.fault = None
    assert "is up to date" in call(*shlex.split(said.partition("run: unilog ")[2])).output
    machine()
    assert losses(f"{bucket.root}/p/a") == [1] * 5
    assert unilog.read(f"{bucket.root}/p/a").status == "finished"


@pytest.mark.parametrize("harm", ["missing", "damaged"])
def test_a_part_that_is_missing_or_damaged_is_named(harm, bucket, machine, warnings):
    with unilog.start(dir=bucket.root, project="p", id="a") as run:
        for loss in (1, 2, 3):
            train(run, 1, loss)
            run.state_dict()
    first, second, *_ = bucket.names("/parts/")
    if harm == "missing":
        bucket.files.rm_file(second)
    else:
        bucket.files.pipe_file(second, bucket.files.cat_file(second)[:-9])
    machine()
    assert losses(f"{bucket.root}/p/a") == [1, 3]
    assert any(Path(first if harm == "missing" else second).name in said and harm in said for said in warnings())


def test_the_commands_work_on_an_address(bucket, machine, monkeypatch):
    for id, loss in (("a", 1), ("b", 2)):
        with unilog.start(dir=bucket.root, project="p", id=id, hparams={"lr": loss}) as run:
            train(run, 2, loss)
    machine()
    bucket.requests.clear()
    rows = json.loads(printed("ls", bucket.root, "--json", "--sort=-train/loss"))
    assert [row["dir"] for row in rows] == [f"{bucket.root}/p/b", f"{bucket.root}/p/a"]
    assert not bucket.asked("GET", "parts") and not bucket.asked("GET", "writers")

    monkeypatch.setenv("UNILOG_DIR", bucket.root)
    assert "train/loss" in printed("show", "a")
    assert "lr" in printed("diff", "a", "b")
    printed("export", "b", "-o", "b.csv")
    assert "train/loss" in Path("b.csv").read_text()
    printed("report", bucket.root, "-o", "report.html")
    printed("tag", "a", "good=yes")
    printed("rm", "b", "--yes")
    assert not bucket.names("/p/b/")
    machine()
    assert [(one.id, one.tags["good"]) for one in unilog.runs()] == [("a", "yes")]


def test_a_guest_on_another_machine_adds_to_an_ended_run(bucket, machine):
    with unilog.start(dir=bucket.root, project="p", id="a") as run:
        train(run, 2)
    machine()
    with unilog.join("a", dir=bucket.root) as guest:
        guest.log({"acc": 0.5, "picture": picture(7)}, phase="test", step=1)
    machine()
    history = unilog.read(f"{bucket.root}/p/a")
    assert (history.status, history.scalars("test/acc")) == ("finished", [(1, 0.5)])
    assert history.media("test/picture")[0][1].to_pil().getpixel((0, 0)) == 7


@pytest.mark.slow
def test_a_guest_on_another_machine_adds_to_a_live_run(bucket, machine):
    with unilog.start(dir=bucket.root, project="p", id="a") as run:
        train(run, 2)
        run.state_dict()
        code = f"""
            import unilog
            with unilog.join("{bucket.root}/p/a") as guest:
                guest.log({{"acc": 0.5}}, phase="test", step=1)
        """
        with started(write_script(code), env={"UNILOG_LOCAL_DIR": str(Path("other").absolute())}) as guest:
            assert guest.wait() == 0, guest.stderr.read()
        train(run, 1)
    machine()
    history = unilog.read(f"{bucket.root}/p/a")
    assert (history.step, history.scalars("test/acc")) == (3, [(1, 0.5)])


def test_a_long_run_is_fetched_in_few_requests(bucket, machine, monkeypatch):
    monkeypatch.setattr(push, "_GATHERED", 4)
    with unilog.start(dir=bucket.root, project="p", id="a") as run:
        for loss in range(8):
            train(run, 1, loss)
            run.state_dict()
    machine()
    assert losses(f"{bucket.root}/p/a") == list(range(8))
    assert len(bucket.asked("GET", ".gz")) <= 4 < len(bucket.names("/parts/"))


def test_a_folder_that_was_copied_into_the_bucket_goes_on(bucket, machine):
    with unilog.start(project="p", id="a") as run:
        train(run, 2, loss=1)
    bucket.files.put("runs", f"{bucket.name}/runs", recursive=True)
    assert [one.step for one in unilog.runs(bucket.root)] == [2]
    with unilog.start(dir=bucket.root, project="p", id="a") as run:
        train(run, 1, loss=2)
    machine()
    assert losses(f"{bucket.root}/p/a") == [1, 1, 2]


def test_an_artifact_at_an_address_is_kept(bucket, warnings):
    bucket.files.pipe({f"{bucket.name}/model/a.bin": b"a", f"{bucket.name}/model/sub/b.bin": b"bb"})
    with unilog.start() as run:
        run.log({"model": unilog.Artifact(f"s3://{bucket.name}/model")})
        run.log({"none": unilog.Artifact(f"s3://{bucket.name}/mod")})
    ((_, kept),) = unilog.read(run.dir).media("train/model")
    assert (kept.size, (kept.path / "sub" / "b.bin").read_bytes()) == (3, b"bb")
    (said,) = warnings()
    assert f"no file or folder s3://{bucket.name}/mod" in said


def test_an_address_that_cannot_be_used_raises_at_start(bucket, monkeypatch):
    with pytest.raises(ValueError, match="bucket does not exist"):
        unilog.start(dir="s3://no-such-bucket/runs")
    with pytest.raises(ValueError, match="knows no protocol 's4'"):
        unilog.start(dir="s4://bucket/runs")
    with pytest.raises(ValueError, match="no password") as refusal:
        unilog.start(dir="s3://key:hunter2@bucket/runs")
    assert "hunter2" not in str(refusal.value)
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(ImportError, match=r"unilog-ml\[gcs\]"):
        unilog.start(dir="gs://bucket/runs")
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
    with pytest.raises(ValueError, match="AWS_ACCESS_KEY_ID"):
        unilog.start(dir=bucket.root)


@pytest.mark.parametrize("given", ["s3://b/my runs/", "S3://b/my runs", " s3a://b//my runs", Path("s3://b/my runs")])
def test_an_address_is_the_same_however_it_is_typed(given):
    assert address_of(path_of(given)) == "s3://b/my runs"


@pytest.mark.parametrize("root", ["memory://team/runs", "file://{}/elsewhere"])
def test_other_file_systems_hold_runs_too(root, machine, tmp_path):
    root = root.format(tmp_path)
    for loss in (1, 2):
        machine()
        with unilog.start(dir=root, project=tmp_path.name, id="a") as run:
            train(run, 1, loss)
    machine()
    assert losses(f"{root}/{tmp_path.name}/a") == [1, 2]


def test_summary_writer_writes_event_files_to_an_address(bucket, warnings):
    from unilog.compat import SummaryWriter

    with SummaryWriter(f"s3://{bucket.name}/logs") as writer:
        for step in (1, 2):
            writer.add_scalar("loss", step / 2, step)
    bucket.files.get(f"{bucket.name}/logs", "copy/tensorboard", recursive=True)
    assert stores.tensorboard_scalars("copy")["loss"] == [(1, 0.5), (2, 1)]
    assert not warnings()


@pytest.mark.slow
@pytest.mark.parametrize("where", ["default_root_dir", "dirpath"])
def test_lightnings_remote_checkpoints_stay_remote_and_are_kept(where, bucket, warnings):
    import lightning
    from support import known

    from unilog.frameworks.lightning import UnilogLogger

    address = f"s3://{bucket.name}/job"
    saver = lightning.pytorch.callbacks.ModelCheckpoint(address if where == "dirpath" else None)
    logger = UnilogLogger(checkpoints="last")
    options = {"enable_checkpointing": True, "callbacks": [saver], "logger": logger, "max_epochs": 1}
    trainer = lightning.Trainer(**known.QUIET | options, default_root_dir=None if where == "dirpath" else address)
    trainer.fit(known.lightning_module(lightning.LightningModule)(), known.loader(known.TRAIN))
    logger.run.close()
    (saved,) = bucket.names(".ckpt")
    assert saved.startswith(f"{bucket.name}/job/")
    ((_, kept),) = unilog.read(logger.run.dir).media("checkpoints/last")
    assert kept.path.read_bytes() == bucket.files.cat_file(saved)
    assert not warnings() and not Path("s3:").exists()
