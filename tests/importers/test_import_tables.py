"""`unilog import` on what Lightning, Keras and Hugging Face write."""

import argparse
import json
from pathlib import Path

import pytest
from support import known
from support.imports import command, curves, imported, only, snapshot, times

LOG = "epoch,loss,step,val_loss\n0,0.5,0,\n0,nan,1,\n0,,1,1234.25\n"
CURVES = {"epoch": [(0, 0), (1, 0), (1, 0)], "loss": [(0, 0.5), (1, "nan")], "val_loss": [(1, 1234.25)]}


def test_lightnings_csv_and_events_give_the_same_curves_and_hyperparameters():
    import lightning
    from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

    loggers = [CSVLogger("old", version=0), TensorBoardLogger("old", version=0, default_hp_metric=False)]
    trainer = lightning.Trainer(max_epochs=known.EPOCHS, log_every_n_steps=1, **known.QUIET | {"logger": loggers})
    model = known.lightning_module(lightning.LightningModule)()
    model.hparams.update(
        shape=(3, 4), data=Path("/data/x"), kind=dict, args=argparse.Namespace(lr=0.5, api_key="0123456789")
    )
    model._hparams_initial = model.hparams
    trainer.fit(model, known.loader(known.TRAIN), known.loader(known.VAL))
    trainer.test(model, known.loader(known.VAL), verbose=False)
    before = snapshot("old")
    command("import", "old")
    runs = imported()
    table, events = (runs[f"lightning_logs/version_0 ({kind})"] for kind in ("csv", "tensorboard"))
    wanted = {"loss": [(step - 1, value) for step, value in known.expected()["train/loss"]]}
    wanted["val_loss"] = [(step - 1, value) for step, value in known.expected()["val/loss"]]
    known.assert_curves(curves(table), wanted)
    assert curves(table) == curves(events) and len(table.scalars("test_loss")) == 1
    hparams = {"shape": "[3, 4]", "data": "/data/x", "kind": "builtins.dict", "args.lr": 0.5, "args.api_key": "***"}
    assert table.hparams == hparams | {"width": 8}
    assert events.hparams == table.hparams
    assert b"0123456789" not in (events.dir / "journal.jsonl").read_bytes()
    assert snapshot("old") == before


def test_yaml_builds_no_objects():
    Path("metrics.csv").write_text(LOG)
    Path("hparams.yaml").write_text("lr: 0.5\nmade: !!python/object/apply:os.mkdir [made]\n")
    command("import", ".")
    assert only().hparams == {"lr": 0.5, "made": "made"} and not Path("made").exists()


def test_keras_csv_and_events():
    keras = pytest.importorskip("keras", "3.12")  # in 3.11, its TensorBoard callback needs TensorFlow
    Path("old").mkdir()
    callbacks = [keras.callbacks.CSVLogger("old/training.log", append=True), keras.callbacks.TensorBoard("old/board")]
    model = known.keras_model()
    first = known.keras_fit(model, callbacks=callbacks, validation_freq=2).history
    second = known.keras_fit(model, callbacks=callbacks[:1], epochs=1).history
    Path("old/data.csv").write_text("x,step\n1,2\n")
    command("import", "old")
    runs = imported()
    assert sorted(runs) == ["board", "training"]
    assert curves(runs["training"]) == {
        "loss": [(0, first["loss"][0]), (0, second["loss"][0]), (1, first["loss"][1])],
        "val_loss": [(0, second["val_loss"][0]), (1, first["val_loss"][0])],
    }
    wanted = {"train/epoch_loss": list(enumerate(first["loss"])), "validation/epoch_loss": [(1, first["val_loss"][0])]}
    known.assert_curves(curves(runs["board"]), wanted)


def test_keras_lists_and_separators():
    import keras

    logger = keras.callbacks.CSVLogger("log.txt", separator=";")
    logger.on_train_begin()
    logger.on_epoch_end(0, {"f1": [0.5, 0.25], "loss": 2.0, "mood": "good"})
    logger.on_train_end()
    assert "cells that are no numbers (1)" in command("import", "log.txt")
    assert curves(only()) == {"f1/0": [(0, 0.5)], "f1/1": [(0, 0.25)], "loss": [(0, 2)]}


@pytest.mark.parametrize(
    "text",
    [
        LOG,
        "\ufeff" + LOG.replace("\n", "\r\n").rstrip(),
        "sep=;\n" + LOG.replace(",", ";").replace(".", ","),
        LOG.replace(",", ";").replace(".", ",").replace("1234", "1.234"),
        LOG.replace("1234.25", '"1,234.25"'),
        LOG.replace(",", ";").replace("0.5", "0,5"),
        "Results, by step\n\n" + LOG.replace(",", "\t").replace("step", "Step") + "\t\t\t\n",
        LOG.replace(",", " , ").replace("\n", ",,\n"),
        LOG.replace("0,,1,", "0.0,NA,1.0,"),
    ],
)
def test_a_csv_as_a_spreadsheet_saves_it_gives_the_same_run(text, warnings):
    Path("metrics.csv").write_bytes(text.encode())
    command("import", "metrics.csv")
    assert curves(only()) == CURVES and not warnings()


