"""``unilog run`` on scripts that know nothing of unilog, often beside the same script under the real SDK."""

import json
import signal
import sys
from pathlib import Path

import pytest
from support import stores
from support.processes import cli, expect, only_run, python, started, write_script
from support.servers import free_port

import unilog

OFFLINE = {"WANDB_MODE": "offline"}


def launch(text, *options, env=None, **more):
    return cli("run", *options, "--", sys.executable, write_script(text), env={**OFFLINE, **(env or {})}, **more)


def wandb_files(folder):
    (files,) = Path(folder).glob("wandb/offline-run-*/files")
    return {path.relative_to(files).as_posix(): path.read_bytes() for path in files.rglob("*") if path.is_file()}


def events_in(folder):
    Path("events").mkdir()
    Path("events/tensorboard").symlink_to(Path(folder).absolute())
    return stores.tensorboard_scalars("events")


def wandb_artifacts(folder):
    found = [record.artifact for record in stores.wandb_records(folder) if record.HasField("artifact")]
    return {one.name: (one.type, sorted(one.aliases), [file.path for file in one.manifest.contents]) for one in found}


def test_output_and_exit_code_pass_through_and_nothing_is_imported_before_the_script_asks():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text("import builtins; builtins.MINE = 7")
    code = """
        import sys
        print(MINE, [name for name in ("unilog", "numpy", "pydantic", "wandb") if name in sys.modules], sys.argv[1:])
        print("said", file=sys.stderr)
        sys.exit(3)
        """
    done = cli("run", sys.executable, write_script(code), "--to", "x", env={"PYTHONPATH": "site"}, code=3)
    assert (done.stdout, done.stderr) == ("7 [] ['--to', 'x']\n", "said\n")


def test_mistakes_are_named_before_anything_runs():
    assert "mlflow" in cli("run", "--to", "mlfow", "--", "true", code=1).stderr
    assert "python train.py" in cli("run", "train.py", code=127).stderr


@pytest.mark.parametrize(
    ("ending", "code", "status"),
    [("pass", 0, "finished"), ("raise SystemExit(4)", 4, "failed"), ("os._exit(5)", 5, "failed"),
     ("wandb.finish(); raise SystemExit(4)", 4, "finished"), ("os.kill(os.getpid(), 9)", -9, "killed")],
)  # fmt: skip
def test_the_status_follows_the_true_exit_code(ending, code, status):
    launch(
        f"""
        import os, sys
        from unilog.compat import wandb
        run = wandb.init()
        wandb.log({{"loss": 1.0}})
        run.run.state_dict()
        {ending}
        """,
        "--to", "csv", code=code,
    )  # fmt: skip
    assert unilog.read(only_run()).status == status
    assert stores.csv_scalars(only_run())["loss"] == [(0, 1.0)]


def test_a_signal_reaches_the_script_and_then_ends_the_launcher_too():
    code = """
        import time, wandb
        wandb.init().log({"x": 1})
        print("ready")
        for _ in range(6_000):  # a signal that comes just before a long sleep leaves Python's handler waiting
            time.sleep(0.01)
        """
    with started("-m", "unilog", "run", "--to", "csv", sys.executable, write_script(code)) as process:
        expect(process, "ready")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == -signal.SIGTERM
    assert unilog.read(only_run()).status == "killed"


def test_a_script_runs_where_its_sdk_is_not_installed():
    Path("site").mkdir()
    Path("site/sitecustomize.py").write_text(
        "import importlib.machinery as m\nfind = m.PathFinder.find_spec\n"
        "m.PathFinder.find_spec = lambda name, *a, **k: None if name in ('wandb', 'mlflow') else find(name, *a, **k)"
    )
    code = """
        import importlib.util
        assert importlib.util.find_spec("wandb") is None
        import mlflow, wandb
        wandb.init(id=wandb.util.generate_id())
        wandb.log({"a": 1})
        mlflow.log_metric("b", 2, step=3)
        """
    launch(code, env={"PYTHONPATH": "site"})
    assert stores.csv_scalars(only_run()).items() >= {"a": [(0, 1)], "b": [(3, 2)]}.items()


