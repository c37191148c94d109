"""MLflow's own ways: which run is whose, what hosted servers refuse, and how a run looks in the web app."""

import json
import nturl2path
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from mlflow import MlflowClient
from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_TIMEOUT
from mlflow.exceptions import RestException
from support import stores
from support.commands import sync
from support.processes import script

import unilog
from unilog.backends import MLflow
from unilog.backends.mlflow import target
from unilog.delivery import sender


@pytest.fixture(autouse=True)
def quick_refusals(monkeypatch):
    monkeypatch.setattr(sender, "_PATIENCE", (0,))


def start(**options):
    return unilog.start(MLflow(process=False), **{"project": "lab", **options})


def train(values, **options):
    with start(**options) as run:
        for value in values:
            run.log({"loss": value})
    return run


def curves(database):
    client = MlflowClient(database)
    histories = (client.get_metric_history(run.info.run_id, "train/loss") for run in stores.mlflow_runs(database))
    return sorted(sorted((point.step, point.value) for point in history) for history in histories)


def refuse(monkeypatch, code, when):
    """Answer as a hosted server does, for each request in which `when(metrics, params, tags)` holds."""
    log_batch = MlflowClient.log_batch

    def limited(client, run_id, metrics=(), params=(), tags=(), synchronous=None):
        if when(metrics, params, tags):
            raise RestException({"error_code": code, "message": "over the limit"})
        return log_batch(client, run_id, metrics, params, tags, synchronous)

    monkeypatch.setattr(MlflowClient, "log_batch", limited)


def test_a_new_run_with_an_old_id_is_a_new_run_but_a_lost_cursor_is_not(database):
    shutil.rmtree(train([1, 1], id="debug").dir)
    run = train([2], id="debug")
    shutil.rmtree(run.dir / "delivery")
    assert sync([run.dir], (), None, 60)
    assert curves(database) == [[(1, 1), (2, 1)], [(1, 2)]]


def test_a_replayed_run_ends_when_it_ended_and_shows_its_source(database, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["my scripts/train.py", "--lr", "1"])
    with unilog.start([], tags={"git_commit": "abc123"}) as run:
        run.log({"loss": 1})
    ended = json.loads((run.dir / "journal.jsonl").read_text().splitlines()[-1])["time"]
    assert sync([run.dir], ["mlflow"], None, 60)
    found = stores.mlflow_run(database)
    assert (found.info.status, found.info.end_time) == ("FINISHED", round(ended * 1000))
    source = {name.removeprefix("mlflow.source."): tag for name, tag in found.data.tags.items() if "source" in name}
    assert source == {"name": "my scripts/train.py", "type": "LOCAL", "git.commit": "abc123"}


def test_the_link_opens_a_training_run_and_the_loss_is_listed_before_histograms(database, capsys):
    with start() as run:
        run.log({"loss": 3})
        run.log({"loss": 0.5}, phase="val")
        run.flush()
        assert sorted(stores.mlflow_scalars(database)) == ["train/loss", "val/loss"]
        run.log({"gradients/w": unilog.Histogram(np.arange(9))}, phase=None)
        run.log({"loss": 2})
    found = stores.mlflow_scalars(database)
    assert sorted(found)[:3] == ["_loss/train", "_loss/val", "gradients/w/max"]
    assert (found["_loss/train"], found["_loss/val"]) == (found["train/loss"], found["val/loss"])
    assert f"/runs/{stores.mlflow_run(database).info.run_id}?workflowType=machine_learning" in capsys.readouterr().err


def histograms(prefix, count):
    return {f"{prefix}/{number}": unilog.Histogram([-number, number]) for number in range(count)}


def test_many_histograms_get_one_curve_each_and_keep_their_bins(database, tmp_path):
    with start(id="a") as run:
        run.log({"loss": 1, **histograms("early", 2)}, phase=None)
    with start(id="a") as run:
        run.log({"loss": 1, **histograms("early", 2), **histograms("late", 99)}, phase=None)
    with start(id="a") as run:
        run.log({"loss": 1, "late/7": unilog.Histogram([0, 1, np.nan])}, phase=None)
    found = stores.mlflow_scalars(database)
    usual = ("p05", "p25", "p50", "p75", "p95", "min", "max")
    early = {f"early/{number}/{label}" for number in range(2) for label in usual}
    assert found.keys() == early | {f"late/{number}/std" for number in range(99)} | {"loss", "late/7/nonfinite"}
    assert (found["early/1/max"], found["late/7/std"]) == ([(1, 1), (2, 1)], [(2, 7), (3, 0.5)])
    folder = MlflowClient(database).download_artifacts(stores.mlflow_run(database).info.run_id, "histograms", tmp_path)
    bins = json.loads(next(Path(folder).glob("step-00000002-*")).read_text())
    assert len(bins) == 101 and bins["late/7"]["counts"] == [1, *[0] * 62, 1]


