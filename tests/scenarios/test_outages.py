"""A tracker that fails: a real MLflow server behind a fault proxy, a stand-in for W&B, and backends of one's own."""

import base64
import random
import signal
import threading
import time
import tracemalloc
from pathlib import Path

import pytest
from support import stores
from support.processes import cli, expect, helpers, only_run, script, started, until, write_script
from support.servers import free_port

import unilog
from unilog.backends import MLflow
from unilog.testing import Memory

pytestmark = pytest.mark.xdist_group("server")


def log(run, count):
    for _ in range(count):
        run.log({"x": run.step + 1})


def points(count):
    return [(step, step) for step in range(1, count + 1)]


@pytest.mark.parametrize("from_the_start", [True, False])
@pytest.mark.parametrize("fault", ["refuse", "hang", "lose", 429, 503])
def test_an_outage_holds_up_nothing_and_then_every_point_arrives_once(
    fault, from_the_start, proxy, caplog, monkeypatch
):
    monkeypatch.setattr("unilog.delivery.retries._STALL", 1 if fault == "hang" else 60)
    proxy.fault = fault if from_the_start else None
    with unilog.start([MLflow(tracking_uri=proxy.url, every=1, process=False), memory := Memory()]) as run:
        log(run, 20)
        if not from_the_start:
            run.flush()
            caplog.clear()
            proxy.fault = fault
        log(run, 21)
        until(lambda: len(memory.scalars("train/x")) == 40 and proxy.faulted and "is failing" in caplog.text)
        proxy.fault = None
    assert stores.mlflow_scalars(proxy.upstream, run.id)["train/x"] == points(41)
    history = stores.mlflow_client(proxy.upstream).get_metric_history(
        stores.mlflow_run(proxy.upstream, run.id).info.run_id, "train/x"
    )
    assert sorted(point.timestamp for point in history) == [
        round(r.time * 1000) for r in memory.records if "train/x" in r.values
    ]
    if fault != "hang":  # with the limit this short, a busy server can look stalled again
        assert (caplog.text.count("is failing"), caplog.text.count("is back")) == (1, 1)


def test_a_passing_400_loses_nothing_and_a_lasting_one_sets_one_value_aside(proxy, warnings):
    with unilog.start(MLflow(tracking_uri=proxy.url, process=False)) as run:
        run.flush()
        proxy.fault, proxy.refuses = 400, b"poison"
        log(run, 3)
        until(lambda: proxy.faulted > 1)
        proxy.fault = None
        run.log({"x": 4, "poison": 1})
        log(run, 1)
    curves = stores.mlflow_scalars(proxy.upstream, run.id)
    assert curves["train/x"] == points(5) and "train/poison" not in curves
    assert sum("refuses 'train/poison' at step 4" in text for text in warnings()) == 1


def test_wrong_credentials_are_named_do_not_delay_exit_and_never_reach_the_disk(proxy, warnings, no_helper):
    uri = proxy.url.replace("//", "//me:hunter2@")
    before, proxy.fault = helpers(), 401
    with unilog.start(MLflow(tracking_uri=uri), timeout=1e6) as run:
        log(run, 3)
        (helper,) = until(lambda: helpers() - before)
        assert "hunter2" not in str(helper.cmdline())
    assert "refused the credentials" in warnings()[0] and "hunter2" not in str(warnings())
    proxy.fault = None
    cli("sync", run.dir, env={"MLFLOW_TRACKING_URI": uri})
    assert stores.mlflow_scalars(proxy.upstream, run.id)["train/x"] == points(3)
    assert proxy.authorizations == {"Basic " + base64.b64encode(b"me:hunter2").decode()}
    assert not [path for path in Path().rglob("*") if path.is_file() and b"hunter2" in path.read_bytes()]


def test_exit_gives_up_and_names_the_sync_command_that_finishes_the_job(proxy):
    proxy.fault = "hang"
    done = script(
        """
        import sys, unilog
        run = unilog.start("mlflow", timeout=1, dir="my runs")
        for step in range(1, 6):
            run.log({"x": step})
        sys.exit(7)
        """,
        env={"MLFLOW_TRACKING_URI": proxy.url},
        code=7,
    )
    folder, proxy.fault = only_run("my runs"), None
    assert "unsent" in done.stderr and f"unilog sync '{folder}'" in done.stderr
    assert f"sending to MLflow ({proxy.url})" in cli("sync", folder).stderr
    assert "is up to date" in cli("sync", folder).stderr
    assert stores.mlflow_scalars(proxy.upstream, folder.name)["train/x"] == points(5)
    assert stores.mlflow_run(proxy.upstream, folder.name).info.status == "FAILED"