LANGUAGE_MODEL = """
    import os
    import wandb

    run = wandb.init(project="lm", name="small", config={"lr": 0.1}, tags=["a"],
                     settings=wandb.Settings(console="off"))
    for iteration in range(4):
        wandb.log({"iter": iteration, "train/loss": 4.0 - iteration, "lr": wandb.config.lr})
    os.makedirs("out", exist_ok=True)
    with open("out/sample.txt", "w") as file:
        file.write("to be")
    wandb.save("out/*.txt")
    with open(os.path.join(run.dir, "notes.md"), "w") as file:
        file.write("kept")
    artifact = wandb.Artifact("weights", "model", metadata={"iter": 3})
    artifact.add_file("out/sample.txt", "ckpt.pt")
    run.log_artifact(artifact, aliases=["best"])
    wandb.finish()
    """


def test_a_wandb_script_gives_wandb_what_its_own_sdk_does_and_mlflow_the_same(database):
    Path("theirs").mkdir()
    python(write_script(LANGUAGE_MODEL), env=OFFLINE, cwd="theirs")
    launch(LANGUAGE_MODEL, "--to", "wandb", "--to", "mlflow")
    ours = only_run()

    rows = stores.wandb_rows("theirs")
    for name in ("iter", "train/loss", "lr"):
        expected = [(row["_step"], row[name]) for row in rows]
        assert stores.wandb_scalars(ours)[name] == expected == stores.mlflow_scalars(database)[name]
    assert stores.wandb_config(ours)["lr"] == stores.wandb_config("theirs")["lr"]
    assert stores.wandb_exit_code(ours) == stores.wandb_exit_code("theirs") == 0
    assert wandb_artifacts(ours) == wandb_artifacts("theirs") == {"weights": ("model", ["best", "latest"], ["ckpt.pt"])}
    for name in ("out/sample.txt", "notes.md"):
        assert wandb_files(ours)[name] == wandb_files("theirs")[name]
    client, run = stores.mlflow_client(database), stores.mlflow_run(database)
    assert (run.info.run_name, run.info.status, run.data.params) == ("small", "FINISHED", {"lr": "0.1"})
    assert Path(client.download_artifacts(run.info.run_id, "out/sample.txt")).read_text() == "to be"


SEARCH = """
    import mlflow, mlflow.sklearn, numpy as np
    from mlflow import MlflowClient
    from sklearn.linear_model import Ridge

    x = np.arange(8.0).reshape(-1, 1)
    mlflow.set_experiment("search")
    with mlflow.start_run(run_name="outer", tags={"team": "a"}, description="all of it") as outer:
        mlflow.log_params({"features": ["age"], "folds": 2})
        for alpha in (1, 2):
            with mlflow.start_run(run_name=f"alpha-{alpha}", nested=True):
                mlflow.log_param("alpha", alpha)
                for step in range(3):
                    mlflow.log_metric("loss", alpha / (step + 1), step=step)
        mlflow.log_metric("score", 0.5)
        mlflow.set_tag("stage", "late")
        mlflow.log_text("first", "notes/a.txt")
        mlflow.log_text("second", "notes/a.txt")
        mlflow.log_dict({"a": 1}, "config.json")
        mlflow.log_table({"word": ["x"]}, "table.json")
        mlflow.log_table({"word": ["y"]}, "table.json")
        MlflowClient().log_metric(outer.info.run_id, "by_client", 3, step=2)
        assert MlflowClient().get_run(outer.info.run_id).data.metrics["score"] == 0.5
        model = Ridge().fit(x, x[:, 0])
        info = mlflow.sklearn.log_model(model, name="model", registered_model_name="ridge", pip_requirements=[])
        MlflowClient().set_registered_model_alias("ridge", "champion", info.registered_model_version)
    assert mlflow.pyfunc.load_model("models:/ridge@champion").predict(x).shape == (8,)
    try:
        with mlflow.start_run(run_name="broken"):
            raise KeyError
    except KeyError:
        pass
    """


