"""Skipped without a CUDA device. The other files run the same deferred path on the CPU."""

import numpy as np
import pytest
import torch

import unilog

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture
def no_sync():
    """Makes any operation that waits for the device raise, on every thread."""
    yield lambda on=True: torch.cuda.set_sync_debug_mode("error" if on else "default")
    torch.cuda.set_sync_debug_mode("default")


def test_log_never_waits_for_the_device(no_sync, warnings):
    x, data = torch.zeros((), device="cuda"), torch.rand(3, 8, 8, device="cuda")
    no_sync()
    with unilog.start() as run:
        for _ in range(100):
            x += 1
            values = {"x": x, "half": x.bfloat16()[None], "count": x.long(), "h": unilog.Histogram(data)}
            run.log({**values, "image": unilog.Image(data)}, weight=x)
    history = unilog.read(run.dir)
    for name in ("x", "half", "count"):
        assert history.scalars(name) == [(step, step) for step in range(1, 101)]
    assert len(history.media("h")) == len(history.media("image")) == 100 and warnings() == []


def test_log_returns_while_the_device_is_still_busy():
    with unilog.start([]) as run:
        x = torch.ones((), device="cuda")
        for busy in (1, 4 * 10**9):  # the first round loads the kernels
            torch.cuda._sleep(busy)
            run.log({"x": x, "y": x + 1, "h": unilog.Histogram(x.expand(100) * 2)})
            if busy == 1:
                run.flush()
        assert not torch.cuda.current_stream().query()
    assert unilog.read(run.dir).scalars("y") == [(1, 2), (2, 2)]


def test_a_calls_tensors_take_one_kernel(monkeypatch):
    values = {f"x{number}": torch.rand((), device="cuda") for number in range(10)}
    with unilog.start([]) as run:
        profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
        with monkeypatch.context() as patch, profiler as profile:
            patch.setattr(
                "unilog.recording.snapshot.is_ready", lambda values: False
            )  # the transfer is not to be counted
            run.log(values)
            torch.cuda.synchronize()
    assert len([event for event in profile.events() if event.device_type.name == "CUDA"]) == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64, torch.int32])
def test_histograms_equal_numpys_and_make_no_full_size_copy(dtype):
    values = (torch.randn(100_000_000, device="cuda") * 100).to(dtype)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    histogram = unilog.Histogram(values)
    assert torch.cuda.max_memory_allocated() - before < values.nbytes
    assert list(histogram.counts) == np.histogram(values.double().cpu().numpy(), histogram.edges)[0].tolist()


@pytest.mark.parametrize("fused", [False, True])
def test_watching_under_amp_adds_no_sync_and_unscales(fused, no_sync, warnings):
    model, scaler = torch.nn.Linear(1, 1, bias=False).cuda(), torch.amp.GradScaler(init_scale=256)
    optimizer, x = torch.optim.AdamW(model.parameters(), fused=fused), torch.full((1,), 3.0, device="cuda")
    with unilog.attach(model, [], optimizer=optimizer, watch={"what": "all", "every": 1}) as run:
        no_sync(fused)  # without a fused optimizer, the scaler itself waits
        with torch.autocast("cuda"):
            loss = model(x).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        run.log({"loss": loss})
    assert unilog.read(run.dir).scalars("gradients/global_norm") == [(1, 3)] and warnings() == []


def test_capturing_a_cuda_graph_is_not_disturbed():
    x, graph = torch.zeros((), device="cuda"), torch.cuda.CUDAGraph()
    with unilog.start([]) as run:
        for _ in range(5):
            run.log({"x": x})
        with torch.cuda.graph(graph):
            x += 1
            run.state_dict()
        graph.replay()
        run.log({"x": x})
    assert unilog.read(run.dir).scalars("x")[4:] == [(5, 0), (6, 1)]


def test_values_of_a_side_stream_are_read_only_once_computed():
    with unilog.start([]) as run, torch.cuda.stream(torch.cuda.Stream()):
        x = torch.zeros((), device="cuda")
        torch.cuda._sleep(10**9)
        run.log({"x": x + 7})
    assert unilog.read(run.dir).scalars("x") == [(1, 7)]


def test_jax_arrays_are_not_fetched_on_the_training_thread(monkeypatch, warnings):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX has no GPU")
    slow = jax.jit(lambda x: jax.lax.fori_loop(0, 300, lambda _, y: jax.numpy.tanh(y @ y), x).mean())
    x = jax.numpy.ones((8192, 8192))
    with unilog.start([]) as run:
        run.log({"x": slow(x), "h": unilog.Histogram(x[0])})
        run.flush()
        row = x[0]
        run.log({"x": (result := slow(x)), "h": unilog.Histogram(row)})
        assert not result.is_ready()
    assert unilog.read(run.dir).scalars("x") == [(1, 1), (2, 1)] and warnings() == []
