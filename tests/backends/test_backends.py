"""What each backend makes of each kind."""

import io
import json
import re
import sys

import mlflow
import numpy as np
import PIL.Image
import pytest
from support import stores
from support.processes import ROOT, only_run, script

import unilog
from unilog.backends import Console, MLflow, Trackio, WandB
from unilog.testing import Memory

PICTURE = np.random.default_rng(0).integers(0, 256, (5, 7, 3), np.uint8)
KINDS = {
    "Scalar": 0.5,
    "Text": "hello",
    "Histogram": unilog.Histogram(np.arange(1000), bins=10),
    "Image": unilog.Image(PICTURE),
    "Audio": unilog.Audio(np.zeros(80), 8000),
    "Video": unilog.Video(np.stack([PICTURE, 255 - PICTURE])),
    "Table": unilog.Table([[1, "a"]], ["n", "s"]),
    "File": unilog.File(b"bytes", "notes.txt"),
    "Artifact": unilog.Artifact(__file__),
}


def pixels(source):
    return np.asarray(PIL.Image.open(io.BytesIO(source) if isinstance(source, bytes) else source))


def stored_by_csv(run, uri):
    media = {row["kind"].title(): row for row in stores.csv_rows(run.dir, "media.csv")}
    assert np.array_equal(pixels(run.dir / "csv" / media["Image"]["path"]), PICTURE)
    assert json.loads(stores.csv_rows(run.dir, "histograms.csv")[0]["counts"]) == [100] * 10
    assert media["Text"]["text"] == "hello" and stores.csv_rows(run.dir, "hparams.csv") == [
        {"name": "a.b", "value": "1"}
    ]
    found = {
        kind: "file" if row["path"] and (run.dir / "csv" / row["path"]).exists() else "row"
        for kind, row in media.items()
    }
    assert found["Artifact"] == "file" and media["Artifact"]["path"].startswith("../artifacts/")
    return found | {"Scalar": "row", "Histogram": "row", "HParams": "row", "Artifact": "path"}


def stored_by_mlflow(run, uri):
    files, data = stores.mlflow_files(uri), stores.mlflow_run(uri).data
    (image,) = [path for name, path in files.items() if re.match(r"images/train.Image.step.1\W.*png", name)]
    assert np.array_equal(pixels(image), PICTURE) and data.tags["mlflow.loggedImages"]
    (bins,) = [json.loads(path.read_text()) for name, path in files.items() if name.startswith("histograms/")]
    assert bins["train/Histogram"]["counts"] == [100] * 10
    assert data.metrics["train/Histogram/p50"] == 499.5 and data.metrics["train/Scalar"] == 0.5
    assert data.params == {"a.b": "1"}
    found = {kind: "artifact" for kind in KINDS if any(name.startswith(f"{kind.lower()}/train/") for name in files)}
    return found | {"Scalar": "metric", "Image": "stepped image", "Histogram": "quantile curves", "HParams": "params"}


def stored_by_wandb(run, uri):
    (row,) = stores.wandb_rows(run.dir)
    assert np.array_equal(pixels(next(run.dir.glob(f"wandb/*run-*/files/{row['train/Image.path']}"))), PICTURE)
    assert row["train/Histogram.values"] == [100] * 10 and row["train/Text"] == "hello" and row["train/Scalar"] == 0.5
    assert stores.wandb_config(run.dir)["a.b"] == 1
    artifacts = [record.artifact for record in stores.wandb_records(run.dir) if record.artifact.type == "file"]
    assert [entry.path for entry in artifacts[0].manifest.contents] == ["notes.txt"]
    assert [record.artifact.type for record in stores.wandb_records(run.dir)].count("artifact") == 1
    found = {kind: row.get(f"train/{kind}._type", "").removesuffix("-file") for kind in KINDS}
    return found | {
        "Scalar": "metric",
        "Text": "string",
        "File": "artifact",
        "Artifact": "artifact",
        "HParams": "config",
    }


