"""Runs in a bucket: moto's S3 server on loopback, behind a proxy that counts requests and delays each by 20 ms."""

import itertools
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import loops
from reading import command
from support.buckets import Bucket, run_s3_server
from timing import TEN, Row, child, seconds

DELAY, STEADY, RUNS = 0.02, 45, 1_000
_disks = itertools.count()


def move():
    os.environ["UNILOG_LOCAL_DIR"] = os.path.abspath(f"disk{next(_disks)}")


def counted(bucket, work):
    bucket.requests.clear()
    return seconds(work), len(bucket.requests)


def uploading():
    """The CPU time of the threads that only a bucket brings."""
    threads = [one for one in threading.enumerate() if one.name.startswith(("unilog-mirror", "fsspec", "asyncio"))]
    return sum(time.clock_gettime(time.pthread_getcpuclockid(thread.ident)) for thread in threads)


def measure():
    import unilog

    found = {}
    with run_s3_server() as port, Bucket(port) as bucket:
        os.environ.update(bucket.environment)
        bucket.delay = DELAY
        move()
        options = {"dir": bucket.root, "project": "p", "id": "steady", "capture": ()}
        with unilog.start([], **options) as run:
            run.flush()
            bucket.requests.clear()
            before, end = uploading(), time.monotonic() + STEADY
            while time.monotonic() < end:
                run.log(TEN)
                time.sleep(0.001)
            found["steady"] = run.step / STEADY, len(bucket.asked("PUT")), len(bucket.requests)
            found["share"] = (uploading() - before) / STEADY
        found["parts"] = len(bucket.names("/parts/"))
        move()
        found["read"] = counted(bucket, lambda: unilog.read(f"{bucket.root}/p/steady").array("metric0"))
        move()
        found["resume"] = counted(bucket, lambda: unilog.start([], **options).close())

        with unilog.start([], dir=bucket.root, project="many", id="0", capture=()) as run:
            run.log(TEN)
        files = {name: bucket.files.cat_file(name) for name in bucket.names("/many/0/")}
        copies = {name.replace("/0/", f"/{one}/"): data for one in range(1, RUNS) for name, data in files.items()}
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(bucket.files.pipe_file, copies, copies.values()))
        move()
        found["ls"] = counted(bucket, lambda: command("ls", f"{bucket.root}/many"))
        found["slowdown"] = [child(loops.plain, folder, []) for folder in (bucket.root, "runs")]
    return found


def rows():
    found = child(measure)
    rate, uploads, requests = found["steady"]
    yield Row(
        f"Requests in 10 s from a run in a bucket, at {rate:.0f} steps a second",
        f"Uploads: {uploads * 10 / STEADY:.1f}. In all: {requests * 10 / STEADY:.1f}",
        "about 1 upload",
        uploads * 10 / STEADY <= 1.5,
    )
    results = {name: "{:.1f} s and {:,} requests".format(*found[name]) for name in ("read", "resume", "ls")}
    yield Row(f"First read of its {found['parts']} parts, on an empty disk", results["read"])
    yield Row("Resuming and closing it, on an empty disk", results["resume"])
    yield Row(f"`unilog ls` on {RUNS:,} runs in a bucket", results["ls"], "seconds", found["ls"][0] <= 20)
    remote, local = (one["unilog"] for one in found["slowdown"])
    yield Row(
        "Slowdown of a plain loop's own thread, with no backend",
        f"{remote:.1%} in a bucket, {local:.1%} on a disk. The uploads take {found['share']:.2%} of a core",
        "the same",
        remote <= local + 0.01,
    )
