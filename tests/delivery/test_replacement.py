"""A tracker's run is replaced when it holds points that were taken back."""

import math
import shutil
from pathlib import Path
from typing import ClassVar

import numpy as np
import pytest
from support import stores
from support.commands import sync

import unilog
from unilog.backends import MLflow, Point, Replaceable, Rerun, WandB
from unilog.delivery.replacement import standing
from unilog.journal.cuts import Cut, Gap
from unilog.journal.rewinds import Rewind
from unilog.loggables import Record, Scalar

CLEAN = [(step, step) for step in range(1, 6)]


def picture(shade):
    return unilog.Image(np.full((4, 4), shade, np.uint8))


def crash(backend, beyond=3, **options):
    """Returns the state of step 3. The losses after that are wrong."""
    with pytest.raises(MemoryError), unilog.start(backend, id="job", capture=(), **options) as run:
        for step in range(1, 4 + beyond):
            run.log(
                {"loss": step if step <= 3 else 99, "tokens": 100, "view": None if step % 3 != 2 else picture(step)}
            )
            if step == 3:
                state = run.state_dict()
        raise MemoryError
    return state


def resume(backend, state, last=5, **options):
    with unilog.start(backend, id="job", capture=(), **options) as run:
        run.load_state_dict(state)
        for step in range(run.step + 1, last + 1):
            run.log({"loss": step, "tokens": 100})
    return run


class Tracker(unilog.Backend, Replaceable):
    """A plug-in. `dies_in` names calls that fail once, after they have had their effect."""

    kinds = (unilog.Scalar,)
    runs: ClassVar[dict] = {}
    successors: ClassVar[dict] = {}
    dies_in: ClassVar[list] = []

    def _survive(self, call):
        if call in self.dies_in:
            self.dies_in.remove(call)
            raise ConnectionError

    def open(self, run_info):
        self._info = run_info
        id = run_info.state.get("id", "first")
        while id in self.successors:
            id = self.successors[id]
        self._use(id)

    def _use(self, id):
        self._info.state["id"] = self._info.tracker_id = self._info.link = id
        self._points = self.runs.setdefault(id, {})

    def write(self, records):
        self._points.update({(name, r.step, r.time): one.value for r in records for name, one in r.values.items()})

    def last_points(self):
        return [Point(*point) for point in self._points]

    def read(self, run):
        self._survive("read")
        return [Record(step, 0, time, {name: Scalar(v)}) for (name, step, time), v in self.runs[run].items()]

    def start_successor(self):
        self.runs[id := self._info.tracker_id + "+"] = {}
        self._use(id)
        self._survive("start_successor")

    def write_back(self, records):
        self.write(records)
        self._survive("write_back")

    def hand_over(self, old, taken, names):
        self.successors[old] = self._info.tracker_id
        self._survive("hand_over")

    def retire(self):
        for old in self.successors:
            self.runs.pop(old, None)
            yield self._survive("retire")


@pytest.fixture
def curves():
    """A function that gives the loss of each run on the plug-in's tracker."""
    for store in (Tracker.runs, Tracker.successors, Tracker.dies_in):
        store.clear()
    return lambda: {
        id: sorted((step, value) for (name, step, _), value in points.items() if name == "train/loss")
        for id, points in Tracker.runs.items()
    }


@pytest.mark.parametrize("keeps_folder", [True, False])
def test_a_plug_ins_run_is_replaced_whichever_of_its_calls_fail(curves, keeps_folder, caplog):
    state = crash(Tracker())
    if not keeps_folder:
        shutil.rmtree("runs")
    Tracker.dies_in += ["read", "start_successor", "write_back", "hand_over", "retire"]
    run = resume(Tracker(), state)
    assert curves() == {"first+": CLEAN}
    assert run.links["tracker"] == unilog.read(run.dir).links["tracker"] == unilog.Link("first+", "first+")
    assert sum("a new run takes its place: first+" in line for line in caplog.messages) == 1


@pytest.mark.parametrize("keeps_folder", [True, False])
def test_a_resume_that_takes_back_nothing_that_was_sent_keeps_the_run(curves, keeps_folder):
    state = crash(Tracker(), beyond=0)
    if not keeps_folder:
        shutil.rmtree("runs")
    resume(Tracker(), state)
    assert curves() == {"first": CLEAN}


def test_steps_that_were_never_sent_cost_no_new_run(curves):
    state = crash(Tracker(exclude="train/loss", include="val/*"))
    assert resume(Tracker(include="val/*"), state).links["tracker"].id == "first"