def stored_by_tensorboard(run, uri):
    values = {tag.removeprefix("train/"): all_[0][1] for tag, all_ in stores.tensorboard_values(run.dir).items()}
    assert np.array_equal(pixels(values["Image"].image.encoded_image_string), PICTURE)
    assert values["Histogram"].tensor.double_val[2::3] == [100] * 10
    assert b"a.b" in values["_hparams_/session_start_info"].metadata.plugin_data.content
    found = {}
    for kind in KINDS:
        found[kind] = values[kind].metadata.plugin_data.plugin_name.removesuffix("s") or values[kind].WhichOneof(
            "value"
        )
        found[kind] = "path" if b"is stored as" in b"".join(values[kind].tensor.string_val) else found[kind]
    return found | {"Scalar": "scalar" * (found["Scalar"] == "simple_value"), "HParams": "hparams"}


def stored_by_rerun(run, uri):
    rows = {name.removeprefix("train/"): all_[0] for name, all_ in stores.rerun_rows(run.dir).items()}
    assert np.array_equal(pixels(bytes(rows["Image"]["EncodedImage:blob"][0])), PICTURE)
    assert {"step", "epoch", "time"} <= rows["Scalar"].keys() & rows["Text"].keys()
    rows["HParams"] = rows["hparams"]
    found = {
        kind: next(key for key in rows[kind] if ":" in key and key[0].isupper()).split(":")[0]
        for kind in [*KINDS, "HParams"]
    }
    return {kind: "path" if "is stored as" in str(rows[kind]) else how for kind, how in found.items()}


def stored_by_trackio(run, uri):
    stored = stores.trackio_run("store", unilog.read(run.dir).name)
    values = {name.removeprefix("train/"): value for row in stored.rows for name, value in row.items()}
    assert values.pop("Scalar") == 0.5 and stored.config["a.b"] == 1
    found = {kind: values[kind]["_type"].removeprefix("trackio.") for kind in KINDS if kind in values}
    found = {kind: "path" if "is stored as" in str(values[kind]) else how for kind, how in found.items()}
    return found | {"Scalar": "metric", "HParams": "config"}


@pytest.mark.parametrize("title", ["CSV", "MLflow", "W&B", "TensorBoard", "Trackio", "Rerun"])
def test_the_table_of_kinds_in_the_docs_is_true(title, database, warnings):
    name = title.lower().replace("&", "and")
    if name == "trackio":
        pytest.importorskip("trackio")
    backend = {"mlflow": MLflow(process=False), "trackio": Trackio(dir="store", process=False)}.get(name, name)
    with unilog.start(backend, hparams={"a": {"b": 1}}) as run:
        run.log(KINDS)
    lines = (ROOT / "docs" / "backends.md").read_text().split("| Kind |")[1].split("\n\n")[0].splitlines()
    header, _, *rows = [[cell.strip(" `") for cell in line.strip("| ").split("|")] for line in lines]
    documented = {row[0]: row[1 + header.index(title)].split(",")[0] for row in rows}
    assert globals()[f"stored_by_{name}"](run, database) == documented
    assert warnings() == []


def test_a_kind_that_a_backend_does_not_take_is_reported(warnings):
    class Numbers(Memory):
        kinds = (unilog.Scalar,)

    with unilog.start(numbers := Numbers()) as run:
        run.log({"x": 1, "picture": unilog.Image(PICTURE)})
    assert [list(record.values) for record in numbers.records] == [["train/x"]]
    assert "does not take Image" in warnings()[0]


def test_a_backend_is_found_through_its_entry_point(tmp_path, monkeypatch):
    (tmp_path / "plug.py").write_text("from unilog.testing import Memory\nclass Plug(Memory): pass\n")
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[unilog.backends]\nplug = plug:Plug\n")
    monkeypatch.syspath_prepend(tmp_path)
    with unilog.start({"type": "Plug", "every": 2}) as run:
        run.log({"x": 1})
        run.log({"x": 3})
    assert run._life.options.backends[0].scalars("train/x") == [(2, 2)]
    del sys.modules["plug"]


