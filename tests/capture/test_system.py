"""System metrics and stalls: what the clock brings to a run."""

import json
import os
import subprocess
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from support import known, stores
from support.processes import until

import unilog
from unilog.capture import cgroups, environment, gauges, stalls
from unilog.capture.gauges import Gauges
from unilog.capture.gpus import Gpus
from unilog.cli import facts, figure
from unilog.journal.calls import Sample
from unilog.writing.hosts import Hosts

CPU = "system/cpu_utilization_percentage"


@pytest.fixture
def often(monkeypatch):
    monkeypatch.setenv("UNILOG_SYSTEM_SECONDS", "0.05")


def sampled(run, step):
    """Wait for two samples on `step`."""

    def count():
        history = unilog.read(run.dir)
        return [at for at, _ in history.scalars(CPU)].count(step) if CPU in history.names else 0

    until(lambda: count() > 1)


def test_samples_come_during_a_hang_and_leave_the_training_alone(often, database, capsys, warnings):
    mlflow = {"type": "mlflow", "tracking_uri": database, "process": False}
    with unilog.start([{"type": "csv", "every": 4}, "console", mlflow], reduce={"*": "sum"}) as run:
        for step in range(1, 9):
            run.log({"loss": step})
            if step in (2, 7):
                sampled(run, step)
    history = unilog.read(run.dir)
    assert (run.step, history.step) == (8, 8) and stores.csv_scalars(run.dir)["train/loss"] == [(4, 10), (8, 26)]
    assert all(0 <= value <= 100 for _, value in history.scalars(CPU))
    assert history.scalars("system/process_memory_megabytes")[-1][1] > 10
    assert {"system/disk_available_megabytes", "system/network_receive_megabytes_per_second"} < set(history.names)
    assert stores.mlflow_scalars(database)[CPU] == sorted(history.scalars(CPU))
    (listed,) = facts.of_all(Path("runs"))
    assert "system" not in f"{listed['metrics']} {figure.panels([history], [], 1)} {capsys.readouterr().out}"
    assert warnings() == []


def test_samples_are_no_training_and_no_values(often):
    with pytest.raises(KeyError), unilog.start(id="a") as first:
        first.log({"loss": 1.0})
        state = first.state_dict()
        raise KeyError
    with unilog.start(id="a") as visit:
        sampled(visit, 1)
    assert unilog.read(first.dir).status == "failed" and unilog.read(first.dir).attempts[1].first_step == 1
    with unilog.start() as unused:
        sampled(unused, 0)
        unused.load_state_dict(state)
    assert [path.name for path in Path("runs").glob("*/*")] == ["a"]


def test_a_rewind_takes_back_samples_and_cuts_no_window(often):
    with unilog.start({"type": "csv", "every": 4}) as run:
        run.log({"loss": 1})
        state = run.state_dict()
        for _ in range(5):
            run.log({"loss": 100})
        sampled(run, 6)
        run.load_state_dict(state)
        run.log({"loss": 3})
        sampled(run, 2)
    history = unilog.read(run.dir)
    assert history.step == 2 and max(history.scalars(CPU))[0] == 2 and history.scalars("loss") == [(1, 1), (2, 3)]


def test_one_thread_serves_all_runs_and_ends_with_the_last(often):
    def samplers():
        return [thread for thread in threading.enumerate() if thread.name == "unilog-system"]

    with unilog.start([]) as first:
        with unilog.start([]) as second:
            sampled(first, 0)
            sampled(second, 0)
            (sampler,) = samplers()
        first.log({"loss": 1.0})
        sampled(first, 1)
    until(lambda: not sampler.is_alive())


def test_a_bad_period_raises_at_start(monkeypatch):
    monkeypatch.setenv("UNILOG_SYSTEM_SECONDS", "0")
    with pytest.raises(ValueError, match="UNILOG_SYSTEM_SECONDS is a number of seconds"):
        unilog.start()


def read_twice(between=lambda: None):
    with Gpus.opened() as gpus:
        meter = Gauges(Path.cwd(), gpus)
        meter.read()
        between()
        return meter.read()


