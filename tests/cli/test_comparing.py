"""Choosing, ranking and diffing runs."""

import json
import math
import shutil
from datetime import datetime
from pathlib import Path

import pytest
from support.commands import printed, words

import unilog

LOSSES = {"t-1": (3, 1, 2), "t-2": (3, 2, 1.5), "t-9": (math.nan,) * 3, "t-10": (4, 3, 2.5)}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    root = tmp_path_factory.mktemp("sweep")
    for (name, losses), rate in zip(LOSSES.items(), (0.1, "1e-2", 0.0010000000474974513, 0.5), strict=True):
        hparams = {"optim": {"lr": rate}, "batch-size": 8, "bias": name == "t-1", "name": "mlp", "clip": None}
        options = {"tags": {"fold": name[2:], "pruned": ""} if name == "t-9" else {"fold": name[2:]}}
        options |= {"reduce": {"tokens": "total"}, "best": {"val/loss": "min"}, "group": "a" if name == "t-1" else None}
        with unilog.start([], dir=root, project="sweep", name=name, hparams=hparams, **options) as run:
            for loss in losses:
                run.log({"loss": 9, "tokens": 10})
                run.log({"loss": loss}, phase="val")
    with pytest.raises(MemoryError), unilog.start([], dir=root, project="Other", name="[red]x\x1b[2J") as run:
        run.log({"loss": 0})
        raise MemoryError
    return root


@pytest.fixture(autouse=True)
def root(sweep, monkeypatch):
    monkeypatch.setenv("UNILOG_DIR", str(sweep))


def names(runs):
    return [history.name for history in runs]


def test_runs_are_a_sequence_oldest_first(sweep, warnings):
    runs = unilog.runs()
    assert names(runs[:4]) == list(LOSSES) == names(unilog.runs(sweep, project="SWEEP"))
    assert len(runs) == 5 and runs[-1].status == "failed" and isinstance(runs[1:], unilog.Runs)
    assert len(unilog.runs(str(sweep), "swep")) == 0 and "Near names: sweep" in warnings()[-1]
    with pytest.raises(FileNotFoundError, match="nowhere"):
        unilog.runs("nowhere")


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        (["optim.lr<0.1"], "t-2 t-9"),
        ([" LR <= 1e-1 ", "status=Finished"], "t-1 t-2 t-9"),
        (["lr=0.001"], "t-9"),
        (["lr>0.001", "lr!=.5"], "t-1 t-2"),
        (["val_loss<2.1"], "t-1 t-2"),
        (["Loss/val>=2"], "t-1 t-10"),
        (["val/loss=nan"], "t-9"),
        (["best_val_loss==1"], "t-1"),
        (["fold>2"], "t-9 t-10"),
        (["name=t-1*"], "t-1 t-10"),
        (["hparams.name='mlp'", "batch_size=8", "clip=null", "bias=true"], "t-1"),
        (["group!=a", "project=sweep"], "t-2 t-9 t-10"),
        (["pruned"], "t-9"),
        (["not pruned", "steps=3", "not bias"], "t-2 t-10"),
        (["created>2020-01-01", "age<2h", "step>1"], "t-1 t-2 t-9 t-10"),
        (["name=__import__('os').mkdir('made')"], ""),
    ],
)
def test_where(conditions, expected):
    assert names(unilog.runs().where(*conditions)) == expected.split()
    assert not Path("made").exists()