def test_users_text_stays_text(capsys):
    with unilog.start(["csv", "tensorboard", "console"], hparams={"=a": "+b", "n": -1}) as run:
        run.log({"=1+1": -2, "@note": "-x", "[red]page": "<script>[bold]\x1b[2J"}, phase=None)
    assert stores.csv_scalars(run.dir) == {"'=1+1": [(1, -2)]}
    assert [list(row.values()) for row in stores.csv_rows(run.dir, "hparams.csv")] == [["'=a", "'+b"], ["n", "-1"]]
    assert [stores.csv_rows(run.dir, "media.csv")[0][column] for column in ("name", "text")] == ["'@note", "'-x"]
    assert stores.tensorboard_values(run.dir)["[red]page"][0][1].tensor.string_val[0].startswith(b"```\n<script>")
    assert r"[red]page: <script>[bold]\x1b[2J" in capsys.readouterr().out


def test_the_console_prints_plain_lines_with_training_beside_validation(capsys):
    with unilog.start(Console(every=2, total=4)) as run:
        for loss in (1, 3, 5, 7):
            run.log({"loss": loss})
        run.log({"loss": 0.5}, phase="val")
        run.end_epoch()
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "epoch 1  step 2/4  |  so far: loss 2"
    assert "steps/s" in lines[1] and lines[1].endswith("left  |  last 2 steps: loss 6")
    assert lines[2:] == ["epoch 1  step 4  |  train: loss 4  |  val: loss 0.5", "finished at step 4"]


def test_the_console_hides_the_ranks_series_but_not_a_phase_that_begins_alike(capsys):
    with unilog.start("console") as run:
        run.log({"loss": 1.0})
        run.log({"ranking/ndcg": 0.5, "rank1/wait": 7}, phase=None)
    shown = capsys.readouterr().out
    assert "ranking: ndcg 0.5" in shown and "wait" not in shown


def test_the_console_draws_a_bar_on_a_terminal_and_takes_it_away(capsys, monkeypatch):
    for variable, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "100"}.items():
        monkeypatch.setenv(variable, value)
    with unilog.start(Console(total=4)) as run:
        run.log({"[red]loss": 2})
        run.flush()
        drawn = capsys.readouterr().out
    assert "━" in drawn and "step 1/4" in drawn and "[red]loss 2" in drawn
    assert capsys.readouterr().out.endswith("\x1b[2Kfinished at step 1  [red]loss 2\n")


def test_mlflow_cuts_long_params_visibly_and_keeps_changes(database, warnings):
    config = {"long": "x" * 10_000, "epochs": 10, **{f"p{number}": number for number in range(500)}}
    with unilog.start(MLflow(process=False), hparams=config) as run:
        run.flush()
        run.log_hparams({"epochs": 20, "new": 1})
    data = stores.mlflow_run(database).data
    assert len(data.params) == 503 and data.params["long"].endswith("[cut from 10,000 characters]")
    assert (data.params["epochs"], data.tags["hparams.epochs"]) == ("10", "20")
    assert json.loads(stores.mlflow_files(database)["hparams.json"].read_text()) == config | {"epochs": 20, "new": 1}
    assert warnings() == []


