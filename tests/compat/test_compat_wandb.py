"""`compat.wandb`, mostly beside W&B's own SDK, which runs offline."""

import argparse
import io
import json
import pickle
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
import torch
from support import known, stores

import unilog
from unilog.backends import CSV
from unilog.compat import wandb


@pytest.fixture(autouse=True)
def no_current_run():
    yield
    wandb.finish()


def script(wandb, **options):
    """Each way to name a step, and the common kinds of value."""
    rng = np.random.default_rng(0)
    wandb.init(project="p", name="n", config=argparse.Namespace(lr=0.1, model={"depth": 2}), **options)
    wandb.config.batch = 4
    wandb.config.update({"seed": wandb.config["batch"] + 1})
    wandb.log({"loss": torch.tensor(1.0), "val_loss": 2})
    wandb.log({"loss": 3, "nested": {"a": 4}}, commit=False)
    wandb.log({"loss": 5})
    wandb.log({})
    wandb.log({"loss": 6}, step=10)
    wandb.log({"loss": 7, "Acc/val": np.float32(8)}, step=10)
    wandb.log({"late": 9}, step=4)
    wandb.log({"other": 10})
    wandb.log({"late": 11}, step=10)
    wandb.log({"loss": 12}, step=20, commit=True)
    wandb.log({"bytes": wandb.Image(rng.integers(0, 256, (4, 5, 3), np.uint8))})
    wandb.log({"tensor": wandb.Image(torch.tensor(rng.uniform(0, 255, (3, 4, 5))))})
    wandb.log({"spread": wandb.Histogram(np_histogram=np.histogram([1, 2, 2, 4], 3)), "loss": 13})
    run = wandb.run
    step = run.step
    wandb.finish()
    assert wandb.run is None
    return run, step


def test_names_steps_values_and_pixels_are_those_of_the_real_sdk(warnings):
    import wandb as real

    try:
        _, their_step = script(real, mode="offline", dir="theirs", settings={"console": "off"})
    finally:
        real.teardown()
    run, step = script(wandb, backends="csv")
    history = unilog.read(run.dir)
    rows = stores.wandb_rows("theirs")
    theirs = defaultdict(list)
    for row in rows:
        for name, value in row.items():
            if name[0] != "_" and name.split(".")[0] not in ("bytes", "tensor", "spread"):
                theirs[name].append((row["_step"], value))
    assert stores.csv_scalars(run.dir) == {**theirs, "late": [(4, 9), (10, 11)]} and len(theirs["loss"]) == 5
    assert step == their_step

    for name in ("bytes", "tensor"):
        (row,) = [row for row in rows if f"{name}.path" in row]
        (path,) = Path("theirs").glob(f"wandb/offline*/files/{row[f'{name}.path']}")
        ((step, picture),) = history.media(name)
        assert step == row["_step"]
        np.testing.assert_array_equal(picture.to_pil(), PIL.Image.open(path))
    ((step, spread),) = history.media("spread")
    assert (step, [*spread.counts], [*spread.edges]) == tuple(
        rows[-1][key] for key in ("_step", "spread.values", "spread.bins")
    )

    assert history.hparams == {"lr": 0.1, "model.depth": 2, "batch": 4, "seed": 5}
    assert (history.name, history.dir.parent.name, history.status, history.step) == ("n", "p", "finished", 23)
    assert warnings() == []


def test_by_default_the_run_goes_to_wandb_with_what_only_that_can_use():
    with wandb.init(entity="team", job_type="eval", tags=["a"], mode="offline", config={"lr": 1}) as run:
        wandb.log({"loss": 1})
        wandb.log({"loss": 2}, step=7)
    assert stores.wandb_scalars(run.dir)["loss"] == [(0, 1), (7, 2)]
    assert stores.wandb_config(run.dir)["lr"] == 1
    opened = next(record.run for record in stores.wandb_records(run.dir) if record.HasField("run"))
    assert (opened.entity, opened.job_type) == ("team", "eval") and "a" in opened.tags


