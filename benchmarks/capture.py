"""What a run records unasked: the sampler's CPU time, and the cost of a print."""

import os
import subprocess
import sys
import time
from pathlib import Path

from timing import Row, child

SAMPLES, PRINTS, WORKERS = 200, 100_000, 8


def sampler():
    """Seconds of CPU for each sample, with some child processes in place of a loader's workers."""
    from unilog.capture.gauges import Gauges
    from unilog.capture.gpus import Gpus

    workers = [subprocess.Popen([sys.executable, "-S", "-c", "input()"], stdin=subprocess.PIPE) for _ in range(WORKERS)]
    with Gpus.opened() as gpus:
        gauges = Gauges(Path.cwd(), gpus)
        began = time.thread_time()
        for _ in range(SAMPLES):
            gauges.read()
        spent = time.thread_time() - began
    for worker in workers:
        worker.communicate(b"\n")
    return spent / SAMPLES


def printing():
    """Seconds of the printing thread's CPU that capturing adds to each print."""
    import unilog

    def spent(capture):
        with unilog.start([], capture=capture):
            began = time.thread_time()
            for number in range(PRINTS):
                print(f"step {number} loss 0.1234")
            return time.thread_time() - began

    with open(os.devnull, "w") as sys.stdout:
        added = spent(["output"]) - spent([])
    sys.stdout = sys.__stdout__
    return added / PRINTS


def rows():
    seconds = child(sampler)
    share = seconds / 10
    result = f"{seconds * 1e3:.1f} ms, or {share:.3%} of a core"
    yield Row(f"A sample of the system, with {WORKERS} workers and no GPU", result, "< 0.2%", share < 0.002)
    yield Row("Capturing one `print`", f"{child(printing) * 1e6:.1f} µs")
