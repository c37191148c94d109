import argparse
import copy
import dataclasses
import enum
import functools
from pathlib import Path

import numpy as np
import pydantic
import pytest
import torch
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
        (torch.device("cpu"), "cpu"), (copy.deepcopy, "copy.deepcopy"), (Path, "pathlib.Path"),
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
