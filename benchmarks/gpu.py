"""Step time on a CUDA device, beside a loop that logs nothing and one that calls ``.item()``."""

import time

from timing import Row, child, interleaved, medians, slowdown


def loop():
    import torch

    import unilog

    layers = [layer for _ in range(8) for layer in (torch.nn.Linear(2048, 2048), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers).cuda(), torch.randn(1024, 2048, device="cuda")
    optimizer, run = torch.optim.SGD(model.parameters(), 1e-4), unilog.start("csv")
    ways = {"none": len, "unilog": run.log, "item": lambda values: [value.item() for value in values.values()]}

    def train(log, steps=200):
        torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(steps):
            loss = (model(x) - 1).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            log({f"metric{number}": loss for number in range(10)})
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    results = interleaved({name: lambda log=log: train(log) for name, log in ways.items()}, 11)
    values, times, calls = torch.randn(25_000_000, device="cuda"), [], []
    for _ in range(11):
        began = time.perf_counter()
        histogram = unilog.Histogram(values)
        returned = time.perf_counter()
        torch.cuda.synchronize()
        times.append((returned - began, time.perf_counter() - began))
        assert sum(histogram.counts) == len(values)
    ten = {f"metric{number}": values[number] for number in range(10)}
    for _ in range(1_001):
        began = time.perf_counter()
        run.log(ten)
        calls.append(time.perf_counter() - began)
    slower = {name: slowdown(results, name, "none") for name in ways}
    return torch.cuda.get_device_name(), medians(results)["none"], slower, sorted(times)[5], sorted(calls)[500]


def rows():
    import torch

    if torch.cuda.is_available():
        device, step, slower, (returns, done), call = child(loop)
        result = f"{slower['unilog']:.1%}; with `.item()` {slower['item']:.1%}"
        yield Row(f"Slowdown on {device} ({step * 1e3:.1f} ms a step), ten tensors, CSV", result)
        yield Row("`run.log`, ten CUDA tensors", f"{call * 1e6:.0f} µs")
        yield Row(
            "Histogram of 25 million floats on the device",
            f"returns in {returns * 1e3:.1f} ms, done in {done * 1e3:.1f} ms",
        )