@pytest.mark.parametrize(
    "data, cause",
    [
        (LOG.encode("utf-16"), "not UTF-8"),
        (b"a,b\n1,2\n", "no column step or epoch"),
        (b"", "no column step or epoch"),
        (b"step,a,a\n1,2,3\n", "two columns called 'a'"),
        (b"step;a\n1;1,234\n", "Line 2 of"),
    ],
)
def test_a_csv_that_cannot_be_read_names_the_cause_and_the_other_runs_arrive(data, cause, warnings):
    for name, content in {"bad": data, "good": LOG.encode()}.items():
        Path("old", name).mkdir(parents=True)
        Path("old", name, "metrics.csv").write_bytes(content)
    assert "1 new, 1 failed" in command("import", "old", fails=True)
    assert cause in warnings()[0] and only().name == "good"
    assert len(list(Path("runs").glob("*/*"))) == 1


def test_a_cut_csv_gives_its_whole_rows_and_the_rest_comes_later(warnings):
    path = Path("metrics.csv")
    path.write_text(LOG + "1,0.12")
    command("import", path)
    assert curves(only()) == CURVES and "cut short in line 5" in warnings()[0]
    rows = [*LOG.splitlines(), "1,0.125,2,"]  # Lightning writes the file anew when a column appears
    path.write_text("".join(f"{cell},{row}\n" for cell, row in zip(["acc", "", "", "", "1"], rows, strict=True)))
    assert "3 new values" in command("import", path)
    assert (only().scalars("loss")[-1], only().scalars("acc")) == ((2, 0.125), [(2, 1)])


def test_trainer_states_are_one_run_that_grows(warnings):
    trainer = known.hugging_face_trainer(save_strategy="epoch", logging_steps=1, eval_on_start=True)
    trainer.train()
    expected = {}
    for row in trainer.state.log_history:
        for name in row.keys() - {"step"}:
            expected.setdefault(name, []).append((row["step"], row[name]))
    assert "training_args.bin" in command("import", "out/checkpoint-3")
    assert only().scalars("loss") == expected["loss"][:3]
    last = Path("out/checkpoint-6/trainer_state.json")
    text = last.read_text()
    last.write_text(text[: text.index('"step": 5')])
    command("import", "out")
    assert only().scalars("loss") == expected["loss"][:4] and "cut short" in warnings()[-1]
    trainer.save_state()
    command("import", "out")
    assert curves(only()) == expected and expected["eval_loss"][0][0] == 0
    assert (only().name, only().hparams["max_steps"]) == ("out", 6)


@pytest.mark.parametrize(
    "text, cause",
    [("", "JSON"), ("[]", "no list log_history"), ('{"log_history": [{"step": 1,}], }', "line 1 column")],
)
def test_a_json_file_that_is_no_trainer_state_names_the_cause(text, cause, warnings):
    Path("trainer_state.json").write_text(text)
    command("import", "trainer_state.json", fails=True)
    assert cause in warnings()[0]


def test_a_trainer_state_with_nan_text_and_lists():
    rows = [{"step": 1, "loss": float("nan"), "eval_f1": [1, 0.5], "sample": "a cat", "none": None}, {"loss": 1}]
    Path("state.json").write_text(json.dumps({"log_history": rows}), encoding="utf-8-sig")
    assert "rows with no step (1)" in command("import", "state.json")
    assert curves(only()) == {"loss": [(1, "nan")], "eval_f1/0": [(1, 1)], "eval_f1/1": [(1, 0.5)]}
    assert only().media("sample")[0][1].text == "a cat"


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def test_objects_in_yaml_give_their_public_fields():
    import numpy as np
    import yaml
    from omegaconf import OmegaConf

    torch = pytest.importorskip("torch", "2.7")  # before that, YAML cannot dump a tensor
    cycle = {"a": 1}
    cycle["again"] = cycle
    objects = {"loss": torch.nn.MSELoss(), "weight": torch.ones(2), "lr": np.float32(0.5), "cycle": cycle}
    write("metrics.csv", LOG)
    merged = "base: &base {x: 1, y: 2}\nown: {<<: *base, y: 3}\n"
    write("hparams.yaml", yaml.dump(objects | {"cfg": OmegaConf.create({"net": {"sizes": [1, 2]}})}) + merged)
    command("import", ".")
    assert only().hparams == {
        "loss.reduction": "mean", "loss.training": True, "weight": "<tensor>", "lr": 0.5, "cfg.net.sizes": "[1, 2]",
        "cycle.a": 1, "cycle.again": "<cycle>", "base.x": 1, "base.y": 2, "own.x": 1, "own.y": 3,
    }  # fmt: skip


