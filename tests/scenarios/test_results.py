"""Matrices, curves, overlays and tables with media, on their way to the journal, the trackers and back."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import stores
from support.commands import printed

import unilog
from unilog import ConfusionMatrix, Image, Table
from unilog.backends import WandB
from unilog.loggables.drawing.basics import colour_of
from unilog.testing import Memory

CLASSES = ["background", "<b>cat</b>", "=dog"]
MASK = np.pad(np.full((8, 8), 2), 4)
BOXES = {"guess": {"boxes": [[2, 2, 12, 14]], "labels": [1], "scores": [0.75]}}


def results():
    picture = Image(np.zeros((16, 16, 3)), caption="a <dog>", masks={"truth": MASK}, boxes=BOXES, classes=CLASSES)
    scores = [[0.7, 0.2, 0.1], [0.1, 0.6, 0.3], [0.2, 0.5, 0.3]]
    return {
        "matrix": ConfusionMatrix([0, 1, 2], scores, classes=CLASSES),
        "pr": unilog.PRCurve([0, 1, 2], scores, classes=CLASSES),
        "roc": unilog.ROCCurve([0, 1, 2], scores, classes=CLASSES),
        "picture": picture,
        "worst": Table([[picture, "=dog", 0.5], [Image(np.eye(4)), "cat", None]], ["seen", "truth", "loss"]),
        "page": unilog.Html("<b>bold</b>"),
        "data": unilog.Dataset("s3://bucket/digits", version=2),
    }


def logged(*backends, **options):
    with unilog.start(list(backends), **options) as run:
        run.log({"loss": 1})
        run.log(results(), phase="val")
    return run


def read_back(run, names=None):
    history = unilog.read(run)
    return {name: value for name in names or results() for _, value in history.media(f"val/{name}")}


def totals(run, name="val/matrix"):
    return [(step, np.sum(matrix.counts)) for step, matrix in unilog.read(run.dir).media(name)]


def batch(run, **options):
    run.log({"matrix": ConfusionMatrix([0, 1], [0, 0])}, **{"phase": "val", **options})


def test_each_kind_reads_back_also_from_a_fork_whose_parent_is_gone(warnings):
    with unilog.start([], name="parent") as parent:
        parent.log({"loss": 1, **{f"val/{name}": value for name, value in results().items()}})
        state = parent.state_dict()
    with unilog.start([], fork=True) as fork:
        fork.load_state_dict(state)
        fork.log({"loss": 2})
    assert read_back(parent.dir) == results()
    parent.dir.rename("elsewhere")
    assert read_back(fork.dir) == results() and warnings() == []
    assert (read_back(fork.dir)["picture"].masks["truth"].to_numpy() == MASK).all()


def test_batches_add_up_within_a_pass_and_no_further():
    with unilog.start(memory := Memory()) as run:
        for _ in range(2):
            run.log({"loss": 1})
            for _ in range(3):
                batch(run)
                run.state_dict()  # the sum so far is written, and goes on
        for count in (1, 2):
            with run.evaluation():
                for _ in range(count):
                    batch(run)
    expected = [(1, 6), (2, 6), (2, 2), (2, 4)]
    assert totals(run) == [(step, np.sum(one.counts)) for step, one in memory.values("val/matrix")] == expected


def test_an_evaluation_of_an_earlier_step_and_a_guests_add_up_too():
    with unilog.start([]) as run:
        for _ in range(3):
            run.log({"loss": 1})
        with run.evaluation(step=1):
            for _ in range(2):
                batch(run)
                run.state_dict()
    with unilog.join(run.dir) as guest:
        for _ in range(4):
            batch(guest, step=2)
    assert totals(run) == [(1, 4), (2, 8)]


def test_many_batches_take_no_more_room_than_one():
    with unilog.start([], val_batches=True) as run:
        run.log({"loss": 1})
        for _ in range(200):
            run.log({"loss": 1, "matrix": ConfusionMatrix(np.arange(5_000) % 3, np.ones(5_000, int))}, phase="val")
    assert totals(run) == [(1, 1_000_000)]
    assert sum(path.stat().st_size for path in run.dir.glob("media/*")) < 2_000


def test_a_backend_that_knows_only_pictures_and_tables_shows_them_all(warnings):
    class Plain(Memory):
        kinds = (Image, Table)

    with unilog.start(plain := Plain()) as run:
        run.log(results(), phase="val")
    got = {name.removeprefix("val/"): value for record in plain.records for name, value in record.values.items()}
    assert got.keys() >= results().keys() and warnings() == []
    assert got["matrix/table"].rows[2] == ("=dog", 0, 1, 0) and got["matrix"].width > 200
    assert [row[0] for row in got["worst"].rows] == ["val/worst/seen/0", "val/worst/seen/1"]
    assert got["worst/seen/0"] == got["picture"] and not got["picture"].masks


def test_a_class_has_its_colour_in_every_picture_and_in_the_key():
    def colours(**overlays):
        drawn = Image(np.zeros((16, 16, 3)), classes=CLASSES, **overlays).drawn().to_pil()
        return {colour for _, colour in drawn.getcolors(2**24)} & {colour_of(number) for number in range(3)}

    assert colours(masks={"a": MASK}) == {colour_of(2)}
    assert colours(masks={"a": MASK}, boxes=BOXES) == {colour_of(1), colour_of(2)}


@pytest.mark.parametrize(
    ("overlays", "cause"),
    [
        ({"masks": {"m": np.zeros((3, 3))}}, "shape (3, 3)"),
        ({"masks": {"m": MASK + 5}}, "label 5"),
        ({"masks": {"m": {"mask_data": MASK}}}, "it is a dict"),
        ({"boxes": {"b": {"boxes": [[0, 0, 40, 9]]}}}, "outside the picture"),
        ({"boxes": {"b": {"boxes": [[0, 0, 4, 4]], "labels": [1, 2]}}}, "lengths differ"),
        ({"boxes": {"b": {"boxes": [[0, 0, 4, 4]], "scores": [np.nan]}}}, "NaN"),
        ({"boxes": {"b": {"boxes": np.ones((10_001, 4))}}}, "10,000"),
    ],
)
def test_a_bad_overlay_gets_one_warning_and_the_picture_stays(overlays, cause, warnings):
    with unilog.start([]) as run:
        for _ in range(2):
            run.log({"picture": Image(np.eye(16), classes=CLASSES, **overlays)}, phase="val")
    (warning,) = warnings()
    assert "'picture'" in warning and cause in warning and read_back(run.dir, ["picture"])["picture"].width == 16


def test_an_argument_that_a_kind_lacks_is_refused():
    with pytest.raises(TypeError, match=r"no argument 'mask'.*'masks'"):
        Image(np.eye(2), mask=MASK)


def test_figures_and_frames_need_no_wrapper_and_keep_their_labels():
    import pandas as pd
    import plotly.graph_objects as go

    frame = pd.DataFrame({"recall": [0.9, 0.2]}, index=pd.Index(["cat", "dog"], name="class"))
    with unilog.start([]) as run:
        run.log({"report": frame, "figure": go.Figure(go.Bar(y=[31415]))}, phase="val")
    found = read_back(run.dir, ["report", "figure"])
    assert (
        found["report"] == Table([["cat", 0.9], ["dog", 0.2]], ["class", "recall"]) and "31415" in found["figure"].text
    )


def test_mlflow_shows_each_after_a_sync_and_an_import_gets_them_back(database, warnings):
    pytest.importorskip("mlflow", "3.11")  # before that, a picture's name cannot hold a slash
    run = logged(capture=())
    for _ in range(2):
        printed("sync", run.dir, "--to", "mlflow")
    files, theirs = stores.mlflow_files(database), stores.mlflow_run(database)
    pictures = {name.split("+")[0] for name in files if name.startswith("images/")}
    assert pictures == {f"images/val~{name}" for name in ("matrix", "pr", "roc", "picture")}
    (listed,) = json.loads(theirs.data.tags["mlflow.loggedArtifacts"])
    rows = json.loads(files[listed["path"]].read_text())["data"]
    assert [row[1] for row in rows] == ["=dog", "cat"] and all(row[0]["filepath"] in files for row in rows)
    (used,) = stores.mlflow_client(database).get_run(theirs.info.run_id).inputs.dataset_inputs
    assert (used.dataset.name, used.dataset.digest, used.dataset.source_type) == ("digits", "2", "s3")
    printed("import", "mlflow:mlflow.db", "--dir", "imported")
    (folder,) = Path("imported").glob("*/*/")
    assert read_back(folder) == results() and unilog.read(folder).names == unilog.read(run.dir).names
    assert warnings() == []


def test_wandb_gets_its_own_forms_and_an_import_gets_them_back(warnings):
    run = logged(WandB(mode="offline"))
    row = {name: value for row in stores.wandb_rows(run.dir) for name, value in row.items()}
    (files,) = run.dir.glob("wandb/offline-*/files")
    matrix = json.loads((files / row["val/matrix_table.path"]).read_text())
    assert ["=dog", "<b>cat</b>", 1] in matrix["data"] and row["val/page._type"] == "html-file"
    assert row["val/picture.caption"] == "a <dog>" and row["val/worst.nrows"] == 2
    config = stores.wandb_config(run.dir)
    assert config["val/data.source"] == "s3://bucket/digits" and "wandb/area-under-curve/v0" in str(config)
    printed("import", run.dir / "wandb", "--dir", "imported")
    (folder,) = Path("imported").glob("*/*/")
    names = ["matrix", "pr", "roc", "picture", "page"]
    assert read_back(folder, names) == {name: results()[name] for name in names} and warnings() == []


def test_csv_tensorboard_and_trackio_show_them(tmp_path, warnings):
    pytest.importorskip("trackio")
    run = logged("csv", "tensorboard", {"type": "trackio", "dir": tmp_path / "trackio"}, name="shown")
    paths = {row["name"]: run.dir / "csv" / row["path"] for row in stores.csv_rows(run.dir, "media.csv")}
    assert "'=dog,0,1,0" in paths["val/matrix/table"].read_text()
    assert (run.dir / "csv" / paths["val/worst"].read_text().splitlines()[1].split(",")[0]).is_file()
    events = stores.tensorboard_values(run.dir)
    ((_, curve),) = events["val/pr/=dog"]
    hits, misses = np.reshape(curve.tensor.float_val, (6, 201))[:2]
    assert (hits[60], hits[61], misses[20], misses[21]) == (1, 0, 2, 1) and events["val/roc"][0][1].image.width > 400
    (table,) = [
        row["val/worst"] for row in stores.trackio_run(tmp_path / "trackio", "shown").rows if "val/worst" in row
    ]
    assert table["_value"][0]["seen"]["caption"] == "a <dog>" and warnings() == []
