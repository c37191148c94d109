import math
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support.commands import printed

import unilog


@pytest.fixture(autouse=True)
def two_runs():
    for name, scale in (("a", 1.0), ("b", 0.1)):
        with unilog.start([], name=name, hparams={"scale": scale}, capture=()) as run:
            for step in range(1, 5):
                run.log({"loss": scale * step, "é/odd": math.inf})


def rows(*arguments):
    printed("export", *arguments, "-o", "runs.parquet")
    table = pq.read_table("runs.parquet")
    assert table.column_names == ["run", "step", "time", "name", "value"]
    return [(row["run"], row["name"], row["step"], row["value"]) for row in table.to_pylist()]


def test_the_table_holds_every_value_of_every_run_exactly():
    runs = map(unilog.read, "ab")
    expected = [(run.name, name, *point) for run in runs for name in run.names for point in run.scalars(name)]
    assert sorted(rows("a", "b")) == sorted(expected) and ("b", "train/loss", 3, 0.1 * 3) in expected


def test_a_condition_chooses_the_runs_and_every_thins_them():
    found = [row for row in rows("runs", "--where", "scale=1", "--every", 2) if row[1] == "train/loss"]
    assert found == [("a", "train/loss", 2, 1.5), ("a", "train/loss", 4, 3.5)]


def test_without_pyarrow_it_names_the_extra_and_writes_nothing(monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(ImportError, match=r"unilog-ml\[parquet\]"):
        printed("export", "a", "-o", "runs.parquet")
    assert [path.name for path in Path().iterdir()] == ["runs"]