def test_memory_includes_workers():
    alone = read_twice()["process_memory_megabytes"]
    code = "data = b'x' * 200_000_000; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        worker.stdout.readline()
        assert read_twice()["process_memory_megabytes"] > alone + 100
        worker.communicate(b"\n")


CONTAINERS = {
    "0::/pod/job": {
        "pod/memory.max": "400000000", "pod/job/memory.max": "max", "pod/memory.current": "300000000",
        "pod/memory.stat": "anon 1\ninactive_file 200000000", "pod/job/cpu.max": "50000 100000",
        "pod/job/cpu.stat": "usage_usec 0",
    },
    "4:memory:/unseen\n2:cpu,cpuacct:/": {
        "memory/memory.limit_in_bytes": "400000000", "memory/memory.usage_in_bytes": "300000000",
        "memory/memory.stat": "total_inactive_file 200000000", "cpu/cpu.cfs_quota_us": "50000",
        "cpu/cpu.cfs_period_us": "100000", "cpuacct/cpuacct.usage": "0",
    },
}  # fmt: skip


@pytest.mark.parametrize("membership", CONTAINERS, ids=["version 2", "version 1"])
def test_a_containers_limits_are_respected(membership, monkeypatch, tmp_path):
    for name, text in {"membership": membership, **CONTAINERS[membership]}.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    monkeypatch.setattr(cgroups, "ROOT", tmp_path)
    monkeypatch.setattr(cgroups, "MEMBERSHIP", tmp_path / "membership")
    now = [0.0]
    fake_time = SimpleNamespace(monotonic=lambda: now[0], thread_time=time.thread_time, process_time=time.process_time)
    monkeypatch.setattr("unilog.capture.gauges.time", fake_time)

    def use_one_second_in_ten():
        now[0] += 10
        for path in tmp_path.rglob("cpu.stat"):
            path.write_text("usage_usec 1000000")
        for path in tmp_path.rglob("cpuacct.usage"):
            path.write_text("1000000000")

    values = read_twice(use_one_second_in_ten)
    assert (values["system_memory_usage_megabytes"], values["system_memory_usage_percentage"]) == (100, 25)
    assert values["cpu_utilization_percentage"] == 20


class NVMLError(Exception):
    pass


def nvml(processes):
    """A stand-in for nvidia-ml-py with three GPUs, of which the last does not tell its power."""

    def power(index):
        if index == 2:
            raise NVMLError
        return 250_000

    return SimpleNamespace(
        NVMLError=NVMLError, nvmlInit=lambda: None, nvmlShutdown=lambda: None, nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=int, nvmlDeviceGetUUID=lambda index: f"GPU-{index}abc",
        nvmlDeviceGetName=lambda index: "Model", nvmlSystemGetDriverVersion=lambda: "1.0",
        nvmlDeviceGetUtilizationRates=lambda index: SimpleNamespace(gpu=10 * index),
        nvmlDeviceGetMemoryInfo=lambda index: SimpleNamespace(used=2e9, total=8e9), nvmlDeviceGetPowerUsage=power,
        nvmlDeviceGetComputeRunningProcesses=lambda index: [SimpleNamespace(pid=processes.get(index, -1))],
    )  # fmt: skip


@pytest.mark.parametrize(
    ("visible", "processes", "torch_uses", "wanted"),
    [
        (None, {}, None, [0, 1, 2]),
        ("", {}, None, []),
        ("2, GPU-0a,-1,1", {}, None, [0, 2]),
        (None, {1: 7}, None, [1]),
        (None, {}, "2abc", [2]),
    ],
)
def test_only_the_jobs_own_gpus_are_read(visible, processes, torch_uses, wanted, monkeypatch):
    monkeypatch.setitem(sys.modules, "pynvml", nvml(processes))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    cuda = SimpleNamespace(
        is_initialized=lambda: bool(torch_uses), device_count=lambda: 2, memory_reserved=lambda number: number,
        get_device_properties=lambda number: SimpleNamespace(uuid=["0abc", torch_uses][number]),
    )  # fmt: skip
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    with Gpus.opened() as gpus:
        values = gpus.read({7})
    expected = {}
    for index in wanted:
        expected |= {f"gpu_{index}_utilization_percentage": 10 * index, f"gpu_{index}_memory_usage_percentage": 25}
        expected |= {f"gpu_{index}_memory_usage_megabytes": 2000}
        expected |= {f"gpu_{index}_power_usage_watts": 250} if index < 2 else {}
    assert values == expected