def test_it_needs_no_wandb_package_for_other_backends(monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setenv("UNILOG_BACKENDS", "csv")
    run, _ = script(wandb)
    assert stores.csv_scalars(run.dir)["other"] == [(10, 10)]


def test_media_are_kept_with_their_captions(warnings):
    from matplotlib.figure import Figure

    table = wandb.Table(columns=["word", "picture"])
    table.add_data("a", wandb.Image(np.zeros((2, 2))))
    table.add_column("score", [0.5])
    with wandb.init(backends=[]) as run:
        wandb.log(
            {
                "many": [wandb.Image(torch.rand(1, 4, 4), caption=word, boxes={}) for word in "xy"],
                "clip": wandb.Video(np.zeros((2, 3, 4, 4), np.uint8), caption="dark", fps=2),
                "sound": wandb.Audio(np.zeros(9), 8000),
                "page": wandb.Html(io.StringIO("<b>hi</b>")),
                "table": table,
                "figure": Figure((1, 1)),
                "array": torch.arange(40.0),
                "words": "text",
            }
        )
    history = unilog.read(run.dir)
    found = {name: history.media(name)[0][1] for name in history.names if not name.startswith("system/")}
    assert {name: value.kind for name, value in found.items()} == {
        "many/0": "image", "many/1": "image", "clip": "video", "clip/caption": "text", "sound": "audio",
        "page": "html", "table": "table", "figure": "image", "array": "histogram", "words": "text",
    }  # fmt: skip
    ((word, picture, score),) = found["table"].rows
    assert (word, picture.width, score) == ("a", 2, 0.5)
    assert found["many/1"].caption == "y" and np.max(found["many/0"].to_pil()) > 100
    assert warnings() == []


@pytest.mark.parametrize("is_real", [False, True])
def test_masks_and_boxes_in_wandbs_form_become_overlays(is_real, warnings):
    maker = pytest.importorskip("wandb") if is_real else wandb
    mask = np.array([[0, 1, 1, 7]] * 2)
    boxes = [
        {"position": {"minX": 0.25, "minY": 0, "maxX": 0.75, "maxY": 0.5}, "class_id": 1, "scores": {"p": 0.5}},
        {"position": {"middle": [2, 1], "width": 2, "height": 2}, "domain": "pixel", "class_id": 0, "scores": {"p": 1}},
    ]
    names = {0: "sky", 1: "cat"}
    with wandb.init(backends=[]) as run:
        overlays = {
            "masks": {"guess": {"mask_data": mask, "class_labels": names}},
            "boxes": {"found": {"box_data": boxes, "class_labels": names}},
        }
        wandb.log({"picture": maker.Image(np.full((2, 4, 3), 9, np.uint8), **overlays)})
    ((_, picture),) = unilog.read(run.dir).media("picture")
    np.testing.assert_array_equal(picture.masks["guess"].to_numpy(), mask)
    assert picture.boxes["found"].boxes == ((1, 0, 3, 1), (1, 0, 3, 2)) and picture.boxes["found"].scores == (0.5, 1)
    assert picture.classes[1] == "cat" and warnings() == []


def test_plots_become_results_or_a_table_with_its_picture(warnings):
    table = wandb.Table(["x", "y"], [[1, 2], [2, 4]])
    with wandb.init(backends=[]) as run:
        wandb.log(
            {
                "matrix": wandb.plot.confusion_matrix(y_true=[0, 1, 1], preds=[0, 1, 0], class_names=["a", "b"]),
                "roc": wandb.plot.roc_curve(["no", "yes"], [[0.9, 0.1], [0.2, 0.8]]),
                "line": wandb.plot.line(table, "x", "y", title="$5 or $6"),
                "bars": wandb.plot.bar(table, "x", "y"),
                "lines": wandb.plot.line_series([0, 1], [[1, 2], [3, 4]], keys=["p", "q"]),
            }
        )
    history = unilog.read(run.dir)
    found = {name: history.media(name)[0][1] for name in history.names if not name.startswith("system/")}
    assert np.array(found["matrix"].counts).tolist() == [[1, 0], [1, 1]] and found["roc"].area == pytest.approx(1)
    assert found["line_table"].rows == ((1, 2), (2, 4)) and len(found["lines_table"].rows) == 4
    assert {found[name].kind for name in ("line", "bars", "lines")} == {"image"} and warnings() == []


def test_a_saved_file_is_logged_again_once_it_has_changed_and_only_its_last_copy_stays():
    with wandb.init(backends=[]) as run:
        for text in ("first", "first", "second one"):
            if not Path("model.pt").exists() or Path("model.pt").read_text() != text:
                Path("model.pt").write_text(text)
            wandb.save("model.pt")
        Path("model.pt").write_text("the very last")
        Path("train.py").write_text("pass")
        run.log_code()
        assert wandb.save("nothing*") == []
    history = unilog.read(run.dir)
    assert len(history.media("files/model.pt")) in (1, 3)
    assert [path.read_text() for path in Path(run.dir).glob("artifacts/*/model.pt")] == ["the very last"]
    (code,) = [name for name in history.names if name.startswith("artifacts/source")]
    assert [path.name for path in history.media(code)[0][1].path.iterdir()] == ["train.py"]


def test_resume_from_takes_steps_back_and_fork_from_leaves_them():
    def train(**options):
        with wandb.init(backends=[], **options) as run:
            while run.step < 4:
                wandb.log({"loss": len(options) * 10 + run.step})
        return unilog.read(run.dir)

    train(id="job")
    fork = train(fork_from="job?_step=1", name="fork")
    assert (fork.parent, fork.scalars("loss")) == (("job", 1), [(0, 10), (1, 11), (2, 22), (3, 23)])
    assert train(resume_from="job?_step=2", notes="a", job_type="b").scalars("loss") == [
        (0, 10),
        (1, 11),
        (2, 12),
        (3, 33),
    ]


def test_the_wandb_variables_hold_on_every_backend(monkeypatch):
    for name, value in {"PROJECT": "p", "NAME": "n", "RUN_GROUP": "g", "TAGS": "a, b", "JOB_TYPE": "eval"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    with wandb.init(backends=[]) as run:
        run.tags += ("c",)
    history = unilog.read("p/n")
    assert history.tags.items() >= {"group": "g", "a": "", "b": "", "c": "", "job_type": "eval"}.items()
    monkeypatch.setenv("WANDB_MODE", "Disabled")
    assert wandb.init(backends="csv").disabled


def test_changes_within_sections_are_kept_and_come_back_on_resume():
    with wandb.init(backends=[], id="job", config={"data": {"size": 1, "crops": [1, 2]}}) as run:
        run.config["data"]["size"] = 5
        run.summary["best"] = {"acc": 0.5}
        run.summary["best"]["acc"] = 0.75
    assert unilog.read("job").scalars("best.acc") == [(0, 0.75)]
    assert dict(wandb.init(backends=[], id="job", resume="must").config) == {"data": {"size": 5, "crops": [1, 2]}}


def test_stand_ins_that_disagree_on_a_name_keep_both_curves(monkeypatch):
    from unilog.compat import SummaryWriter, mlflow

    monkeypatch.setenv("UNILOG_BACKENDS", "csv")
    with wandb.init() as run, mlflow.start_run(), SummaryWriter("logs") as writer:
        for step in (10, 20):
            wandb.log({"loss": step})
            mlflow.log_metric("loss", step, step=step)
            writer.add_scalar("loss", -step, step)
    curves = stores.csv_scalars(run.dir)
    assert len(unilog.runs()) == 1 and "mlflow/loss" not in curves
    assert (curves["loss"], curves["tensorboard/loss"]) == ([(0, 10), (1, 20)], [(10, -10), (20, -20)])


def test_a_summary_is_logged_without_changing_a_curve_or_the_step():
    with wandb.init(backends=[]) as run:
        wandb.log({"loss": torch.tensor(3.0, requires_grad=True)})
        wandb.log({"loss": torch.tensor(4.0, requires_grad=True)})
        assert wandb.summary["loss"] == 4 and type(wandb.summary["loss"]) is float
        wandb.summary["loss"] = 3
        wandb.run.summary.update({"test_acc": 0.5})
        wandb.run.summary["test_acc"] = 0.75
        assert (run.step, wandb.summary.test_acc) == (2, 0.75)
    history = unilog.read(run.dir)
    assert history.scalars("loss") == [(0, 3), (1, 4)]
    assert (history.scalars("summary/loss"), history.scalars("test_acc")) == ([(1, 3)], [(1, 0.75)])


def test_define_metric_gives_axes_best_values_and_figures(warnings):
    with wandb.init(backends=[CSV(every=1)]) as run:
        wandb.define_metric("val/*", step_metric="tokens", summary="max")
        wandb.define_metric("acc", step_metric="step", summary="min,mean")
        for number, value in enumerate([1, 4, 1]):
            wandb.log({"tokens": 100 * number, "step": 7 * number, "other/acc": 0})
            wandb.log({"val/acc": value, "acc": value})
        assert run.summary["acc"] == {"min": 1, "mean": 2}
    history = unilog.read(run.dir)
    assert history.scalars("best/val/acc")[-1][1] == 4 and history.scalars("summary/acc.mean")[-1][1] == 2
    assert history.scalars("val/acc") == [(0, 1), (100, 4), (200, 1)]
    assert history.scalars("acc") == [(0, 1), (7, 4), (14, 1)]
    assert history.scalars("other/acc") == [(0, 0), (2, 0), (4, 0)] and warnings() == []


def test_watch_and_alert_are_logged_on_the_runs_steps(warnings):
    optimizer = known.sgd(model := known.Model())
    with wandb.init(backends=[]) as run:
        wandb.watch(model, log="all", log_freq=2)
        for _ in range(5):
            wandb.log({"loss": known.update(optimizer, model(torch.ones(2))), "train/lr": 7})
        wandb.alert("Low", "accuracy fell", wandb.AlertLevel.WARN)
    history = unilog.read(run.dir)
    assert [[step for step, _ in history.media(name) if step] for name in ("gradients/w", "weights/w")] == [[2, 4]] * 2
    assert [(step, value.text) for step, value in history.media("alerts")] == [(4, "Low: accuracy fell")]
    assert history.scalars("train/lr") == [(step, 7) for step in range(5)]
    assert len(warnings()) == 1


def test_only_resume_continues_a_run(warnings):
    with wandb.init(backends=[], id="job", resume="allow", config={"lr": 1, "depth": 2}) as first:
        wandb.log({"loss": 1})
        wandb.log({"picture": wandb.Image(np.zeros((2, 2)))}, step=5)
    with wandb.init(backends=[], id="job", resume="must", config={"lr": 3}) as second:
        assert (first.resumed, second.resumed, second.step, second.summary["loss"]) == (False, True, 6, 1)
        assert pickle.loads(pickle.dumps(wandb.config)) == {"lr": 3, "depth": 2}
        wandb.log({"loss": 2})
    with wandb.init(backends=[], id="job") as third:
        wandb.log({"loss": 3})
    assert unilog.read(first.dir).scalars("loss") == [(0, 1), (6, 2)]
    assert unilog.read(third.dir).scalars("loss") == [(0, 3)]
    assert "resume='allow'" in warnings()[0]
    for options in ({"id": "job", "resume": "never"}, {"id": "other", "resume": "must"}):
        with pytest.raises(wandb.Error, match="resume="):
            wandb.init(backends=[], **options)


def test_what_a_sweep_has_chosen_wins_over_the_scripts_config(monkeypatch):
    import wandb as real

    Path("trial.yaml").write_text("lr:\n  value: 0.5\n")
    monkeypatch.setenv("WANDB_SWEEP_ID", "sweep")
    monkeypatch.setenv("WANDB_SWEEP_PARAM_PATH", "trial.yaml")
    monkeypatch.setenv("WANDB_MODE", "offline")
    real.teardown()
    try:
        with wandb.init(config={"lr": 0.1, "depth": 2}) as run:
            wandb.config.update({"lr": 0.2})
            wandb.log({"used": wandb.config.lr})
    finally:
        real.teardown()
    history = unilog.read(run.dir)
    assert (history.hparams, history.scalars("used")) == ({"lr": 0.5, "depth": 2}, [(0, 0.5)])


def test_a_second_init_follows_reinit(monkeypatch):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    first = wandb.init(backends=[])
    assert wandb.init(backends=[]) is first
    with wandb.init(backends=[], reinit="create_new") as beside:
        assert wandb.run is first is not beside
    second = wandb.init(backends=[], reinit=True)
    wandb.finish(exit_code=1)
    assert [unilog.read(run.dir).status for run in (first, second)] == ["finished", "failed"]


def test_join_ends_the_run_so_that_the_next_init_begins_another():
    for value in (1, 2):
        wandb.init(backends=[], name=f"trial{value}")
        wandb.log({"x": value})
        wandb.join()
    assert [unilog.read(f"trial{value}").scalars("x") for value in (1, 2)] == [[(0, 1)], [(0, 2)]]


def test_rarer_calls_that_only_log_are_kept_or_named(warnings):
    with wandb.init(backends=[]) as run:
        run.pin_config_keys(["lr"])
        run.write_logs("warming up")
        table = wandb.Table(["x", "y"], [[3, 1], [4, 6]])
        table.add_computed_columns(lambda number, row: {"gap": row["x"] - row["y"]})
        points = np.ones((2, 3))
        run.log({"table": table, "cloud": wandb.Object3D.from_numpy(points)})
        run.log({"scene": wandb.Object3D.from_point_cloud(points, boxes=[])})
        artifact = wandb.Artifact("weights", "model")
        artifact.add(table, "table")
        artifact.link("registry/models")
    history = unilog.read(run.dir)
    assert history.media("logs")[0][1].text == "warming up"
    assert [list(row) for row in history.media("table")[0][1].rows] == [[3, 1, 2], [4, 6, -2]]
    assert json.loads(history.media("cloud")[0][1].data) == json.loads(history.media("scene")[0][1].data)["points"]
    assert "artifacts/weights" in history.names
    assert len(warnings()) == 1 and "registry/models" in warnings()[0]


def test_lists_and_other_plain_data_are_kept(warnings):
    pictures = [PIL.Image.new("L", (2, 2)), unilog.Image(np.ones((2, 2)))]
    with wandb.init(backends=[]) as run:
        run.log({"lr": [0.5], "recall": (1, torch.tensor(0.25)), "none": [], "pictures": pictures[:1]})
        run.log({"words": ["a", "é"], "file": Path("a.txt"), "ours": pictures[1:]})
    history = unilog.read(run.dir)
    assert [history.scalars(name) for name in ("lr", "recall/0", "recall/1")] == [[(0, 0.5)], [(0, 1)], [(0, 0.25)]]
    assert [history.media(name)[0][1].text for name in ("words", "file")] == ['["a", "é"]', "a.txt"]
    assert [history.media(name)[0][1].kind for name in ("pictures/0", "ours/0")] == ["image", "image"]
    assert not warnings()


def test_a_defined_metric_can_be_an_axis_and_the_summary_tells_the_step_on_resume():
    with wandb.init(backends=CSV(every=1), id="a", name="first") as run:
        assert run.summary.get("_step") is None
        run.define_metric("loss", step_metric=run.define_metric("tokens"))
        for tokens in (100, 200):
            run.log({"loss": 1 / tokens, "tokens": tokens})
        assert (run.settings.run_name, run.sweep_url, run.summary["_runtime"] > 0) == ("first", None, True)
    assert stores.csv_scalars(run.dir)["loss"] == [(100, 0.01), (200, 0.005)]
    assert wandb.init(backends=[], id="a", resume="must").summary["_step"] == 1


def test_a_disabled_run_takes_every_call_and_leaves_nothing(warnings):
    wandb.init(mode="disabled", config={"lr": 1})
    wandb.define_metric("loss", summary="min")
    wandb.watch(known.Model())
    wandb.log({"loss": wandb.config.lr})
    assert wandb.summary["loss"] == 1
    wandb.finish()
    assert list(Path().iterdir()) == [] and warnings() == []


def test_what_the_stand_in_lacks_is_the_real_sdks_or_says_that_it_needs_that(monkeypatch):
    import wandb as real

    assert wandb.Api is real.Api
    with pytest.raises(wandb.Error, match=r"wandb\.init"):
        wandb.log({"loss": 1})
    monkeypatch.setitem(sys.modules, "wandb", None)
    with pytest.raises(AttributeError, match="pip install wandb"):
        wandb.agent("sweep")
