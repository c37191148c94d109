"""Devices and sharding, as far as a machine without an accelerator can show them."""

import contextlib
import socket
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support.processes import started

import unilog
from unilog.journal.calls import TRAIN, Call, Derived, Group, PendingValues
from unilog.loggables import device
from unilog.recording.collector import Deriver
from unilog.util.notices import Notices


@pytest.fixture
def readers(monkeypatch):
    """The threads on which values were read from a device."""
    threads = []
    to_numpy = device.to_numpy
    monkeypatch.setattr(device, "to_numpy", lambda value: threads.append(threading.current_thread()) or to_numpy(value))
    return threads


@pytest.fixture(scope="session")
def lazy():
    """Torch's own tracing device, on which XLA's is built."""
    import torch._lazy.ts_backend

    torch._lazy.ts_backend.init()
    return torch._lazy


def test_a_tracing_device_is_read_when_its_step_ends_and_never_by_the_collector(lazy, readers):
    x = torch.zeros((), device="lazy")
    with unilog.start([]) as run:
        for step in range(3):
            x += 1
            run.log({"x": x, "y": 2 * x})
            assert len(readers) == step
            lazy.mark_step()
            assert len(readers) == step + 1
        run.log({"x": x + 1})  # no step ends after this
    assert unilog.read(run.dir).scalars("x") == [(1, 1), (2, 2), (3, 3), (4, 4)]
    assert set(readers) == {threading.current_thread()}


def test_any_other_device_is_read_during_the_call(lazy, readers, monkeypatch):
    monkeypatch.setattr(device, "_TRACING_DEVICES", {})  # which leaves it as unknown as MPS
    x = torch.ones((), device="lazy")
    with unilog.start([]) as run:
        run.log({"x": x, "y": x + 1, "table": unilog.Table(x.expand(1, 2))})
        assert readers == [threading.current_thread()] * 2
    history = unilog.read(run.dir)
    assert history.scalars("y") == [(1, 2)] and history.media("table")[0][1].rows == ((1, 1),)
    assert len(readers) == 2


def test_a_tensor_that_cannot_be_read_takes_no_other_value_along(warnings):
    with unilog.start([]) as run:
        run.log({"empty": torch.ones((), device="meta"), "loss": 1})
    assert unilog.read(run.dir).names == ["train/loss"]
    assert "'empty'" in warnings()[0]


def test_a_cuda_transfer_selects_its_gpu_first_and_lands_on_the_host(monkeypatch):
    calls = []
    gpu = torch.device("cuda:3")
    empty = torch.empty

    def enter(what):
        calls.append(what)
        return contextlib.nullcontext()

    stream = SimpleNamespace(record_event=lambda: SimpleNamespace(query=lambda: True))
    monkeypatch.setattr(torch.cuda, "device", enter)
    monkeypatch.setattr(torch.cuda, "stream", enter)
    monkeypatch.setattr(device, "_side_stream", lambda _: stream)
    monkeypatch.setattr(torch, "empty", lambda *shape, pin_memory, **options: empty(*shape, **options))
    values = torch.ones(2)
    with torch.device("meta"):  # a default device other than the host
        host = device._transfer([SimpleNamespace(device=gpu, reshape=values.reshape)])
    assert calls == [gpu, stream] and host.tolist() == [1, 1]