def mlflow_contents(uri):
    client = stores.mlflow_client(uri)
    runs = client.search_runs([client.get_experiment_by_name("search").experiment_id])
    names = {run.info.run_id: run.info.run_name for run in runs}
    contents = {}
    for run in runs:
        id, tags = run.info.run_id, run.data.tags
        folder = Path(client.download_artifacts(id, "")) if run.info.run_name == "outer" else None
        contents[run.info.run_name] = {
            "status": run.info.status,
            "parent": names.get(tags.get("mlflow.parentRunId")),
            "params": run.data.params,
            "tags": [tags.get(name) for name in ("team", "stage", "mlflow.note.content")],
            "metrics": {
                name: sorted({(point.step, point.value) for point in client.get_metric_history(id, name)})
                for name in run.data.metrics
                if not name.startswith("system/")
            },
            "files": folder and [(folder / name).read_text() for name in ("notes/a.txt", "config.json")],
            "table": folder and json.loads((folder / "table.json").read_text()),
            "models": len(client.get_run(id).outputs.model_outputs),
        }
    return contents, [(int(one.version), names[one.run_id]) for one in client.search_model_versions()]


def test_an_mlflow_script_gives_mlflow_what_its_own_sdk_does_and_wandb_the_same(database):
    pytest.importorskip("mlflow", "3")  # the script names its model
    Path("theirs").mkdir()
    Path("theirs/mlflow.db").write_bytes(Path("mlflow.db").read_bytes())
    python(write_script(SEARCH), cwd="theirs")
    launch(SEARCH, "--to", "mlflow,wandb")

    expected = mlflow_contents(f"sqlite:///{Path('theirs/mlflow.db').absolute()}")
    assert mlflow_contents(database) == expected and expected[0]["alpha-2"]["parent"] == "outer"
    outer, inner = unilog.read("outer").dir, unilog.read("alpha-2").dir
    assert stores.wandb_scalars(inner)["loss"] == [(0, 2), (1, 1), (2, 2 / 3)]
    assert wandb_artifacts(outer)["ridge"][0] == "model" and wandb_files(outer)["notes/a.txt"] == b"second"
    assert stores.wandb_exit_code(unilog.read("broken").dir) == 1


@pytest.mark.slow
def test_autolog_and_log_model_land_in_the_run_where_mlflow_is_no_backend(database):
    code = """
        import mlflow, numpy as np
        from sklearn.linear_model import Ridge

        x = np.arange(8.0).reshape(-1, 1)
        mlflow.sklearn.autolog(log_models=False)
        model = Ridge(alpha=3).fit(x, x[:, 0])
        with mlflow.start_run(run_name="saved"):
            info = mlflow.sklearn.log_model(model, name="model", pip_requirements=[])
        assert mlflow.pyfunc.load_model(info.model_uri).predict(x).shape == (8,)
        """
    launch(code, "--to", "csv")
    fitted, saved = sorted(unilog.runs(), key=lambda run: run.name == "saved")
    assert fitted.hparams["alpha"] == "3" and fitted.scalars("training_r2_score") and fitted.status == "finished"
    assert (saved.media("models/model")[0][1].path / "MLmodel").is_file()
    assert stores.mlflow_runs(database) == []


@pytest.mark.slow
def test_an_mlflow_script_can_print_its_run_once_the_server_has_gone_down(proxy):
    code = """
        import mlflow
        with mlflow.start_run() as run:
            print(run.info.run_id)
            input()
            mlflow.log_text("kept", "a.txt")
            print(run.info, mlflow.artifacts.load_text(mlflow.get_artifact_uri("a.txt")))
        """
    command = ("-m", "unilog", "run", sys.executable, write_script(code))
    with started(*command, env={"MLFLOW_TRACKING_URI": proxy.url}) as process:
        id = process.stdout.readline().strip()
        proxy.fault = 503
        print(file=process.stdin, flush=True)
        assert f"run_id='{id}'" in expect(process, "> kept")


@pytest.mark.slow
def test_an_mlflow_script_outlives_its_server_and_a_sync_sends_the_rest(proxy):
    code = """
        import mlflow
        mlflow.set_experiment("outage")
        with mlflow.start_run(timeout=2) as run:
            print(run.info.run_id)
            mlflow.log_metric("loss", 1.0, step=1)
            mlflow.log_text("hello", "a.txt")
        """
    proxy.fault = 503
    done = launch(code, env={"MLFLOW_TRACKING_URI": proxy.url})
    assert "unilog sync" in done.stderr
    proxy.fault = None
    cli("sync", only_run(), env={"MLFLOW_TRACKING_URI": proxy.url})
    assert stores.mlflow_scalars(proxy.url, only_run().name)["loss"] == [(1, 1.0)]


