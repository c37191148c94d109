"""Runs a script that starts Ray. By default Ray asks addresses outside the machine, so it gets only loopback."""

import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path

_OPENING = """
import ray
ray.init(num_cpus=4, include_dashboard=False, object_store_memory=100_000_000, _temp_dir={temporary!r})
"""


def can_isolate():
    return subprocess.run("unshare -n -m ip link set lo up", shell=True, capture_output=True).returncode == 0


def run_with_ray(code, folder=".", timeout=280):
    """The script also has mounts of its own."""
    home = Path(folder, "home").absolute()
    home.mkdir(exist_ok=True)
    (home / "ray_bootstrap_config.yaml").write_text("max_workers: 0\nprovider:\n  type: local\n")
    environment = {
        **os.environ, "HOME": str(home), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0",
        "TPU_NAME": "none", "TPU_WORKER_ID": "0", "RAY_raylet_start_wait_time_s": "120", "RAY_DEDUP_LOGS": "0",
    }  # fmt: skip
    with tempfile.TemporaryDirectory(
        prefix="ray", ignore_cleanup_errors=True
    ) as temporary:  # sockets need a short path
        Path(folder, "job.py").write_text(_OPENING.format(temporary=temporary) + textwrap.dedent(code))
        command = ["unshare", "-n", "-m", "sh", "-c", 'ip link set lo up && exec "$0" job.py', sys.executable]
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=timeout)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-6000:]
    return done