def described(monkeypatch, visible, **calls):
    monkeypatch.setitem(sys.modules, "pynvml", SimpleNamespace(**vars(nvml({})) | calls))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    return json.loads(json.dumps(environment.hardware()))["gpus"]


def test_hardware_is_described_with_bindings_that_give_bytes_and_without_sysconf(monkeypatch):
    monkeypatch.delattr(os, "sysconf")
    old = {"nvmlDeviceGetUUID": lambda index: b"GPU-%dabc" % index, "nvmlDeviceGetName": lambda index: b"Model"}
    gpus = described(monkeypatch, "GPU-1a", nvmlSystemGetDriverVersion=lambda: b"1.0", **old)
    assert gpus == [{"index": 1, "name": "Model", "driver": "1.0", "memory": 8e9}]
    assert environment.hardware()["memory"] > 2**20


def test_unlike_cards_are_named_only_where_cudas_numbers_for_them_are_known(monkeypatch):
    def names(visible):
        gpus = described(monkeypatch, visible, nvmlDeviceGetName=["Small", "Large", "Tiny"].__getitem__)
        return [gpu["name"] + "?" * ("certain" in gpu) for gpu in gpus]

    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)
    assert (names("0"), names("GPU-1abc")) == (["Small?", "Large?", "Tiny?"], ["Large"])
    large = SimpleNamespace(uuid="1abc")
    cuda = SimpleNamespace(is_initialized=lambda: True, device_count=lambda: 1, get_device_properties=lambda _: large)
    monkeypatch.setitem(sys.modules, "torch.cuda", cuda)
    assert names("0") == ["Large"]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert names("0") == ["Small"]


@pytest.mark.parametrize(("visible", "number"), [("MIG-2", 2), ("1", 1), ("GPU-1abc", 1)])
def test_a_mig_instance_gives_its_own_memory(visible, number, monkeypatch):
    def refuse(*_):
        raise NVMLError

    described(
        monkeypatch, visible, nvmlDeviceGetUtilizationRates=refuse, nvmlDeviceGetPowerUsage=refuse,
        nvmlDeviceGetMaxMigDeviceCount=lambda card: 3,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda card, n: f"MIG-{n}" if card == 1 and n else refuse(),
        nvmlDeviceGetUUID=lambda one: one if isinstance(one, str) else f"GPU-{one}abc",
        nvmlDeviceGetMemoryInfo=lambda one: SimpleNamespace(used=int(one[4:]) * 1e9, total=4e9),
    )  # fmt: skip
    with Gpus.opened() as gpus:
        name = f"gpu_1_mig_{number}_memory_usage"
        assert gpus.read({7}) == {f"{name}_megabytes": 1000 * number, f"{name}_percentage": 25 * number}


def test_traffic_through_stacked_devices_counts_once(monkeypatch, tmp_path):
    seconds = [0]

    def counters(names):
        fields = dict.fromkeys(("read_bytes", "write_bytes", "bytes_recv", "bytes_sent"), 1e6 * seconds[0])
        return dict.fromkeys(names.split(), SimpleNamespace(**fields))

    (tmp_path / "uplink/lower_eth0").mkdir(parents=True)
    disks = "sda sda1 nvme0n1 nvme0n1p1 nvme0n10 dm-0 md127 md127p1 loop0"
    monkeypatch.setattr(psutil, "disk_io_counters", lambda perdisk: counters(disks))
    monkeypatch.setattr(psutil, "net_io_counters", lambda pernic: counters("lo eth0 eth1 bond0 uplink eth0.7 veth1a"))
    monkeypatch.setattr(gauges, "NETWORK", tmp_path)
    monkeypatch.setattr(gauges, "time", SimpleNamespace(**vars(time) | {"monotonic": lambda: seconds[0]}))
    values = read_twice(lambda: seconds.insert(0, 1))
    assert (values["disk_write_megabytes_per_second"], values["network_receive_megabytes_per_second"]) == (3, 2)