def test_the_curves_of_histograms_can_be_chosen(database):
    with unilog.start(MLflow(process=False, histogram_curves="Mean, max")) as run:
        run.log(histograms("h", 101), phase=None)
    found = stores.mlflow_scalars(database)
    assert len(found) == 202 and (found["h/100/mean"], found["h/100/max"]) == ([(0, 0)], [(0, 100)])
    with pytest.raises(ValueError, match="p05"):
        MLflow(histogram_curves=["median"])


def test_an_unusable_artifact_store_holds_back_nothing_and_gets_its_files_by_sync(database, warnings):
    Path("volume").write_text("not a folder")
    MlflowClient(database).create_experiment("lab", Path("volume/artifacts").absolute().as_uri())
    run = train([1, 2], hparams={"lr": 0.1}, timeout=1e6, capture=())
    found = stores.mlflow_run(database)
    assert (found.info.status, found.data.params, curves(database)) == ("FINISHED", {"lr": "0.1"}, [[(1, 1), (2, 2)]])
    assert "file store" in warnings()[0] and "unilog sync" in warnings()[1]
    Path("volume").unlink()
    assert sync([run.dir], (), None, 60) and list(stores.mlflow_files(database)) == ["hparams.json"]


@pytest.mark.parametrize("what", ["run", "experiment"])
def test_what_was_deleted_in_mlflow_is_named_and_not_waited_for(what, database, warnings):
    client = MlflowClient(database)
    with start(timeout=1e6) as run:
        run.log({"loss": 1})
        run.flush()
        info = stores.mlflow_run(database).info
        client.delete_run(info.run_id) if what == "run" else client.delete_experiment(info.experiment_id)
        run.log({"loss": 2})
    assert "was deleted" in warnings()[0] and len(warnings()) == 2
    assert sync([run.dir], (), None, 1e6) == (what == "run")
    assert curves(database) == ([[(1, 1), (2, 2)]] if what == "run" else [])


@pytest.mark.parametrize("settings", [{"run_id": "mistyped"}, {"experiment": "id:99"}, {"tracking_uri": "arn:made:up"}])
def test_a_wrong_address_is_named_and_not_waited_for(settings, database, warnings):
    unilog.start(MLflow(process=False, **settings), timeout=1e6).close()
    assert "cannot go on" in warnings()[0] and not list(Path().glob("arn*"))


@pytest.mark.parametrize("code", ["INVALID_PARAMETER_VALUE", "QUOTA_EXCEEDED"])
def test_params_beyond_a_servers_limit_are_counted_and_kept_in_the_artifact(code, database, monkeypatch, warnings):
    refuse(monkeypatch, code, lambda metrics, params, tags: any(int(param.value) >= 45 for param in params))
    config = {f"p{number}": number for number in range(100)}
    train([1], hparams=config)
    assert len(stores.mlflow_run(database).data.params) == 45 and curves(database) == [[(1, 1)]]
    assert json.loads(stores.mlflow_files(database)["hparams.json"].read_text()) == config
    assert len(warnings()) == 1 and "55 of 100 were left out" in warnings()[0]


def test_a_quota_on_tags_or_series_lets_the_rest_go_on(database, monkeypatch, warnings):
    def is_extra(metrics, params, tags):
        return any("extra" in item.key for item in [*metrics, *tags])

    refuse(monkeypatch, "RESOURCE_LIMIT_EXCEEDED", is_extra)
    with start(tags={"extra": 1, "team": "a"}) as run:
        run.log({"loss": 1, "extra": 2})
    found = stores.mlflow_run(database)
    assert (found.info.status, found.data.metrics, found.data.tags["team"]) == ("FINISHED", {"train/loss": 1}, "a")
    tags, series = warnings()
    assert "'extra'" in tags and "quota" in series


def test_sync_goes_to_the_workspace_that_the_run_was_meant_for(database, monkeypatch):
    context = pytest.importorskip("mlflow.utils.workspace_context")
    seen = []

    def unreachable(uri):
        seen.append(context.get_request_workspace())
        raise unilog.backends.PermanentError

    monkeypatch.setattr("unilog.backends.mlflow.runs.connect", unreachable)
    without = train([1])
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team")
    within = train([1])
    monkeypatch.setenv("MLFLOW_WORKSPACE", "other")
    sync([without.dir, within.dir], (), None, 60)
    sync([within.dir], ["mlflow"], None, 60)
    assert seen == [None, "team", "default", "team", "other"] and os.environ["MLFLOW_WORKSPACE"] == "other"