def test_mlflow_joins_the_users_run_and_leaves_it_open_and_nests_later_runs_in_it(database, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    with mlflow.start_run() as active:
        with unilog.start(MLflow(process=False)) as first:
            first.log({"a": 1})
        assert stores.mlflow_run(database).info.status == "RUNNING"
        assert stores.mlflow_scalars(database) == {"train/a": [(1, 1)]}
    monkeypatch.setenv("MLFLOW_RUN_ID", active.info.run_id)
    with unilog.start(MLflow(process=False)) as second:
        second.log({"a": 2})
    assert stores.mlflow_run(database, second.id).data.tags["mlflow.parentRunId"] == active.info.run_id
    assert stores.mlflow_scalars(database, second.id) == {"train/a": [(1, 2)]}


@pytest.mark.parametrize(("project", "experiment"), [(None, "from-env"), ("given", "given")])
def test_mlflows_experiment(project, experiment, database, monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "from-env")
    unilog.start(MLflow(process=False), project=project, name="first", tags={"team": "vision"}).close()
    found = stores.mlflow_run(database)
    assert stores.mlflow_client(database).get_experiment(found.info.experiment_id).name == experiment
    assert (found.info.run_name, found.data.tags["team"]) == ("first", "vision")


def test_wandb_without_a_key_goes_offline_in_one_line_and_takes_init_settings(capsys):
    with unilog.start(WandB(group="folds", entity="team"), project="p", name="first") as run:
        run.log({"x": 1})
    assert capsys.readouterr().err.count("no API key, so it is offline") == 1
    records = list(stores.wandb_records(run.dir))
    info = next(record.run for record in records if record.HasField("run"))
    assert (info.project, info.entity, info.run_group, info.display_name) == ("p", "team", "folds", "first")
    assert ("*", "step") in [(record.metric.glob_name, record.metric.step_metric) for record in records]


def test_wandb_leaves_the_users_own_run_whole():
    script("""
        import unilog, wandb
        theirs = wandb.init(mode="offline")
        with unilog.start("wandb") as run:
            for step in range(3):
                run.log({"ours": step})
                run.flush()
                wandb.log({"theirs": step}, step=step)
        assert wandb.run is theirs
        wandb.log({"theirs": 3}, step=3)
    """)
    assert [row["theirs"] for row in stores.wandb_rows(".")] == [0, 1, 2, 3]
    assert stores.wandb_scalars(only_run())["train/ours"] == [(1, 0), (2, 1), (3, 2)]


@pytest.mark.parametrize("users_init", [True, False])
def test_wandb_in_a_sweep_logs_to_the_trials_run(users_init, wandb_service):
    script(
        f"""
        import unilog, wandb
        if {users_init}:
            wandb.init()
        run = unilog.start("wandb")
        assert wandb.run.id == "trial"
        run.log({{"loss": 1}})
        wandb.finish()  # as the agent does when the trial's function returns
        """,
        env={**wandb_service.environment, "WANDB_SWEEP_ID": "sweep", "WANDB_RUN_ID": "trial", "WANDB_PROJECT": "p"},
    )
    assert list(wandb_service.runs) == ["trial"] and wandb_service.runs["trial"]["sweep"] == "sweep"
    assert wandb_service.scalars("trial") == {"train/loss": [(1, 1)]}


def test_wandb_online_honours_its_variables_and_resumes(wandb_service):
    code = """
        import sys, unilog
        with unilog.start("wandb", id="again") as run:
            run.log({"loss": float(sys.argv[1])})
    """
    for loss in (5, 6):
        script(code, loss, env={**wandb_service.environment, "WANDB_PROJECT": "from-env", "WANDB_RUN_GROUP": "g"})
    assert wandb_service.scalars("again") == {"train/loss": [(1, 5), (2, 6)]}
    assert (wandb_service.runs["again"]["project"], wandb_service.runs["again"]["groupName"]) == ("from-env", "g")
    assert wandb_service.exit_codes == {"again": 0}


def test_line_breaks_stay_inside_their_csv_cell():
    with unilog.start() as run:
        run.log({"a\rb": 1, "text": "10%\r20%\r\n"})
    assert list(stores.csv_scalars(run.dir)) == ["train/a\rb"]
    assert [row["text"] for row in stores.csv_rows(run.dir, "media.csv")] == ["10%\r20%\r\n"]
