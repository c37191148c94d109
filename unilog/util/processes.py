"""What it takes to start another program: where it may import from, and how a user types its command."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

LAUNCHER = "UNILOG_LAUNCHER"
"""The variable by which ``unilog run`` is known to its command. It names the launcher's folder."""


def working_folder() -> str | None:
    """None if it has been deleted."""
    try:
        return os.getcwd()
    except OSError:
        return None


def import_path(needed: str = "unilog") -> list[str]:
    """`sys.path` without the working folder, which may hold anybody's files, unless unilog or `needed` is there."""
    here = os.path.realpath(working_folder() or os.sep)
    modules = (sys.modules.get(name.partition(".")[0]) for name in ("unilog", needed))
    places = [place for one in modules for place in getattr(one, "__path__", [getattr(one, "__file__", None)]) if place]
    is_needed = any(os.path.realpath(os.path.dirname(place)) == here for place in places)
    entries = (os.path.join(here, entry) for entry in map(str, sys.path))
    return [os.path.normpath(entry) for entry in entries if is_needed or os.path.realpath(entry) != here]


def command_line(*words: object, **variables: object) -> str:
    """The command of these `words`, with these environment `variables`, as it is typed into this system's shell."""
    if sys.platform == "win32":
        line = subprocess.list2cmdline(map(str, words))
        settings = "".join(f"set {name}={value}&& " for name, value in variables.items())
        return f'cmd /c "{settings}{line}"' if variables else line  # which PowerShell takes too
    settings = "".join(f"{name}={shlex.quote(str(value))} " for name, value in variables.items())
    return settings + shlex.join(map(str, words))


def launch_folder() -> Path:
    """Where the program was started. Hydra and Ray enter a folder of its own for each job."""
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra is not None and hydra.initialized():
        return Path(hydra.get().runtime.cwd)
    return Path(os.environ.get("TUNE_ORIG_WORKING_DIR") or _folder_of_rays_driver() or Path.cwd())


def _folder_of_rays_driver() -> str | None:
    """Ray gives its workers that folder only as a place to import from, and has no public name for it."""
    worker: Any = getattr(sys.modules.get("ray._private.worker"), "global_worker", None)
    with suppress(AttributeError):
        if worker.mode == sys.modules["ray"].WORKER_MODE:
            return next(filter(os.path.isdir, worker.core_worker.get_job_config().py_driver_sys_path[-1:]), None)
    return None
