"""`Run.alert`, `on_alert`, and the alerts that a run raises by itself."""

import gc
import math
import threading

import pytest
import torch
from support import known, stores
from support.processes import until

import unilog


def alerts(run, **options):
    return [(step, value.text) for step, value in unilog.read(run.dir, **options).media("alerts")]


def test_an_alert_is_a_warning_a_point_and_a_call(warnings):
    heard = []
    with unilog.start(on_alert=heard.append) as run:
        run.log({"loss": 1.0})
        run.alert("The disk is at 95%; password=hunter2hunter2")
        text = "The disk is at 95%; password=***"
        assert warnings() == [text]
        run.flush()
        assert heard == [text] and run.step == 1
    assert alerts(run) == [(1, text)] and heard == [text]


def test_an_alert_cuts_no_window():
    with unilog.start({"type": "csv", "every": 4}) as run:
        for step in range(1, 9):
            run.log({"loss": step})
            run.alert(f"at {step}")
    assert stores.csv_scalars(run.dir)["train/loss"] == [(4, 2.5), (8, 6.5)]
    assert [step for step, _ in alerts(run)] == list(range(1, 9))


def test_only_the_first_nonfinite_loss_alerts(warnings):
    heard = []
    with unilog.start(on_alert=heard.append) as run:
        for loss in (1.0, 1.0, math.inf, math.nan):
            run.log({"grad_norm": math.nan, "Loss": torch.tensor(loss)})
        run.log({"loss": math.nan}, phase="val")
    assert heard == ["'train/Loss' is inf at step 3."]
    assert alerts(run) == [(3, heard[0])] and warnings().count(heard[0]) == 1


def test_on_alert_neither_holds_up_nor_ends_the_training(warnings):
    released = threading.Event()

    def on_alert(text):
        released.wait(60)
        raise ConnectionError("no chat today")

    with unilog.start(on_alert=on_alert) as run:
        run.alert("first")
        run.log({"loss": 1.0})
        until(lambda: unilog.read(run.dir).step == 1)
        released.set()
    assert warnings()[1:] == ["on_alert failed, and training goes on: ConnectionError: no chat today"]
    assert unilog.read(run.dir).status == "finished"


def test_on_alert_may_close_the_run():
    run = unilog.start(on_alert=lambda text: run.close())
    run.log({"loss": math.nan})
    until(lambda: unilog.read(run.dir).status == "finished")


def test_on_alert_keeps_no_run_alive_and_still_hears_its_last_alert():
    heard = []

    def train():
        run = unilog.start(on_alert=lambda text: heard.append((run.step, text)))
        run.log({"loss": math.nan})
        return run.dir

    folder = train()
    unilog.start().close()
    until(lambda: gc.collect() is not None and unilog.read(folder).status == "finished")
    assert until(lambda: heard) == [(1, "'train/loss' is nan at step 1.")]


def test_an_alert_before_fit_is_kept():
    import lightning

    heard = []
    trainer = lightning.Trainer(max_epochs=1, **known.QUIET)
    with unilog.attach(trainer, on_alert=heard.append) as run:
        run.alert("early")
        trainer.fit(known.lightning_module(lightning.LightningModule)(), known.loader(known.TRAIN))
    assert alerts(run) == [(0, "early")] and heard == ["early"]


def test_a_joined_writer_alerts_too():
    with unilog.start() as run:
        run.log({"loss": 1.0})
    with unilog.join(run.dir) as guest:
        guest.alert("accuracy has dropped")
    assert alerts(run) == [(1, "accuracy has dropped")]


def test_wandb_gets_its_own_alert():
    text = "The validation loss has risen for five epochs in a row, so have a look."
    with unilog.start({"type": "wandb", "mode": "offline"}) as run:
        run.log({"loss": 1.0})
        run.alert(text)
    (alert,) = [record.alert for record in stores.wandb_records(run.dir) if record.HasField("alert")]
    assert (alert.title, alert.text, alert.level) == (text[:63], text, "WARN")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"capture": ["system", "stdout"]}, "'stdout'. It lists any of: system, environment, diff, output"),
        ({"capture": 3}, "capture has 3"),
        ({"stall": "10m"}, "stall is a number of seconds"),
        ({"stall": -1}, "stall is a number of seconds"),
        ({"on_alert": "slack"}, "on_alert is a plain function"),
    ],
)
def test_bad_options_raise_at_start(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        unilog.start(**options)