def test_each_host_reports_once_for_all_its_ranks():
    hosts = Hosts("a")

    def add(rank, time):
        values = {"cpu": 50, "process_memory": 1, f"gpu_{rank % 2}": rank}
        return hosts.add(Sample(0, 0, time, values, "aabb"[rank], 10, rank))

    assert add(1, 10) == {} and add(3, 10) != {} and add(2, 11) == {}
    assert add(0, 11) == {"system/cpu": 50, "system/process_memory": 2, "system/gpu_0": 0, "system/gpu_1": 1}
    assert add(3, 20) == {"system/b/cpu": 50, "system/b/process_memory": 2, "system/b/gpu_0": 2, "system/b/gpu_1": 3}
    assert add(2, 60)["system/b/process_memory"] == 1  # rank 3 is gone


# Stalls


def wait_for_the_loader(condition):
    until(condition)


def test_a_stall_alerts_once_and_saves_where_the_job_stands(warnings):
    heard = []
    with unilog.start(stall=0.3, on_alert=heard.append) as run:
        run.log({"loss": 1.0})
        wait_for_the_loader(lambda: heard)
        time.sleep(1)
        run.log({"loss": 1.0})
    history = unilog.read(run.dir)
    ((step, stacks),) = history.media("stacks")
    assert step == 1 and "in wait_for_the_loader" in stacks.data.decode() and "unilog-" not in stacks.data.decode()
    assert [value.text for _, value in history.media("alerts")] == heard == warnings()
    assert "after step 1. The main thread is in until" in heard[0] and history.status == "finished"


def test_a_device_that_hangs_holds_back_no_alert_and_no_sample(often, deferred, monkeypatch):
    import torch

    heard = []
    with unilog.start(stall=0.3, on_alert=heard.append) as run, monkeypatch.context() as patch:
        patch.setattr("unilog.recording.snapshot.is_ready", lambda values: False)
        run.log({"loss": torch.ones(())})
        until(lambda: heard)
        sampled(run, 1)
        assert unilog.read(run.dir).step == 0


def test_evaluating_saving_and_resting_are_no_stall():
    import lightning

    def save_checkpoint():
        time.sleep(1)

    class Slow(known.lightning_module(lightning.LightningModule)):
        def on_validation_epoch_end(self):
            time.sleep(1)

        def on_train_epoch_end(self):
            save_checkpoint()

    trainer = lightning.Trainer(max_epochs=1, **{**known.QUIET, "num_sanity_val_steps": 0})
    with unilog.attach(trainer, stall=0.3) as run:
        trainer.fit(Slow(), known.loader(known.TRAIN), known.loader(known.VAL))
        time.sleep(1)
    history = unilog.read(run.dir)
    stacks = [value.data.decode() for _, value in history.media("stacks")] if "stacks" in history.names else []
    assert not [text for text in stacks if "time.sleep(1)" in text]  # a busy machine may stall elsewhere


def test_an_evaluation_that_stands_still_for_long_is_a_stall(monkeypatch):
    monkeypatch.setattr(stalls, "WHILE_BUSY", 0.6)
    alerted = threading.Event()
    with unilog.start(stall=0.2, on_alert=lambda text: alerted.set()) as run, run.evaluation():
        assert alerted.wait(60)


def test_the_usual_limit_follows_slow_steps_and_ignores_a_suspension():
    pace = stalls.Pace(None, now=0)
    assert pace.limit == 600
    for step, now in enumerate((1_000, 1_100, 1_200, 5_000), 1):
        pace.tick(now, step, active=True)
    assert pace.limit == 2_000
    pace.tick(50_000, 4, active=False)
    assert pace.quiet < 10
