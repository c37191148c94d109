"""`spikes=`, `History.incidents` and `unilog why`."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from support import known, ranks_spikes
from support.commands import printed
from support.processes import TESTS, python
from support.ranks_spikes import OVERFLOWED, POISONED, Net, loader
from support.servers import free_port

import unilog


def losses(count=100, spikes=(70,)):
    values = 2 + 0.02 * np.random.default_rng(0).standard_normal(count)
    values[[step - 1 for step in spikes]] = 9
    return values.tolist()


def test_without_a_model_an_incident_has_what_was_remembered(database):
    alerts = []
    with unilog.start("mlflow", spikes=True, on_alert=alerts.append) as run:
        for step, loss in enumerate(losses(), 1):
            run.remember({"batch": np.arange(step, step + 2), "file": f"part-{step}"})
            run.log({"loss": loss})
            if step == 50:
                run.state_dict()
    history = unilog.read(run.dir)
    (incident,) = history.incidents
    assert (incident.step, incident.series, incident.value, incident.ranks) == (70, "train/loss", 9, {0: 9})
    assert incident.usual == pytest.approx(2, abs=0.05) and (incident.layers, incident.first_nonfinite) == ({}, None)
    assert incident.remembered == {0: {"batch": [70, 71], "file": "part-70"}}
    assert len(alerts) == 1 and "step 70" in alerts[0]
    ((step, table),) = history.media("incidents")
    assert step == 70 and "part-70" in str(table.rows)
    assert "part-69" not in (run.dir / "journal.jsonl").read_text()
    assert list(Path().glob("mlruns/*/*/artifacts/**/*incidents*"))
    answer = printed("why", run.dir)
    assert (
        "jumped to 9 at step 70" in answer
        and "part-70" in answer
        and "checkpoint before it is that of step 50" in answer
    )
    assert "1 incident." in printed("show", run.dir)


def test_what_is_remembered_after_the_log_belongs_to_that_step():
    with unilog.start([], spikes={"series": "cost", "keep": 3}) as run:
        for step, loss in enumerate(losses(), 1):
            run.log({"cost": loss})
            run.remember({"step": step})
    assert [one.remembered for one in unilog.read(run.dir).incidents] == [{0: {"step": 70}}]


def test_a_run_that_stays_bad_does_not_flood_the_journal():
    with unilog.start([], spikes=True) as run:
        for loss in losses(3_000, range(100, 3_000, 30)) + [math.nan] * 500:
            run.log({"loss": loss})
    incidents = unilog.read(run.dir).incidents
    assert 20 <= len(incidents) <= 36 and [one.step for one in incidents if math.isnan(one.value)] == [3_001]


def test_too_much_to_remember_is_refused_by_name(warnings):
    with unilog.start([], spikes=True) as run:
        for loss in losses():
            run.remember({"images": np.zeros(200_000), "id": 3})
            run.log({"loss": loss})
    assert unilog.read(run.dir).incidents[0].remembered[0]["id"] == 3
    assert sum("'images'" in warning for warning in warnings()) == 1


def test_a_rewind_takes_an_incident_back():
    with unilog.start([], spikes=True, fork=False) as run:
        for step, loss in enumerate(losses(), 1):
            run.log({"loss": loss})
            if step == 50:
                state = run.state_dict()
        run.flush()
        assert len(unilog.read(run.dir).incidents) == 1
        run.load_state_dict(state)
        run.log({"loss": 2})
    assert unilog.read(run.dir).incidents == []


def test_why_finds_spikes_in_any_run_and_says_what_led_to_them():
    with unilog.start([]) as run:
        for step, loss in enumerate(losses(200, (70, 150)), 1):
            run.log({"loss": loss, "lr": 0.1 if step < 145 else 1.0, "entropy": 3 + math.sin(step * step) / 100})
    assert unilog.read(run.dir).incidents == []
    assert [one["step"] for one in json.loads(printed("why", run.dir, "--json"))] == [70, 150]
    answer = printed("why", run.dir, "--step", 149)
    assert "step 150" in answer and "step 70" not in answer and "spikes=True" in answer
    assert "train/lr went from 0.1 to 1 at step 145" in answer and "entropy" not in answer


def test_why_says_so_when_nothing_happened():
    with unilog.start([]) as run:
        for loss in losses(spikes=()):
            run.log({"loss": loss})
    assert printed("why", run.dir) == "Nothing stands out in train/loss.\n"


def test_plot_marks_incidents():
    with unilog.start([], spikes=True) as run:
        for loss in losses():
            run.log({"loss": loss})
    printed("plot", run.dir, "-o", "loss.svg")
    assert Path("loss.svg").read_text().count('id="incident"') == 1


def train(rank=1, scaler=None, **options):
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    norms = {}
    with unilog.attach(model, optimizer=optimizer, backends=[], **options) as run:
        for step, batch in enumerate(list(loader(rank))[: OVERFLOWED - 1], 1):
            optimizer.zero_grad()
            loss = model(**batch)["loss"]
            (scaler.scale(loss) if scaler else loss).backward()
            if scaler:
                scaler.unscale_(optimizer)
            norms[step] = math.hypot(*(one.grad.norm() for one in model.last.parameters()))
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            if scaler:
                scaler.step(optimizer)
                scaler.update(3e38 if step == 20 else 1_024.0)
            else:
                optimizer.step()
            run.log({"loss": loss})
    return model, norms, unilog.read(run.dir)


def test_norms_are_before_clipping_and_the_weights_stay_the_same():
    model, norms, history = train(spikes=True)
    (incident,) = history.incidents
    assert incident.step == POISONED and incident.layers["last"] == pytest.approx(norms[POISONED], 1e-5)
    assert all(map(torch.equal, model.parameters(), train()[0].parameters()))


def test_norms_are_unscaled_and_a_skipped_step_is_no_incident():
    _, norms, history = train(scaler=torch.amp.GradScaler("cpu", init_scale=1_024), spikes=True)
    (incident,) = history.incidents
    assert not math.isfinite(norms[21])
    assert incident.step == POISONED and incident.layers["last"] == pytest.approx(norms[POISONED], 1e-5)


def test_ignite_remembers_the_batch():
    from ignite.engine import Engine

    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 1e-9)
    trainer = Engine(lambda _, batch: known.update(optimizer, model(**batch)["loss"]))
    with unilog.attach(trainer, [], model=model, optimizer=optimizer, spikes=True) as run:
        trainer.run(loader(1))
    assert_explained(run.dir, rank=0)


def assert_explained(folder, rank=1, framework=True):
    spike, overflow = unilog.read(folder).incidents
    assert (spike.step, overflow.step, overflow.first_nonfinite) == (POISONED, OVERFLOWED, "middle")
    assert spike.layers.keys() == {"first", "middle", "last"} and spike.layers["last"] > 100
    for incident in (spike, overflow):
        first = 1_000 + ranks_spikes.BATCH * (incident.step - 1)
        place = {"epoch": 0, "batch_index": incident.step - 1} if framework else {}
        assert incident.remembered[rank] == {"sample_id": list(range(first, first + 4)), **place}
        assert incident.rank == (rank or None)
    answer = printed("why", folder)
    assert "is middle" in answer and "1156" in answer and ("Rank 1 had" in answer) == bool(rank)
    return spike


def on_two_ranks(*hows):
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    python(*launcher, "--nproc-per-node=2", TESTS / "support" / "ranks_spikes.py", *hows)
    return [next(Path("runs", how).iterdir()) for how in hows]


@pytest.mark.slow
def test_two_ranks_name_the_step_rank_batch_and_layer():
    plain, sharded = on_two_ranks("plain", "sharded")
    reduced, shards = (assert_explained(folder, framework=False) for folder in (plain, sharded))
    assert (reduced.norms, shards.norms, reduced.checkpoint) == ("reduced", "sharded", 30)
    assert shards.layers == pytest.approx(reduced.layers, 1e-3)
    assert reduced.ranks[0] < 3 and reduced.ranks[1] > 900_000
    assert not [name for name in unilog.read(plain).names if name.startswith("rank")]


@pytest.mark.slow
def test_two_ranks_under_lightning_and_hugging_face():
    for folder in on_two_ranks("lightning", "hugging_face"):
        assert_explained(folder)