@pytest.mark.parametrize("form", ["[{}]", "{{<<: [{}]}}"])
def test_yaml_whose_aliases_stand_for_billions_of_values_is_refused_and_the_curves_arrive(form, warnings):
    levels = [f"a{n + 1}: &a{n + 1} " + form.format(", ".join([f"*a{n}"] * 10)) for n in range(12)]
    write("hparams.yaml", "\n".join(["a0: &a0 {x: 1}", *levels]))
    write("metrics.csv", LOG)
    command("import", ".")
    assert curves(only()) == CURVES and "aliases spelled out, and the limit is 100,000" in warnings()[0]


def test_the_user_names_the_column_of_steps(warnings):
    write("logs/a.csv", "Samples,epoch,loss\n10,0,2\n20,0,1\n")
    write("logs/b.csv", "frame,loss\n5,3\n")
    write("logs/c.csv", "epoch,loss\n1,4\n")
    command("import", "logs/b.csv", fails=True)
    command("import", "logs/c.csv", "--step", "frame", fails=True)
    assert "'frame,loss'" in warnings()[0] and "--step" in warnings()[0] and "no column 'frame'" in warnings()[1]
    command("import", "logs", "--step", "samples")
    assert {name: run.scalars("loss") for name, run in imported().items()} == {"a": [(10, 2), (20, 1)], "c": [(1, 4)]}


def test_each_of_ultralytics_folders_is_one_run():
    from torch.utils.tensorboard import SummaryWriter

    for name in ("train", "train2"):
        write(f"detect/{name}/args.yaml", f"name: {name}\nlr0: 0.01\n")
        with SummaryWriter(f"detect/{name}") as writer:
            writer.add_scalar("train/box_loss", 2, 1)
            writer.add_scalar("own", 7, 1)
    write("detect/train/results.csv", "      epoch,   train/box_loss\n          1,                2\n")
    command("import", "detect")
    assert sorted(imported()) == ["train", "train2"]
    for name, run in imported().items():
        assert curves(run) == {"train/box_loss": [(1, 2)], "own": [(1, 7)]}
        assert run.hparams == {"name": name, "lr0": 0.01}
    assert "2 up to date" in command("import", "detect")


def test_stable_baselines3s_progress_and_episodes_are_one_run_on_the_timesteps():
    write("ppo/progress.csv", "train/loss,time/iterations,time/total_timesteps\n,1,32\n0.5,2,64\n")
    write("ppo/0.monitor.csv", '#{"t_start": 1000.0, "env_id": "Pole"}\nr,l,t\n1.5,10,1.0\n3.5,30,3.0\n')
    write("ppo/1.monitor.csv", '#{"t_start": 1000.5, "env_id": "Pole"}\nr,l,t\n2.5,20,1.5\n')
    command("import", "ppo")
    assert curves(only()) == {
        "time/iterations": [(32, 1), (64, 2)], "train/loss": [(64, 0.5)],
        "r": [(10, 1.5), (30, 2.5), (60, 3.5)], "l": [(10, 10), (30, 20), (60, 30)],
    }  # fmt: skip
    assert (only().name, only().step, times(only(), "r")) == ("ppo", 64, [1001, 1002, 1003])


def test_a_dvclive_folder():
    from PIL import Image

    write("exp/dvclive/plots/metrics/train/loss.tsv", "timestamp\tstep\tloss\n5000\t0\t2.0\n6000\t1\t1.0\n")
    write("exp/dvclive/plots/metrics/epoch.tsv", "step\tepoch\n0\t0\n1\t1\n")
    write("exp/dvclive/metrics.json", '{"train": {"loss": 1.0}, "step": 1, "test": {"acc": 0.5}}')
    write("exp/dvclive/params.yaml", "lr: 0.1\n")
    for name in ("samples/0.png", "matrix.png"):
        write(path := f"exp/dvclive/plots/images/{name}", "")
        Image.new("RGB", (2, 2)).save(path)
    command("import", "exp")
    run = only()
    assert curves(run) == {"epoch": [(0, 0), (1, 1)], "train/loss": [(0, 2), (1, 1)], "test/acc": [(1, 0.5)]}
    assert (run.name, run.hparams, times(run, "train/loss")) == ("dvclive", {"lr": 0.1}, [5, 6])
    assert [step for name in ("samples", "matrix") for step, _ in run.media(name)] == [0, 1]
