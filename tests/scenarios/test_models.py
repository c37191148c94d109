"""Models, from `log` to the registry."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from support import stores
from support.commands import printed

import unilog
from unilog import Model
from unilog.backends import MLflow, WandB

X = np.random.default_rng(0).random((40, 3), np.float32)
Y = (X[:, 0] > 0.5).astype(int)


def of_sklearn():
    model = LogisticRegression().fit(X, Y)
    return model, X, model.predict(X)


def of_torch():
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Dropout())
    return model, X, model[0](torch.tensor(X)).detach()


def of_keras():
    import keras

    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
    return model, X, model.predict(X, verbose=0)


def of_xgboost():
    import xgboost

    model = xgboost.XGBClassifier(n_estimators=2).fit(X, Y)
    return model, X, model.predict(X)


def of_lightgbm():
    import lightgbm

    model = lightgbm.train({"verbose": -1, "min_data_in_leaf": 2}, lightgbm.Dataset(X, Y), 2)
    return model, X, model.predict(X)


def bert():
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    return transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=8, **sizes)).eval()


def of_bare_transformers():
    model, ids = bert(), np.array([[2, 5, 3]])
    return model, ids, model(torch.tensor(ids)).logits.detach()


def of_transformers():
    import transformers

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    transformers.BertTokenizer({word: number for number, word in enumerate(words)}).save_pretrained("bert")
    bert().save_pretrained("bert")
    model = transformers.AutoModelForSequenceClassification.from_pretrained("bert")
    return model, ["good film"], model(torch.tensor([[2, 5, 7, 3]])).logits.softmax(1).max(1).values.detach()


def versions(database, name="digits"):
    return sorted(int(one.version) for one in stores.mlflow_client(database).search_model_versions(f"name = '{name}'"))


def weights(text="weights"):
    Path("weights.bin").write_text(text)
    return Model("weights.bin", register="digits", alias="champion")


SLOW = [of_torch, of_keras, of_xgboost, of_lightgbm, of_transformers, of_bare_transformers]


@pytest.mark.parametrize("make", [of_sklearn, *(pytest.param(one, marks=pytest.mark.slow) for one in SLOW)])
def test_a_guest_registers_a_model_that_loads_by_its_alias(make, database, warnings, monkeypatch):
    import mlflow

    model, example, expected = make()
    with unilog.start(MLflow(tracking_uri=database, process=False)) as run:
        run.log({"loss": 1})
    state = torch.get_rng_state()
    with unilog.join(run.dir) as guest:
        guest.log({"model": Model(model, example=example, register="digits", alias="champion")})
    assert warnings() == [] and torch.equal(state, torch.get_rng_state())
    assert make is not of_torch or model.training
    monkeypatch.setenv("MLFLOW_TRACKING_URI", database)
    loaded = mlflow.pyfunc.load_model("models:/digits@champion")
    predicted = loaded.predict(example)
    assert np.allclose(predicted["score"] if make is of_transformers else predicted, expected, atol=1e-5)
    assert loaded.metadata.signature is not None
    if hasattr(theirs := stores.mlflow_client(database).get_run(run.links["mlflow"].id), "outputs"):  # from MLflow 3 on
        assert [output.step for output in theirs.outputs.model_outputs] == [1]


def test_a_later_sync_registers_once_and_a_fork_takes_no_alias_back(database):
    with unilog.start([]) as run:
        run.log({"loss": 1, "model": weights("first")})
        state = run.state_dict()
        run.log({"loss": 1, "model": weights("second")})
    with unilog.start([], fork=True) as fork:
        fork.load_state_dict(state)
        fork.log({"loss": 1})
    for one in (run, run, fork):
        printed("sync", one.dir, "--to", "mlflow")
    champion = stores.mlflow_client(database).get_model_version_by_alias("digits", "champion")
    assert versions(database) == [1, 2] and int(champion.version) == 2
    ((_, inherited),) = unilog.read(fork.dir).media("model")
    assert (inherited.path.read_text(), inherited.registered_as, inherited.alias) == ("first", "digits", "champion")


def test_answers_that_are_lost_register_no_second_version(database):
    MlflowClient = pytest.importorskip("mlflow", "3").MlflowClient

    names = ("create_logged_model", "log_outputs", "create_model_version", "set_registered_model_alias")
    lost = set()

    def losing(name, method):
        def call(*args, **kwargs):
            answer = method(*args, **kwargs)
            if name not in lost:
                lost.add(name)
                raise ConnectionError("the answer is lost")
            return answer

        return call

    with (
        mock.patch.multiple(MlflowClient, **{name: losing(name, getattr(MlflowClient, name)) for name in names}),
        unilog.start(MLflow(tracking_uri=database, process=False)) as run,
    ):
        run.log({"loss": 1, "model": weights()})
    client = stores.mlflow_client(database)
    assert lost == set(names) and versions(database) == [1]
    assert len(client.search_logged_models([stores.mlflow_run(database).info.experiment_id])) == 1
    assert client.get_registered_model("digits").aliases.keys() == {"champion"}


@pytest.mark.slow
def test_wandb_gets_an_artifact_of_the_type_model():
    with unilog.start(WandB(mode="offline")) as run:
        run.log({"loss": 1, "model": weights()})
    (artifact,) = [record.artifact for record in stores.wandb_records(run.dir) if record.HasField("artifact")]
    assert (artifact.name, artifact.type) == ("digits", "model") and "champion" in artifact.aliases


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"source": object()}, "none of MLflow's flavours knows"),
        ({"source": "missing"}, "there is no file"),
        ({"source": ".", "alias": "best"}, "needs register="),
        ({"source": ".", "register": "a", "alias": "latest"}, "'latest'"),
        ({"source": ".", "register": "it's"}, "without quotes"),
    ],
)
def test_a_bad_model_is_skipped_with_its_cause(options, cause, warnings):
    with unilog.start([]) as run:
        run.log({"loss": 1, "model": Model(**options)})
    (warning,) = warnings()
    assert "'model'" in warning and cause in warning and unilog.read(run.dir).scalars("loss") == [(1, 1)]
