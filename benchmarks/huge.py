"""A run of 100 million values, beside one of a tenth of its steps. Each part has its own process and peak memory."""

import resource
import tempfile

from timing import Row, child, seconds
from wide import NAMES, size_of, steps


def log_many(folder, count):
    import unilog

    with unilog.start([], dir=folder, project="p", id="huge", capture=()) as run:
        for values in steps(count):
            run.log(values)


def read_one(folder, count):
    import unilog

    assert len(unilog.read(f"{folder}/p/huge").array(NAMES[7])[0]) == count


def report(folder, count):
    from unilog.cli import app

    app(["report", f"{folder}/p/huge", "-o", f"{folder}/report.html"], standalone_mode=False)


def measured(name, folder, count):
    took = seconds(lambda: globals()[name](folder, count))
    return took, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3


def rows():
    parts = {"log_many": "Log", "read_one": "First read of", "report": "Report"}
    found = {}
    for count in (50_000, 500_000):
        with tempfile.TemporaryDirectory() as folder:
            found[count] = {name: child(measured, name, folder, count) for name in parts}
            size = size_of(f"{folder}/p")
    for name, verb in parts.items():
        (_, small), (took, large) = (one[name] for one in found.values())
        result = f"{took:.0f} s, in {large:.0f} MB of memory; a tenth of the steps takes {small:.0f} MB"
        yield Row(f"{verb} a run of 100 million values", result, "flat memory", large <= 1.5 * small)
    yield Row("Its folder, with the cache", f"{size / 1e9:.2f} GB")