def test_on_databricks_the_experiment_is_a_path_and_a_notebook_sends_from_a_thread(monkeypatch):
    backend = MLflow(tracking_uri="databricks")
    with pytest.raises(ValueError, match="absolute path"):
        backend.for_run("lab", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "/Users/me/lab")
    outside = backend.for_run("lab", None)
    monkeypatch.delenv("MLFLOW_EXPERIMENT_NAME")
    monkeypatch.setattr("mlflow.tracking.default_experiment.registry.get_experiment_id", lambda: "77")
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "17.3")
    inside = backend.for_run("lab", None)
    assert [(one.experiment, one.process) for one in (outside, inside)] == [("/Users/me/lab", True), ("id:77", False)]


def test_a_password_with_a_slash_is_neither_stored_nor_shown():
    backend = MLflow(tracking_uri="postgresql://me:ab/hunter2@db.invalid/mlflow").for_run(None, None)
    assert backend.destination() == backend.stored()["tracking_uri"] == "postgresql://db.invalid/mlflow"


def test_a_short_script_that_never_closes_arrives_from_a_thread(database):
    script("import unilog; unilog.start({'type': 'mlflow', 'process': False}, hparams={'a': 1}).log({'loss': 1})")
    assert curves(database) == [[(1, 1)]] and "hparams.json" in stores.mlflow_files(database)


def test_an_evaluation_leaves_an_ended_run_as_it_was_and_training_reopens_it(database, monkeypatch):
    def facts():
        found = stores.mlflow_run(database)
        return found.info.status, found.info.end_time, found.data.tags["mlflow.source.name"]

    monkeypatch.setattr(sys, "argv", ["train.py"])
    with pytest.raises(MemoryError), start(id="job") as run:
        run.log({"loss": 1})
        raise MemoryError
    failed = facts()
    assert failed[0] == "FAILED"
    monkeypatch.setattr(sys, "argv", ["evaluate.py"])
    with start(id="job") as run:
        run.log({"acc": 0.5}, phase="test")
        run.flush()
        assert facts() == failed
    assert facts() == failed and stores.mlflow_scalars(database)["test/acc"] == [(1, 0.5)]
    monkeypatch.setattr(sys, "argv", ["again.py"])
    with start(id="job") as run:
        run.flush()
        run.log({"loss": 2})
        run.flush()
        assert (facts()[0], facts()[2]) == ("RUNNING", "again.py")
    assert facts()[0] == "FINISHED" and facts()[1] > failed[1]


@pytest.mark.parametrize("id", [None, "job"])
def test_a_checkpoint_whose_folder_is_gone_continues_its_mlflow_run(id, database):
    with start(id="job") as run:
        run.log({"loss": 1})
        checkpoint = run.state_dict()
    shutil.rmtree(run.dir)
    with start(id=id) as run:
        run.flush()
        run.load_state_dict(checkpoint)
        run.log({"loss": 2})
    assert curves(database) == [[(1, 1), (2, 2)]]


def test_a_fork_is_a_whole_run_beside_its_parent(database):
    with start(id="parent", group="study") as parent:
        parent.log({"loss": 1})
        checkpoint = parent.state_dict()
        parent.log({"loss": 2})
    before = stores.mlflow_run(database, "parent").to_dictionary()
    with unilog.start([MLflow(process=False), "csv"], project="lab", group="study") as fork:
        fork.load_state_dict(checkpoint)
        fork.log({"loss": 7})
    assert curves(database) == [[(1, 1), (2, 2)], [(1, 1), (2, 7)]]
    assert stores.mlflow_run(database, "parent").to_dictionary() == before
    for tags in (
        stores.mlflow_run(database, fork.id).data.tags,
        dict(map(dict.values, stores.csv_rows(fork.dir, "tags.csv"))),
    ):
        assert (tags["parent"], tags["parent_step"], tags["group"]) == ("parent", "1", "study")
        assert "mlflow.parentRunId" not in tags


def test_what_joins_an_ended_run_arrives_once_and_leaves_it_ended(database):
    run = train([1, 2])
    info = stores.mlflow_run(database).info
    for step in (1, 2):
        with unilog.join(run.dir) as guest:
            guest.log({"acc": step, "picture": unilog.Image(np.eye(2))}, phase="val", step=step)
    assert stores.mlflow_run(database).info == info
    assert stores.mlflow_scalars(database)["val/acc"] == [(1, 1), (2, 2)]
    assert sum(name.endswith(".png") for name in stores.mlflow_files(database)) == 2