@pytest.mark.parametrize("library", ["torch.utils.tensorboard", "tensorboardX"])
def test_sync_tensorboard_gives_one_run_to_every_tracker(library):
    pytest.importorskip(library)
    code = f"""
        import numpy as np
        from {library} import SummaryWriter
        import wandb

        class Mine(SummaryWriter):
            def __init__(self, folder):
                super().__init__(folder, flush_secs=1)

            def add_reward(self, value, step):
                self.add_scalar("charts/return", value, step)

        wandb.init(project="rl", id=wandb.util.generate_id(), sync_tensorboard=True, config={{"seed": 1}})
        writer = Mine("runs/ppo")
        writer.add_text("hyperparameters", "|a|b|")
        for step in (128, 256):
            writer.add_reward(step / 2, step)
        writer.add_image("frame", np.zeros((3, 4, 4)), 256)
        writer.add_custom_scalars_multilinechart(["charts/return"])
        writer.close()
        """
    launch(code)
    history = unilog.read(only_run())
    expected = [(128, 64), (256, 128)]
    assert history.hparams == {"seed": 1} and history.status == "finished" and len(history.media("frame")) == 1
    assert stores.wandb_scalars(history.dir)["charts/return"] == expected
    assert events_in("runs/ppo")["charts/return"] == expected


@pytest.mark.slow
def test_lightnings_three_loggers_write_one_run(database):
    code = """
        import lightning as L, torch
        from lightning.pytorch.loggers import MLFlowLogger, TensorBoardLogger, WandbLogger

        class Model(L.LightningModule):
            def __init__(self, lr=0.1):
                super().__init__()
                self.save_hyperparameters()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch, index):
                self.log("loss", float(10 - self.global_step))
                return self.layer(batch).sum()

            def test_step(self, batch, index):
                self.log("test_acc", 0.5)

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), 0.1)

        data = torch.utils.data.DataLoader(torch.ones(6, 1))
        loggers = [TensorBoardLogger("tb"), WandbLogger(project="p"), MLFlowLogger("p")]
        trainer = L.Trainer(max_epochs=1, logger=loggers, log_every_n_steps=2, enable_checkpointing=False)
        trainer.fit(model := Model(), data)
        trainer.test(model, data, verbose=False)
        """
    launch(code, env={"MLFLOW_TRACKING_URI": database})
    history = unilog.read(only_run())
    expected = [(1, 9), (3, 7), (5, 5)]
    assert (history.scalars("loss"), history.scalars("test_acc"), history.status) == (expected, [(6, 0.5)], "finished")
    assert stores.mlflow_scalars(database)["loss"] == expected == stores.wandb_scalars(history.dir)["loss"]
    assert events_in("tb/lightning_logs/version_0")["loss"] == expected
    assert history.hparams["lr"] in (0.1, "0.1") and not [name for name in history.names if name.endswith("/loss")]


@pytest.mark.slow
def test_hugging_faces_and_accelerates_own_integrations_write_one_run_each(database):
    code = """
        import accelerate, torch, transformers

        class Model(torch.nn.Linear):
            def forward(self, x):
                return {"loss": super().forward(x).sum() * 0 + 2}

        everything = ["wandb", "mlflow", "tensorboard"]
        arguments = transformers.TrainingArguments(
            "out", max_steps=4, logging_steps=2, report_to=everything, use_cpu=True, run_name="hf", disable_tqdm=True
        )
        transformers.Trainer(Model(1, 1), arguments, train_dataset=[{"x": torch.ones(1)}] * 8).train()
        import wandb
        wandb.finish()

        accelerator = accelerate.Accelerator(log_with=everything, project_dir="logs", cpu=True)
        accelerator.init_trackers("fast", {"lr": 0.5})
        accelerator.log({"loss": 3.0}, step=7)
        accelerator.end_training()
        """
    launch(code, "--to", "csv", env={"MLFLOW_TRACKING_URI": database})
    first, second = sorted(unilog.runs(), key=lambda run: run.attempts[0].start_time)
    assert first.scalars("train/loss") == [(2, 2.0), (4, 2.0)] and first.status == "finished"
    assert second.scalars("loss") == [(7, 3.0)] and float(second.hparams["lr"]) == 0.5


