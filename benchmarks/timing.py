"""What the benchmarks share: child processes, interleaved rounds and rows of the table."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

ENVIRONMENT = {
    "MLFLOW_DISABLE_TELEMETRY": "true", "WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true",
    "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GRADIO_ANALYTICS_ENABLED": "False", "RERUN_ANALYTICS": "0",
    "WANDB_X_DISABLE_STATS": "true", "WANDB_X_DISABLE_META": "true", "WANDB_X_DISABLE_MACHINE_INFO": "true",
    "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "KERAS_BACKEND": "torch",
}  # fmt: skip
TEN = {f"metric{number}": 0.1234567 * (number + 1) for number in range(10)}


class Row(NamedTuple):
    measure: str
    result: str
    target: str = ""
    met: bool | None = None


def child(function, *arguments):
    """Call `function` in a fresh process and folder, so that no contender's threads or imports reach another."""
    module = os.path.splitext(os.path.basename(function.__code__.co_filename))[0]
    code = f"import json, {module}; print('RESULT', json.dumps({module}.{function.__name__}(*{arguments!r})))"
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, **ENVIRONMENT, "PYTHONPATH": os.pathsep.join(sys.path), "TRACKIO_DIR": folder}
        done = subprocess.run([sys.executable, "-c", code], cwd=folder, env=environment, capture_output=True, text=True)
    if "RESULT " not in done.stdout:
        raise RuntimeError(done.stderr)
    return json.loads(done.stdout.split("RESULT ")[1].splitlines()[0])


def seconds(function, clock=time.perf_counter):
    began = clock()
    function()
    return clock() - began


def interleaved(contenders, rounds):
    """Each contender's results, from rounds in which all take turns, in alternating order."""
    results = {name: [] for name in contenders}
    for number in range(rounds):
        for name in list(contenders)[:: -1 if number % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def medians(results):
    return {name: statistics.median(values) for name, values in results.items()}


def slowdown(results, name, baseline):
    """The median of the rounds' own ratios, so that drift in the machine's speed cancels."""
    return statistics.median(one / other for one, other in zip(results[name], results[baseline], strict=True)) - 1