def test_overlap_keeps_one_run(curves, warnings):
    resume(Tracker(on_rewind="Overlap"), crash(Tracker(on_rewind="overlap")))
    assert curves() == {"first": sorted([*CLEAN, (4, 99), (5, 99), (6, 99)])}
    assert not any("overlap" in line for line in warnings())


def test_loading_a_checkpoint_on_a_fresh_disk_takes_nothing_back_until_it_is_trained(curves):
    state = crash(Tracker())
    shutil.rmtree("runs")
    resume(Tracker(), state, last=3)
    assert list(curves()) == ["first"]
    resume(Tracker(), state)
    assert curves() == {"first+": CLEAN}


def test_a_speed_that_was_lost_with_its_machine_does_not_keep_the_old_run(database):
    state = crash(backend := MLflow(tracking_uri=database, process=False))
    old = stores.mlflow_run(database).info.run_id
    stores.mlflow_client(database).log_metric(old, "perf/steps_per_second", 0.125, step=state["step"])
    resume(backend, state)
    assert stores.mlflow_run(database).info.run_id != old


def test_a_tail_that_only_the_tracker_got_is_taken_back(curves):
    with unilog.start(Tracker(), id="job", capture=()) as run:
        for step in range(1, 4):
            run.log({"loss": step})
        run.flush()
        shutil.copytree("runs", "mirror")
        run.log({"loss": 99})
    resume(Tracker(), {**run.state_dict(), "step": 3}, dir="mirror")
    assert curves() == {"first+": CLEAN}


def test_a_job_that_comes_back_to_an_old_folder_keeps_what_it_trained_elsewhere(curves):
    state = crash(Tracker(), beyond=0)
    with unilog.start(Tracker(), dir="elsewhere", capture=()) as run:
        run.load_state_dict(state)
        run.log({"loss": 4})
        state = run.state_dict()
        run.log({"loss": 99})
    resume(Tracker(), state)
    assert curves() == {"first+": CLEAN}


def test_a_validation_that_is_logged_again_on_a_fresh_disk_replaces_the_old(curves):
    for value in (1.0, 2.0):
        with unilog.start(Tracker(), id="job", capture=()) as run:
            if value == 1:
                run.log({"loss": 1})
                state = run.state_dict()
            else:
                run.load_state_dict(state)
            run.log({"acc": value}, phase="val")
            if value == 2:
                run.log({"loss": 2})
        shutil.rmtree("runs")
    (points,) = Tracker.runs.values()
    assert [value for (name, _, _), value in points.items() if name == "val/acc"] == [2.0]


def test_series_that_count_other_steps_are_judged_by_their_time():
    points = [("val_batch/x", 50, 1.5), ("test/x", 900, 1.5), ("train/x", 2, 2), ("val/x", 3, 2.5), ("train/x", 4, 3)]
    points += [("val_batch/x", 1, 3.5), ("system/cpu", 4, 3.5), ("test/late", 1, 4)]
    records = [Record(step, 0, time, {name: Scalar(0)}) for name, step, time in points]
    left = standing(records, [Gap(-1, -math.inf, 9)], [Cut(Rewind(0, 2, 0), -math.inf, 9)])
    assert {(*record.values, record.step) for record in left} == {
        ("val_batch/x", 50), ("test/x", 900), ("train/x", 2), ("system/cpu", 4), ("test/late", 1),
    }  # fmt: skip


# MLflow


@pytest.fixture
def mlflow(database):
    return lambda **settings: MLflow(tracking_uri=database, process=False, every=1, **settings)


def pictures_on(database):
    return sorted(int(path.split("+")[2]) for path in stores.mlflow_files(database) if path.endswith(".png"))


@pytest.mark.parametrize("keeps_folder", [True, False])
def test_mlflow_ends_with_one_run_that_has_the_users_labels(mlflow, database, keeps_folder):
    state = crash(mlflow(), hparams={"lr": 0.1}, group="sweep")
    client, old = stores.mlflow_client(database), stores.mlflow_run(database).info
    client.update_run(old.run_id, name="renamed")
    for name in ("mlflow.note.content", "owner"):
        client.set_tag(old.run_id, name, "mine")
    if not keeps_folder:
        shutil.rmtree("runs")
    run = resume(mlflow(), state)
    new = stores.mlflow_run(database)
    assert stores.mlflow_scalars(database)["train/loss"] == CLEAN
    assert pictures_on(database) == [2]
    assert (new.info.run_name, new.info.start_time, new.info.status) == ("renamed", old.start_time, "FINISHED")
    labels = {"replaces": old.run_id, "mlflow.note.content": "mine", "owner": "mine", "group": "sweep"}
    assert labels.items() <= new.data.tags.items() and new.data.params == {"lr": "0.1"}
    assert client.get_run(old.run_id).data.tags["replaced_by"] == new.info.run_id == run.links["mlflow"].id