@pytest.mark.slow
def test_it_reaches_spawned_workers():
    code = """
        import multiprocessing

        def work(number):
            from tensorboardX import SummaryWriter
            with SummaryWriter(f"logs/{number}") as writer:
                writer.add_scalar("number", number, 1)

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(2) as pool:
                pool.map(work, [1, 2])
        """
    pytest.importorskip("tensorboardX")
    launch(code, "--to", "csv")
    assert sorted(run.scalars("number") for run in unilog.runs()) == [[(1, 1)], [(1, 2)]]


@pytest.mark.slow
def test_under_torchrun_the_script_s_first_rank_writes_the_one_run():
    code = """
        import os, wandb
        if os.environ["RANK"] == "0":
            wandb.init(project="ranks")
            wandb.log({"loss": 2.0}, step=1)
        """
    torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    cli("run", "--to", "csv", "--", sys.executable, *torchrun, "--nproc-per-node=2", write_script(code))
    history = unilog.read(only_run())
    assert (history.status, history.scalars("loss")) == ("finished", [(1, 2.0)])


def test_mlflows_stand_in_is_also_had_by_an_import(database):
    code = """
        import unilog.compat.mlflow as mlflow
        with mlflow.start_run(run_name="a"):
            mlflow.log_param("lr", 0.5)
            mlflow.log_metric("loss", 2.0, step=4)
        """
    python(write_script(code))
    assert unilog.read("a").scalars("loss") == [(4, 2.0)] and stores.mlflow_scalars(database)["loss"] == [(4, 2.0)]
    assert stores.mlflow_run(database).data.params == {"lr": "0.5"}


@pytest.mark.slow
def test_the_sdks_own_plots_and_callbacks_for_other_libraries_log_into_the_run():
    code = """
        import numpy as np, wandb, xgboost
        from sklearn.linear_model import LogisticRegression
        from wandb.integration.xgboost import WandbCallback
        x = np.random.default_rng(0).normal(size=(60, 3))
        y = (x[:, 0] > 0).astype(int)
        wandb.init()
        model = LogisticRegression().fit(x, y)
        wandb.sklearn.plot_classifier(model, x, x, y, y, model.predict(x), model.predict_proba(x), ["no", "yes"])
        xgboost.XGBClassifier(n_estimators=3, callbacks=[WandbCallback()]).fit(x, y, eval_set=[(x, y)])
        """
    launch(code, "--to", "csv")
    history = unilog.read(only_run())
    assert len(history.scalars("validation_0-logloss")) == 3 and history.status == "finished"
    assert [len(history.media(name)) for name in ("class_proportions", "confusion_matrix", "roc")] == [1, 1, 1]


@pytest.mark.slow
def test_an_mlflow_run_describes_itself_as_under_the_real_sdk(database):
    code = """
        import json, mlflow
        with mlflow.start_run(run_name="a") as run:
            mlflow.log_metric("x", 1)
            print(json.dumps([run.to_dictionary(), mlflow.get_run(run._info.run_id).to_dictionary()]))
        """
    ours, stored = json.loads(launch(code).stdout)
    assert ours["data"]["metrics"] == {"x": 1}
    assert ours["info"] | {"start_time": 0} == stored["info"] | {"start_time": 0}


READS_BACK = """
    import mlflow
    with mlflow.start_run(run_name="outer") as outer:
        mlflow.log_text("first", "notes/a.txt")
        assert mlflow.artifacts.load_text(mlflow.get_artifact_uri("notes/a.txt")) == "first"
        with mlflow.start_run(nested=True) as inner:
            assert mlflow.get_parent_run(inner.info.run_id).info.run_name == "outer"
        mlflow.set_tag("draft", "yes", synchronous=False).wait()
        mlflow.delete_tag("draft")
        mlflow.MlflowClient().update_run(outer.info.run_id, name="renamed")
        stored = mlflow.get_run(outer.info.run_id)
        assert stored.info.run_name == "renamed" and "draft" not in stored.data.tags
        {more}
    """