def test_an_older_client_stores_pictures_under_names_that_survive_a_url(database, monkeypatch):
    monkeypatch.setattr("mlflow.__version__", "3.10.1")
    with unilog.start(MLflow(process=False)) as run:
        run.log({"picture": unilog.Image(np.zeros((2, 2, 3), np.uint8))}, step=55, phase="val")
    theirs = stores.mlflow_run(database)
    paths = sorted(one.path for one in stores.mlflow_client(database).list_artifacts(theirs.info.run_id, "images"))
    endings = [re.sub(r"^images/val_picture\+step\+55\+timestamp\+\d+\+\w+", "", path) for path in paths]
    assert endings == ["+compressed.webp", ".png"] and theirs.data.tags["mlflow.loggedImages"] == "True"


def test_pictures_of_any_shape_have_the_names_that_mlflow_gives_and_a_retry_adds_none(database):
    with start() as run:
        run.log({"picture": unilog.Image(np.zeros((1, 900, 3), np.uint8))}, step=5, phase="val")
    shutil.rmtree(run.dir / "delivery")
    assert sync([run.dir], (), None, 60)
    client, ours = MlflowClient(database), stores.mlflow_run(database).info.run_id
    theirs = client.create_run("0").info.run_id
    client.log_image(theirs, np.zeros((2, 2, 3), np.uint8), key="val/picture", step=5, synchronous=True)

    def names(run_id):
        paths = (one.path for one in client.list_artifacts(run_id, "images"))
        return sorted(re.sub(r"timestamp\+\d+\+[\w-]+", "", path) for path in paths)

    assert len(names(ours)) == 2 and (names(ours) == names(theirs) or "~" not in names(theirs)[0])


def test_awkward_file_names_reach_a_server_and_a_retry_repeats_no_file(proxy, monkeypatch, warnings):
    names = ["fold#1.csv", "fold_1.csv", "100%23.txt", "what?.txt", "part#2/weights.bin"]
    Path("export/part#2").mkdir(parents=True)
    for name in names:
        Path("export", name).write_text(name)
    stored, answer = [], proxy.answer

    def fail_once(request, body):
        result = answer(request, body)
        stored.extend([body.decode()] * (request.command == "PUT"))
        return (503, b"{}") if request.command == "PUT" and len(stored) == 3 else result

    monkeypatch.setattr(proxy, "answer", fail_once)
    with unilog.start(MLflow(tracking_uri=proxy.url, process=False), capture=()) as run:
        run.log({"export": unilog.Artifact("export"), "table": unilog.File(b"table", "a#b.csv")})
    assert sorted(stored) == sorted([*names, "table"]) and warnings() == []


def test_an_upload_gets_longer_than_other_calls_and_the_users_own_calls_keep_their_limit(database, monkeypatch):
    limits = {}
    for method in ("log_batch", "log_artifact"):
        note = lambda *_, method=method, **__: limits.update({method: MLFLOW_HTTP_REQUEST_TIMEOUT.get()})  # noqa: E731
        monkeypatch.setattr(MlflowClient, method, note)
    Path("weights").write_bytes(bytes(3_000_000))
    with start(capture=()) as run:
        run.log({"x": 1, "export": unilog.Artifact("weights")})
    assert limits == {"log_batch": 20, "log_artifact": 123} and MLFLOW_HTTP_REQUEST_TIMEOUT.get() == 120


def test_a_name_given_in_mlflow_outlasts_a_refused_value(database, monkeypatch):
    refuse(monkeypatch, "INVALID_PARAMETER_VALUE", lambda metrics, *_: any("bad" in one.key for one in metrics))
    with start() as run:
        run.log({"loss": 1})
        run.flush()
        MlflowClient(database).update_run(stores.mlflow_run(database).info.run_id, name="the good one")
        run.log({"bad": 1})
    assert stores.mlflow_run(database).info.run_name == "the good one"


def test_the_experiment_that_the_script_has_set_comes_before_a_site_wide_name(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "site")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "7")  # as mlflow.set_experiment leaves it
    assert MLflow().for_run(None, None).experiment == "id:7"


def test_a_changed_name_leaves_its_original_in_a_tag(database):
    with start(hparams={"lr@0": 1}) as run:
        run.log({"AR@100": 1, "AR_100": 2, "note!": "text"})
    tags = stores.mlflow_run(database).data.tags
    originals = {name: value for name, value in tags.items() if name.startswith("unilog.name.")}
    assert sorted(originals.values()) == ["lr@0", "train/AR@100", "train/note!"]
    assert originals[f"unilog.name.{max(stores.mlflow_scalars(database), key=len)[-8:]}"] == "train/AR@100"


def test_a_file_store_on_a_windows_drive_is_found(monkeypatch):
    monkeypatch.setattr("urllib.request.url2pathname", nturl2path.url2pathname)
    Path(r"C:\my runs").mkdir()
    assert not target.is_foreign("file:///C:/my%20runs") and target.is_foreign("file:///C:/others")