@pytest.mark.parametrize("addition", ["file", "series", "point", "version", "child"])
def test_an_mlflow_run_that_holds_more_than_the_new_one_stays(mlflow, database, addition):
    state = crash(mlflow())
    client, old = stores.mlflow_client(database), stores.mlflow_run(database).info
    if addition == "file":
        client.log_text(old.run_id, "by hand", "notes/why.txt")
    elif addition == "version":
        client.create_registered_model("model")
        client.create_model_version("model", old.artifact_uri, old.run_id)
    elif addition == "child":
        client.create_run(old.experiment_id, tags={"mlflow.parentRunId": old.run_id})
    else:
        client.log_metric(
            old.run_id,
            *(("by hand", 1.0) if addition == "series" else ("train/loss", 7.0)),
            step=2 if addition == "point" else 50,
        )
    resume(mlflow(), state)
    kept = client.get_run(old.run_id)
    assert (kept.info.lifecycle_stage, kept.info.run_name) == ("active", "job (superseded)")
    assert "superseded" in kept.data.tags


def test_mlflows_beginning_on_another_axis_is_cut_at_the_checkpoint(mlflow, database):
    options = {"reduce": {"tokens": "total"}}
    state = crash(mlflow(x="tokens"), **options)
    shutil.rmtree("runs")
    resume(mlflow(x="tokens"), state, **options)
    assert [value for _, value in stores.mlflow_scalars(database)["train/loss"]] == [1, 2, 3, 4, 5]
    assert pictures_on(database) == [200]


@pytest.mark.parametrize("keeps_folder", [True, False])
@pytest.mark.parametrize("call", ["write", "hand_over", "retire"])
def test_an_mlflow_replacement_that_was_given_up_is_finished_later(mlflow, database, monkeypatch, call, keeps_folder):
    def refuse(*arguments):
        raise unilog.backends.PermanentError("killed")

    state = crash(mlflow())
    with monkeypatch.context() as patch:
        for name in {call, "upload"}:
            patch.setattr(MLflow, name, refuse)
        run = resume(mlflow(), state, last=3)
    assert len(stores.mlflow_runs(database)) == 2
    if keeps_folder:
        assert sync([run.dir], (), None, 60)
    else:
        shutil.rmtree("runs")
        resume(mlflow(), state)
    assert stores.mlflow_scalars(database)["train/loss"] == (CLEAN[:3] if keeps_folder else CLEAN)
    assert pictures_on(database) == [2]


def test_an_mlflow_run_of_the_users_is_never_replaced(mlflow, database, warnings):
    id = stores.mlflow_client(database).create_run("0").info.run_id
    assert resume(mlflow(run_id=id), crash(mlflow(run_id=id))).links["mlflow"].id == id
    assert len(stores.mlflow_scalars(database)["train/loss"]) == 8
    assert ["its curves overlap" in line for line in warnings()] == [True]


# W&B and Rerun


@pytest.mark.parametrize("keeps_folder", [pytest.param(True, marks=pytest.mark.slow), False])
def test_wandb_goes_on_in_a_new_run_and_labels_the_old(wandb_service, monkeypatch, keeps_folder):
    for name, value in wandb_service.environment.items():
        monkeypatch.setenv(name, value)
    state = crash(WandB(every=1), group="sweep")
    old = wandb_service.runs["job"]
    old.update(displayName="renamed", notes="mine", tags=[*old["tags"], "keeper"])
    if not keeps_folder:
        shutil.rmtree("runs")
    id = resume(WandB(every=1), state).links["wandb"].id
    new, old = wandb_service.runs[id], wandb_service.runs["job"]
    assert id == wandb_service.current("job") and wandb_service.scalars(id)["train/loss"] == CLEAN
    ((step, path),) = [
        (row["step"], row["train/view"]["path"]) for row in wandb_service.history[id].values() if "train/view" in row
    ]
    assert step == 2 and wandb_service.files[f"{id}/{path}"].startswith(b"\x89PNG")
    assert {"keeper", "replaces=job"} <= set(new["tags"]) and {"superseded", f"replaced_by={id}"} <= set(old["tags"])
    assert (new["notes"], new["groupName"], new["displayName"]) == ("mine", "sweep", "renamed")
    assert old["displayName"] == "renamed (superseded)"


def test_rerun_sets_the_old_recording_aside():
    run = resume(Rerun(), crash(Rerun()))
    assert stores.rerun_scalars(run.dir)["train/loss"] == CLEAN
    assert list(Path(run.dir, "rerun/superseded").glob("*.rrd"))
