import argparse
import copy
import dataclasses
import datetime
import enum
import functools
import json
from pathlib import Path

import attrs
import ml_collections
import numpy as np
import pydantic
import pytest
import torch
from absl import flags
from omegaconf import OmegaConf
from support.stores import csv_rows

import unilog
from unilog import HParams


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass
class Data:
    inner: object


class Model(pydantic.BaseModel):
    width: int = 8
    key: pydantic.SecretStr = pydantic.SecretStr("hunter2")


def test_configs_nested_in_one_another_become_dotted_names():
    config = {"run": argparse.Namespace(data=Data(OmegaConf.create({"a": {"b": 1}, "c": "${a.b}"})), model=Model())}
    before = copy.deepcopy(config)
    expected = {"run.data.inner.a.b": 1, "run.data.inner.c": 1, "run.model.width": 8, "run.model.key": "***"}
    assert HParams(config).values == expected
    assert config == before


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        (Colour.RED, "RED"), (Path("a/b"), "a/b"), ({"b", "a"}, '["a", "b"]'), (torch.float16, "torch.float16"),
        (torch.device("cpu"), "cpu"), (copy.deepcopy, "copy.deepcopy"), (copy.Error, "copy.Error"),
        (torch.nn.ReLU(), "ReLU()"), (torch.nn.Sequential(torch.nn.ReLU()), "Sequential"), (object(), "object"),
        (np.float32(0.5), 0.5), (np.int8(3), 3), (np.arange(2), "[0, 1]"), (torch.tensor(2), 2), (None, None),
        (float("nan"), "nan"), (functools.partial(int, base=2), "builtins.int(base=2)"),
    ],
)  # fmt: skip
def test_values_are_readable_and_repeatable(value, stored):
    (found,) = HParams({"x": value}).values.values()
    assert found == stored and type(found) is type(stored)


def test_an_unreadable_leaf_gets_a_placeholder():
    config = {"omega": OmegaConf.create({"missing": "???", "broken": "${nowhere}", "fine": 1})}
    config["cycle"] = config
    values = HParams(config).values
    assert values.pop("omega.fine") == 1
    assert len(values) == 3 and all(value.startswith("<") for value in values.values())


def test_a_change_is_kept_and_can_be_seen():
    with unilog.start(hparams={"epochs": 10, "lr": 0.1}) as run:
        run.log_hparams({"epochs": 20})
    assert unilog.read(run.dir).hparams == {"epochs": 20, "lr": 0.1}
    rows = [(row["name"], row["value"]) for row in csv_rows(run.dir, "hparams.csv")]
    assert rows == [("epochs", "10"), ("lr", "0.1"), ("epochs", "20")]


def test_secrets_are_masked_in_every_file(monkeypatch):
    monkeypatch.setattr("sys.argv", ["train.py", "--api-key", "hunter2", "--hub_token=hunter2", "--lr", "3"])
    config = {
        "hub_token": "hunter2", "API_KEY": "hunter2", "db": {"password": "hunter2", "url": "pg://me:hunter2@host/db"},
        "model": Model(), "list": [{"secret": "hunter2"}],
    }  # fmt: skip
    with unilog.start(["csv", "tensorboard"], hparams=config, tags={"wandb_api_key": "hunter2"}) as run:
        run.log({"loss": 1})
    assert [path for path in run.dir.rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()] == []
    assert unilog.read(run.dir).hparams["db.url"] == "pg://me:***@host/db"
    assert unilog.read(run.dir).tags["command"].endswith("--lr 3")


def test_what_only_looks_secret_is_untouched():
    config = {"max_tokens": 512, "use_cls_token": True, "pad_token": "<pad>", "eos_token": "end", "key_dim": 4}
    assert HParams(config).values == config


@pytest.mark.parametrize(
    "config",
    [
        {"hub_token": b"hunter2"}, {"argv": ["hub_token=hunter2", "--api_key", "hunter2"]}, {"password_db": "hunter2"},
        {"command": "train --password hunter2"}, {"dsn": "host=x password=hunter2"}, {"tokens": {"hf": "hunter2"}},
        {"url": "s3://id:hunter2/x@bucket/a"}, {"url": "https://hunter2@host/a"},
        HParams(values={"db_pass": "hunter2"}),
    ],
    ids=range(9),
)  # fmt: skip
def test_secrets_in_other_forms(config):
    with unilog.start([]) as run:
        run.log({"config": config if isinstance(config, HParams) else HParams(config)})
    assert "***" in str(unilog.read(run.dir).hparams) and b"hunter2" not in (run.dir / "journal.jsonl").read_bytes()


def test_a_plain_class_of_settings():
    class Base:
        lr, size = 0.1, 32

        def method(self):
            pass

    class Config(Base):
        size = 64

    assert HParams(Config).values == HParams(Config()).values == {"lr": 0.1, "size": 64}