def test_histograms_do_without_histc_where_deterministic_mode_refuses_it(deferred, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.7.1+cu126"))
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    monkeypatch.delattr(torch, "histc")
    values = np.random.default_rng(0).normal(size=1_000)
    histogram = unilog.Histogram(torch.tensor([*values, np.nan]))
    assert list(histogram.counts) == np.histogram(values, histogram.edges)[0].tolist()


@pytest.fixture
def mesh():
    """Rank 0 of two, whose collectives do nothing."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    yield init_device_mesh("cpu", (2,))
    torch.distributed.destroy_process_group()


def test_a_dtensor_is_read_only_where_this_rank_holds_its_value(mesh):
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    def placed(values, placement):
        return DTensor.from_local(torch.tensor(values), mesh, [placement])

    assert unilog.Scalar(placed(3.0, Replicate())).value == 3
    assert sum(unilog.Histogram(placed([1.0, 2.0], Shard(0))).counts) == 2
    with pytest.raises(ValueError, match=r"Partial DTensor.*full_tensor"):
        unilog.Scalar(placed(3.0, Partial()))
    with pytest.raises(ValueError, match=r"sharded.*full_tensor"):
        unilog.Scalar(placed([3.0], Shard(0)))
    with pytest.raises(ValueError, match="sharded"):
        unilog.Image(placed([[0.0, 1.0]], Shard(0))).to_pil()


JAX_PROCESS = """
import sys, jax, numpy as np, unilog
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from unilog.loggables import device, simple

rank, address = int(sys.argv[1]), sys.argv[2]
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate")
mesh = Mesh(np.array(jax.devices()), ["data"])

def spanning(values, *axes):
    return jax.make_array_from_callback(values.shape, NamedSharding(mesh, PartitionSpec(*axes)), values.__getitem__)

replicated, sharded = spanning(np.array(2.5)), spanning(np.arange(8.0), "data")
assert not replicated.is_fully_addressable
if rank == 0:  # alone, so whatever needed the other process would hang
    assert device.stack([simple.single(replicated)]).get().tolist() == [2.5]
    histogram = unilog.Histogram(sharded)
    assert (sum(histogram.counts), histogram.min, histogram.max) == (4, 0, 3)
    try:
        unilog.Audio(sharded, 8).data
    except ValueError as error:
        print(error)
"""


def test_a_jax_array_that_spans_processes_is_read_without_the_others():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = f"127.0.0.1:{listener.getsockname()[1]}"
    with started("-c", JAX_PROCESS, 0, address) as first, started("-c", JAX_PROCESS, 1, address):
        output, errors = first.communicate(timeout=200)
    assert first.returncode == 0, errors
    assert "sharded over several processes" in output


def test_derived_steps_are_timed_by_the_device_and_not_by_the_loop_that_ran_ahead():
    def step(number, busy_until):
        pending = PendingValues(derive=lambda numbers: Derived([Group({"loss": numbers["x"] * 2}, TRAIN, 4)], 4))
        pending.busy_until = busy_until
        queued = Call(number, number, 0, 100.0, TRAIN, 1, {"x": number}, pending)
        return [queued, Call(number, number, 0, 100.0, TRAIN, 1, {}, samples=0)]

    calls = Deriver(Notices()).derive([*step(1, 0.0), *step(2, 105.0), *step(3, 0.0)])
    assert [(call.numbers["loss"], call.weight) for call in calls[::2]] == [(2, 4), (4, 4), (6, 4)]
    assert [(call.time, call.samples) for call in calls[1::2]] == [(100, 4), (105, 4), (105, 4)]


@pytest.mark.parametrize(("hip", "library", "prefix"), [(None, "libcuda", "cu"), ("6.2", "libtorch_hip", "hip")])
def test_the_collector_gets_a_stream_of_its_own_and_is_exempt_from_captures(hip, library, prefix, monkeypatch):
    calls = []

    class Driver:
        def __init__(self, path):
            assert library in path

        def __getattr__(self, name):
            def call(reference, *flags):
                calls.append((name, reference._obj.value, *flags))
                reference._obj.value = 77
                return 0

            return call

    monkeypatch.setattr(device.ctypes, "CDLL", Driver)
    monkeypatch.setattr(device, "_this_thread", threading.local())
    monkeypatch.setattr(torch.version, "hip", hip)
    monkeypatch.setattr(torch.cuda, "ExternalStream", lambda *given: given)
    device._allow_cuda_calls_during_capture()
    assert device._side_stream.__wrapped__("cuda:1") == (77, "cuda:1")
    creation = "hipStreamCreateWithFlags" if hip else "cuStreamCreate"
    assert calls == [(f"{prefix}ThreadExchangeStreamCaptureMode", 2), (creation, None, 1)]


def test_a_histogram_on_a_device_needs_no_cummax(monkeypatch):
    """Apple's MPS lacks it before torch 2.8."""
    monkeypatch.setattr(device, "HOST_DEVICES", frozenset())
    monkeypatch.setattr(torch.Tensor, "cummax", None)
    assert unilog.Histogram(torch.arange(10.0), bins=5).counts == (2,) * 5