@pytest.mark.parametrize(
    ("condition", "message"),
    [
        ("val/los<1", "Near names: val/loss"),
        ("optim.rl<1", "Near names: optim.lr"),
        ("lr<0,01", "with a number"),
        *((f"lr!={text}", "with a number") for text in ("0,01", "1e-", "O.1", "0.1;", "1 000", "0,*")),
        *((text, "with a number") for text in ("lr=0,1", "lr=!0.1", "batch_size=8k", "step!=1,000", "lr<nan")),
        ("bias!=ture", "true or false"),
        ("name!=", "needs a value"),
        ("name!=t-1,t-2", "one value, such as t-1"),
        ("name!=t-1 or pruned", "one value"),
        ("name!=\u201ct-1\u201d", "one value"),
        ("status!=finishd*", "is never"),
        ("created!=2025-*", "a date"),
        ("age>1M", "s, m, h or d"),
        ("age!=2h", "by < or >"),
        ("lr=>1", "is no condition"),
        ("status=finished and lr<1", "each condition by itself"),
        ("status=finishd", "Near names: finished"),
        ("name>3", "holds text"),
        ("created>yesterday", "a date"),
        ("", "is no condition"),
        ("lr<open('made', 'w')", "with a number"),
        ("a" * 10_000, "the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_in_a_condition_is_named(condition, message):
    with pytest.raises(ValueError, match=message):
        unilog.runs().where(condition)
    assert not Path("made").exists()


def test_a_name_keeps_its_meaning_in_a_part_that_lacks_it():
    assert names(unilog.runs().where("status=failed").where("lr<1")) == []


def test_the_best_run_is_that_of_the_best_value_at_any_step():
    runs = unilog.runs()
    assert runs.best("val/loss").name == runs.best("loss").name == runs.best("best/val/loss").name == "t-1"
    assert runs.best("val_loss", "MAX").name == "t-10"
    assert runs.best("loss", "max").name == "t-1", "of equals, the first"
    for part, name, message in [
        (runs, "train/loss", "do not say"),
        (runs, "val/lss", "Near names: val/loss"),
        (runs.where("pruned"), "val/loss", "NaN"),
        (runs[:0], "val/loss", "no runs"),
    ]:
        with pytest.raises(ValueError, match=message):
            part.best(name)


def test_table():
    table = unilog.runs(project="sweep").table()
    assert list(table["name"]) == list(LOSSES) and set(table["hparams.name"]) == {"mlp"}
    shown = table.loc[0, ["status", "step", "optim.lr", "val/loss", "best/val/loss", "train/tokens", "group"]]
    assert list(shown) == ["finished", 3, 0.1, 2, 1, 30, "a"]
    assert table["created"].is_monotonic_increasing and not any(name.startswith("system/") for name in table)
    assert len(unilog.runs()[:0].table()) == 0


def test_curves(warnings):
    curves = unilog.runs().curves("val_loss")
    assert list(curves.columns) == ["run", "step", "value"] and list(curves["run"].unique()) == list(LOSSES)
    assert curves[curves["run"] == "t-2"][["step", "value"]].values.tolist() == [[1, 3], [2, 2], [3, 1.5]]
    assert list(unilog.runs().curves("loss", every=2, x="tokens")["step"]) == [20, 30] * 4
    assert "Left out the runs that have no 'tokens': [red]x" in warnings()[-1]
    with pytest.raises(ValueError, match="Near names: train/tokens"):
        unilog.runs().curves("loss", x="tokns")


def test_ls_ranks_with_nan_and_missing_values_last(sweep):
    def ranked(*arguments):
        return [row[0] for row in words("ls", sweep / "sweep", *arguments)[1:]]

    assert ranked("--sort", "val_loss") == ["t-2", "t-1", "t-10", "t-9"]
    assert ranked("--sort=-val/loss") == ["t-10", "t-1", "t-2", "t-9"]
    assert ranked("--sort=-name") == ["t-10", "t-9", "t-2", "t-1"]
    assert ranked("--sort", "bias,-lr", "--where", "not pruned") == ["t-10", "t-2", "t-1"]
    listed = json.loads(printed("ls", "--json", "--sort=-lr", "--where", "loss<10"))
    assert [run["name"] for run in listed] == ["t-10", "t-1", "t-2", "t-9", "[red]x\x1b[2J"]


def test_ls_shows_the_columns_that_are_asked_for_or_sorted_by(sweep):
    header, first, *_ = words("ls", sweep / "sweep", "--columns", "lr, val/*", "-c", "fold")
    assert header == ["run", "optim.lr", "best/val/loss", "val/loss", "fold"] and first == ["t-1", "0.1", "1", "2", "1"]
    assert "fold" in words("ls", "--sort", "fold")[0]
    assert r"Other/[red]x\x1b[2J" in printed("ls") and "system/" not in printed("ls", "-c", "*")
    assert printed("ls", "--where", "lr>9").startswith("None of the 5 runs")
    with pytest.raises(ValueError, match="Near names: fold"):
        printed("ls", "--columns", "fodl")


def test_ls_and_table_open_no_journal(monkeypatch):
    opened = Path.open

    def refuse(path, *arguments, **options):
        assert path.name != "journal.jsonl"
        return opened(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", refuse)
    assert len(unilog.runs().where("val/loss<9").table()) == 3
    assert len(json.loads(printed("ls", "--json"))) == 5 and "t-10" in printed("ls", "--sort", "val/loss")


def test_diff_shows_only_what_differs(sweep):
    copy = shutil.copytree(unilog.read("t-2").dir, "copy")
    path = Path(copy, "attempts", "1", "environment.json")
    environment = json.loads(path.read_text())
    path.write_text(json.dumps(environment | {"packages": environment["packages"] | {"numpy": "0.1"}}))
    lines = words("diff", "t-1", copy)
    assert ["optim.lr", "0.1", "1e-2"] in lines and ["group", "a", "-"] in lines
    assert ["packages.numpy", environment["packages"]["numpy"], "0.1"] in lines
    assert ["val/loss", "2", "1.5", "-0.5", "(-25.0%)"] in lines
    assert not {"batch-size", "train/loss", "python"} & {line[0] for line in lines if line}
    assert json.loads(printed("diff", "t-1", "t-9", "--json"))["results"]["val/loss"] == [2, "nan"]
    assert printed("diff", "t-9", "t-9").startswith("The same in both: hyperparameters, environment, results.")
    assert r"[red]x\x1b[2J" in printed("diff", "sweep/t-1", sweep / "Other")


def test_show_takes_metrics_as_users_write_them():
    assert list(json.loads(printed("show", "t-1", "-m", "val_loss", "--json"))["series"]) == ["val/loss"]
    assert [line[0] for line in words("show", "t-1", "-m", "loss", "-m", "tok*")[5:]] == [
        "train/loss",
        "train/tokens",
        "val/loss",
    ]
    with pytest.raises(ValueError, match="Near names: val/loss"):
        printed("show", "t-1", "-m", "val/lss")


def test_a_date_stands_for_its_whole_day_and_a_time_for_its_minute():
    run = unilog.runs()[:1]
    created = datetime.fromtimestamp(run.table()["created"][0].timestamp())
    for text in (f"{created:%Y-%m-%d}", f"{created:%Y-%m-%d %H:%M}"):
        chosen = {sign: len(run.where(f"created{sign}{text}")) for sign in ("=", "<=", ">=", "!=", "<", ">")}
        assert list(chosen.values()) == [1, 1, 1, 0, 0, 0]


def test_a_list_is_compared_by_its_items():
    unilog.start([], dir="lists", hparams={"layers": [64, 32], "acts": ("relu", "tanh")}).close()
    runs = unilog.runs("lists")
    assert len(runs.where("layers=[64,32]", "layers=(64.0, 32)", "acts=[relu,'tanh']", "layers!=[32,64]")) == 1
    with pytest.raises(ValueError, match="with a list"):
        runs.where("layers!=64,32")


def test_an_exact_name_wins_over_one_in_another_letter_case():
    for name, hparams in {
        "vit": {"LR": 1, "optim": {"lr": 2}, "t": 1, "T": 2, "Loss": 5},
        "ViT": {"Ab": 1, "AB": 2},
    }.items():
        with unilog.start([], dir="cases", name=name, hparams=hparams, tags={"kind": name}) as run:
            run.log({"loss": 1})
    runs = unilog.runs("cases")
    assert names(runs.where("lr=2", "LR=1", "hparams.T=2", "hparams.t=1", "loss=1", "Loss=5")) == ["vit"]
    assert names(runs.where("name=ViT")) == names(runs.where("kind!=vit")) == ["ViT"]
    assert names(runs.where("name=VIT")) == ["vit", "ViT"]
    with pytest.raises(ValueError, match="can mean Ab or AB"):
        runs.where("ab=1")