def absl_flags():
    values = flags.FlagValues()
    flags.DEFINE_float("lr", 0.1, "", short_name="l", flag_values=values)
    flags.DEFINE_string("api_key", "", "", flag_values=values)
    flags.DEFINE_bool("logtostderr", False, "", flag_values=values, module_name="absl.logging")
    values(["train.py", "-l=0.25", "--api_key=hunter2"])
    return values


def wandb_config():
    from wandb.sdk.wandb_config import Config

    config = Config()
    config.update({"lr": 0.25, "api_key": "hunter2"})
    return config


@attrs.define
class WithAttrs:
    lr: float = 0.25
    api_key: str = "hunter2"


class WithSlots:
    __slots__ = ("api_key", "lr", "unset")

    def __init__(self):
        self.lr = 0.25
        self.api_key = "hunter2"


class WithToDict:
    def to_dict(self):
        return {"lr": 0.25, "api_key": "hunter2"}


class PlainConfig:
    lr = 0.25
    api_key = "hunter2"


@pytest.mark.parametrize(
    "make",
    [
        lambda: ml_collections.ConfigDict({"lr": ml_collections.FieldReference(0.25), "api_key": "hunter2"}),
        lambda: ml_collections.FrozenConfigDict({"lr": 0.25, "api_key": "hunter2"}),
        absl_flags, wandb_config, WithAttrs, WithSlots, WithToDict, PlainConfig,
    ],
)  # fmt: skip
def test_any_librarys_config_is_flattened_alone_and_nested(make):
    assert HParams(make()).values == {"lr": 0.25, "api_key": "***"}
    assert HParams({"job": make()}).values == {"job.lr": 0.25, "job.api_key": "***"}
    assert json.loads(HParams({"jobs": [make()]}).values["jobs"]) == [{"lr": 0.25, "api_key": "***"}]


def test_a_hugging_face_config_keeps_the_settings_that_its_class_does_not_declare():
    from transformers import BertConfig

    values = HParams({"model": BertConfig(hidden_size=24, my_own=3)}).values
    assert (values["model.hidden_size"], values["model.my_own"], values["model.model_type"]) == (24, 3, "bert")


def test_data_and_models_are_not_taken_for_configs():
    class Stream:
        def __iter__(self):
            return iter([])

        def to_dict(self):
            return {"rows": 10**9}

    config = {"data": Stream(), "heads": torch.nn.ModuleDict({"a": torch.nn.ReLU()}), "day": datetime.date(2020, 1, 2)}
    assert HParams(config).values == {"data": "Stream", "heads": "ModuleDict", "day": "2020-01-02"}


@pytest.mark.parametrize(
    ("value", "stored"),
    [
        ([("batch", 32), ("password", "abc")], [["batch", 32], ["password", "***"]]),
        (["SOLVER.LR", 0.1, "DB.PASSWORD", "abc"], ["SOLVER.LR", 0.1, "DB.PASSWORD", "***"]),
        ([{"name": "HF_TOKEN", "value": "abc"}], [{"name": "HF_TOKEN", "value": "***"}]),
        (["token", "label"], ["token", "label"]),
    ],
)
def test_secrets_in_lists(value, stored):
    assert json.loads(HParams({"x": value}).values["x"]) == stored


def test_undecodable_text_is_spelled_out_wherever_it_lies():
    name = "caf\udce9"
    config = {
        name: name,
        "list": [{name: {name}}],
        "path": Path(name),
        "object": ValueError(name),
        "keys": {(name,): 1},
    }
    with unilog.start("csv", hparams=config, tags={name: [{name: 1}]}) as run:
        run.log({"loss": 1, "table": unilog.Table([{name: name, "nested": {name: [Path(name)]}}])})
        run.log({"direct": HParams(values={name: name})})
    history = unilog.read(run.dir)
    assert history.hparams["caf\\udce9"] == history.hparams["path"] == history.hparams["object"] == "caf\\udce9"
    assert json.loads(history.hparams["list"]) == [{"caf\\udce9": ["caf\\udce9"]}]
    assert json.loads(history.tags["caf\\udce9"]) == [{"caf\\udce9": 1}]
    assert history.media("table")[0][1].rows[0][0] == "caf\\udce9"
    assert history.scalars("loss") == [(1, 1)]


@pytest.mark.parametrize("leaf", ["a", "a " * 5_000], ids=["short", "long"])
def test_a_list_that_shares_its_parts_billions_of_times_spoils_no_other_setting(leaf):
    shared = [leaf]
    for _ in range(12):
        shared = [shared] * 10
    assert HParams({"grid": shared, "lr": 0.1}).values == {"grid": "<list of over 20,000 values>", "lr": 0.1}