def test_ctrl_c_ends_the_wait_at_exit():
    code = "import unilog; unilog.start('mlflow', timeout=1e6).log({'x': 1})"
    with started(write_script(code), env={"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"}) as child:
        next(line for line in child.stderr if "Waiting for" in line)
        (helper,) = until(lambda: helpers(child.pid))
        child.send_signal(signal.SIGINT)
        assert "unilog sync" in child.stderr.read() and child.wait() == 0
    assert not helper.is_running()


def test_an_orphaned_helper_does_not_linger():
    code = "import unilog; unilog.start('mlflow', timeout=1).log({'x': 1}); print('ready'); input()"
    with started(write_script(code), env={"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}"}) as child:
        expect(child, "ready")
        (helper,) = until(lambda: helpers(child.pid))
    assert until(lambda: not helper.is_running() or helper.status() == "zombie")


def test_close_waits_beyond_the_timeout_while_there_is_progress(warnings):
    class Slow(Memory):
        def write(self, records):
            time.sleep(0.3)
            super().write(records)

    with unilog.start(slow := Slow(), timeout=2) as run:
        for step in range(10):
            run.log({"x": step, "note": "media go one at a time"})
    assert len(slow.scalars("train/x")) == 10 and warnings() == []


def test_memory_stays_flat_while_a_backend_hangs():
    entered, released = threading.Event(), threading.Event()

    class Hanging(Memory):
        def write(self, records):
            entered.set()
            released.wait()

    with unilog.start(Hanging()) as run:
        sizes = []
        log(run, 2)
        entered.wait()
        tracemalloc.start()
        for _ in range(6):
            log(run, 10_000)
            run.state_dict()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        released.set()
    assert min(sizes[3:]) - min(sizes[:3]) < 500_000, sizes  # buffers fill and empty


@pytest.mark.parametrize("from_the_start", [True, False])
def test_a_wandb_outage(from_the_start, wandb_service):
    code = """
        import unilog
        unilog.backends.wandb.adapter._CHECK_EVERY = 0.2
        with unilog.start("wandb", id="a", timeout=60) as run:
            for step in range(1, 21):
                run.log({"x": step})
                if step % 10 == 0:
                    print("paused")
                    input()
    """
    wandb_service.fault = 503 if from_the_start else None
    with started(write_script(code), env=wandb_service.environment) as child:
        expect(child, "paused")
        until(lambda: from_the_start or wandb_service.runs)
        wandb_service.fault = 503
        print(file=child.stdin, flush=True)
        expect(child, "paused")
        next(line for line in child.stderr if "is failing" in line)
        wandb_service.fault = None
        errors = child.communicate("\n")[1]
    assert wandb_service.scalars("a")["train/x"] == points(20)
    assert "is failing" not in errors and wandb_service.exit_codes == {"a": 0}


def test_a_wrong_wandb_key_is_named(wandb_service):
    wandb_service.fault = 401
    done = script("import unilog; unilog.start('wandb', timeout=1e6).log({'x': 1})", env=wandb_service.environment)
    assert "refused the credentials" in done.stderr and "unilog sync" in done.stderr


@pytest.mark.slow
def test_random_kills_outages_and_resumes_then_a_sync_leave_mlflow_equal_to_the_journal(proxy):
    chance = random.Random(4)
    path = write_script("""
        import random, time, unilog
        run = unilog.start(["csv", {"type": "mlflow", "every": 7}], id="chaos", timeout=1)
        print("ready")
        while True:
            run.log({"loss": random.random(), "acc": random.random()}, weight=random.randint(1, 9))
            if run.step % 50 == 0:
                run.log({"loss": random.random()}, phase="val")
                run.end_epoch()
            time.sleep(0.004)
    """)
    for _ in range(5):
        with started(path, env={"MLFLOW_TRACKING_URI": proxy.url}) as child:
            expect(child, "ready")
            for _ in range(5):
                proxy.fault = chance.choice([None, None, None, "refuse", "lose", 400, 503, "hang"])
                time.sleep(chance.uniform(0.4, 1.6))
            for victim in list(helpers(child.pid)) * (chance.random() < 0.5):
                victim.kill()
            child.send_signal(chance.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM]))
            child.wait()
    proxy.fault = None
    cli("sync", only_run())
    history, sent = unilog.read(only_run()), stores.mlflow_scalars(proxy.upstream, "chaos")
    assert history.step > 1_000 and sorted(sent) == history.names
    for name in history.names:
        assert sent[name] == sorted(history.scalars(name, every=7)), name
    assert stores.csv_scalars(only_run()) == {name: history.scalars(name) for name in history.names}
    assert stores.mlflow_run(proxy.upstream, "chaos").info.status == "KILLED"
