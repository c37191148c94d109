"""The exchange between ranks, through a real TCPStore, with all ranks but one simulated in a second process."""

import multiprocessing
import os
import statistics
import threading
import time

from timing import TEN, Row, child

STEPS_A_SECOND, SECONDS = 10, 12


def others(port, size, rate, steps, ready):
    import torch.distributed as dist

    from unilog.distributed.launch import Group
    from unilog.distributed.messages import Wish
    from unilog.distributed.roles import Follower, find_leader
    from unilog.distributed.stores import connect
    from unilog.journal.calls import TRAIN, Barrier, Call, End
    from unilog.util.notices import Notices

    store, wish = connect(dist.TCPStore("127.0.0.1", port)), Wish(None, None)
    channels = {rank: find_leader(store, rank, wish, True) for rank in range(1, size)}
    followers = [
        Follower(channel, Group(rank, size, None), lambda: True, Notices()) for rank, channel in channels.items()
    ]
    ready.wait()
    began, done = time.monotonic(), 0
    while done < steps:
        time.sleep(0.2)
        reached = min(int((time.monotonic() - began) * rate), steps)
        calls = [Call(step, step, 0, 0.0, TRAIN, 1, TEN, None, 0) for step in range(done + 1, reached + 1)]
        done, ending = reached, [End(steps, 0, 0.0), Barrier(int)] * (reached == steps)
        for follower in followers:
            follower.write(calls + ending)


def job(size, rate, seconds):
    import torch.distributed as dist

    import unilog
    from unilog.distributed import launch

    store, context = dist.TCPStore("127.0.0.1", 0, is_master=True), multiprocessing.get_context("spawn")
    launch.current_group = lambda: launch.Group(0, size, store)
    run, ready, steps = unilog.start([]), context.Barrier(2), rate * seconds
    rest = context.Process(target=others, args=(store.port, size, rate, steps, ready))
    rest.start()
    ready.wait()
    clock = time.pthread_getcpuclockid(
        next(one.ident for one in threading.enumerate() if one.name == "unilog-collector")
    )
    began, merging, times, keys = time.monotonic(), time.clock_gettime(clock), [], []
    for step in range(1, steps + 1):
        while time.monotonic() < began + step / rate:
            os.sched_yield()
        before = time.perf_counter()
        run.log(TEN)
        times.append(time.perf_counter() - before)
        keys.append(store.num_keys())
    rest.join()
    run.state_dict()
    merging = time.clock_gettime(clock) - merging
    run.close()
    assert len(unilog.read(run.dir).scalars("metric0")) == steps
    halves = [max(keys[: steps // 2]), max(keys[steps // 2 :])]
    return {
        "call": statistics.median(times) * 1e6,
        "keys": halves,
        "share": merging / seconds,
        "limit": size * steps / merging,
    }


def rows():
    jobs = {size: child(job, size, STEPS_A_SECOND, SECONDS) for size in (2, 16, 256)}
    calls = [found["call"] for found in jobs.values()]
    yield Row(
        "`run.log` on rank 0 of 2, 16 and 256",
        ", ".join(f"{call:.0f}" for call in calls) + " µs",
        "no growth",
        calls[2] <= 1.5 * calls[0],
    )
    first, second = jobs[256]["keys"]
    yield Row(
        "Most keys in the Store, 256 ranks, first and second half", f"{first}, {second}", "flat", second <= first + 256
    )
    yield Row(f"Rank 0's merging, 256 ranks at {STEPS_A_SECOND} steps a second", f"{jobs[256]['share']:.1%} of a core")
    limit = child(job, 256, 200, 10)["limit"]
    yield Row(
        "Where that merging fills one core",
        f"{limit:,.0f} calls a second: {limit / 256:,.0f} steps a second on 256 ranks",
    )