@pytest.mark.slow
def test_an_mlflow_script_reads_back_its_files_and_finds_its_nested_runs_at_once(database):
    more = """place = mlflow.get_artifact_uri("b.txt")
        mlflow.log_text("second", "b.txt")
        assert mlflow.artifacts.load_text(place) == "second"
    with mlflow.start_run(run_name="sweep") as sweep:
        with mlflow.start_run(nested=True):
            mlflow.log_metric("x", 1)
        assert len(mlflow.search_runs(filter_string=f"tags.mlflow.parentRunId = '{sweep.info.run_id}'")) == 1
    with mlflow.start_run(run_name="again"), mlflow.start_run(nested=True) as inner:
        assert mlflow.get_parent_run(inner.info.run_id).info.run_name == "again"
    """
    launch(READS_BACK.format(more=more))
    assert unilog.read("sweep").status == "finished"


def test_an_mlflow_script_reads_back_its_files_where_mlflow_is_no_backend(database):
    launch(READS_BACK.format(more=""), "--to", "csv")
    assert unilog.read("outer").status == "finished"


def test_threads_can_log_to_an_mlflow_run_that_has_ended():
    code = """
        import mlflow
        from concurrent.futures import ThreadPoolExecutor
        with mlflow.start_run(run_name="a") as run:
            id = run.info.run_id
        list(ThreadPoolExecutor(4).map(lambda step: mlflow.log_metric("x", step, step, run_id=id), range(16)))
        """
    launch(code, "--to", "csv")
    assert unilog.read("a").scalars("x") == [(step, step) for step in range(16)]


@pytest.mark.slow
def test_joblib_takes_functions_that_use_the_loggers_and_their_runs_to_its_workers():
    code = """
        import joblib, mlflow, wandb

        def trial(number):
            with wandb.init(name=f"trial{number}", group=outer.info.run_name):
                wandb.log({"x": number})
            return mlflow.active_run() is None

        with mlflow.start_run(run_name="sweep") as outer:
            assert joblib.Parallel(2)(map(joblib.delayed(trial), range(2))) == [True, True]
        """
    launch(code, "--to", "csv")
    trials = [unilog.read(f"trial{number}") for number in range(2)]
    assert [(one.scalars("x"), one.tags["group"]) for one in trials] == [([(0, 0)], "sweep"), ([(0, 1)], "sweep")]


def test_a_script_can_patch_a_loggers_functions():
    code = """
        import wandb
        from unittest import mock

        with mock.patch("wandb.log") as silenced:
            wandb.log({"x": -1})
        wandb.init()
        log = wandb.log
        wandb.log = lambda values: log({**values, "seen": silenced.call_count})
        wandb.log({"x": 2})
        """
    launch(code, "--to", "csv")
    assert stores.csv_scalars(only_run()).items() >= {"x": [(0, 2)], "seen": [(0, 1)]}.items()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["mlflow", "csv"])
def test_autolog_gives_a_grid_search_its_nested_runs(backend, database):
    code = """
        import mlflow
        from sklearn import datasets, linear_model, model_selection

        mlflow.sklearn.autolog(log_models=False)
        with mlflow.start_run(run_name="search"):
            search = model_selection.GridSearchCV(linear_model.Ridge(), {"alpha": [1, 2, 3]})
            search.fit(*datasets.load_iris(return_X_y=True))
        """
    assert "unexpected error" not in launch(code, "--to", backend).stderr
    outer = unilog.read("search")
    trials = [one for one in unilog.runs() if one.tags.get("nested_in") == outer.id]
    assert sorted(int(one.hparams["alpha"]) for one in trials) == [1, 2, 3]
    assert all(one.status == "finished" and one.scalars("mean_test_score") for one in trials)
    if backend == "mlflow":
        stored = stores.mlflow_run(database, outer.id)
        assert [bool(one.dataset.schema) for one in stored.inputs.dataset_inputs] == [True]
        assert stores.mlflow_run(database, trials[0].id).data.tags["mlflow.parentRunId"] == stored.info.run_id
