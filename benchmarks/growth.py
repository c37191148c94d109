"""How CPU time grows with a run's size. Each job is logged to CSV, closed and read."""

import time

from timing import Row, child, interleaved, medians, seconds


def steps(unilog, count, series=10):
    values = {f"metric{number}": 0.1234567 * number for number in range(series)}
    with unilog.start(id="job") as run:
        for _ in range(count):
            run.log(values)


def series(unilog, count):
    steps(unilog, 2_000, count)


def best_series(unilog, count):
    with unilog.start(id="job", best={f"val/f1/{number}": "max" for number in range(count)}) as run:
        for step in range(20):
            run.log({"loss": 1.0})
            run.log({f"f1/{number}": step / 20 for number in range(count)}, phase="val")


def rewinds(unilog, count):
    with unilog.start(id="job") as run:
        for _ in range(count):
            for _ in range(50):
                run.log({"loss": 1.0})
            state = run.state_dict()
            run.log({"loss": 9.0})
            run.load_state_dict(state)


def hparams(unilog, count):
    with unilog.start(id="job") as run:
        for number in range(count):
            run.log_hparams({f"setting{number}": number})


def resumes(unilog, count):
    for _ in range(count):
        steps(unilog, 200)


JOBS = {
    "steps": ("Steps", 20_000),
    "series": ("Series", 100),
    "best_series": ("Series under `best=`", 100),
    "rewinds": ("Rewinds of one run", 30),
    "hparams": ("Calls of `log_hparams`", 200),
    "resumes": ("Resumes", 10),
}


def measure(job, count):
    import unilog

    def whole():
        globals()[job](unilog, count)
        history = unilog.read("job")
        for name in history.contents.curves():
            history.array(name)

    with unilog.start() as warm_up:
        warm_up.log({"loss": 1.0})
    unilog.read(warm_up.dir).scalars("loss")
    return seconds(whole, time.process_time)


def rows():
    for job, (label, count) in JOBS.items():
        sizes = {size: lambda job=job, size=size: child(measure, job, size) for size in (count, 10 * count)}
        small, large = medians(interleaved(sizes, 3)).values()
        result = f"{small:.2f} s to {large:.2f} s: {large / small:.1f} times"
        yield Row(f"{label}, {count:,} to {10 * count:,}", result, "12 times", large / small <= 12)
