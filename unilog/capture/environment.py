"""The facts of `History.environment`. Of the environment's variables, only those named here are read."""

from __future__ import annotations

import os
import platform
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.capture import cgroups
from unilog.capture.gpus import Gpus

_JOB_VARIABLES = (
    "SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID", "TRAINING_JOB_NAME",
    "CLOUD_ML_JOB_ID", "AZUREML_RUN_ID", "JOB_ID",
)  # fmt: skip
_INSTALLED = re.compile(r"([^-]+)(?:-(\d[^-]*).*)?\.(?:dist|egg)-info")
_VERSION = re.compile(r"^Version: (\S+)", re.MULTILINE)
_CHOSEN_SEEDS = 2**32  # torch draws a larger one for itself


def packages() -> dict[str, str]:
    """By their normalised names. Folders' names are read, since parsing all metadata takes a hundred times as long."""
    found: dict[str, str] = {}
    for folder in list(sys.path):
        with suppress(OSError, TypeError):
            for match in filter(None, map(_INSTALLED.fullmatch, os.listdir(folder or "."))):
                version = match[2] or _declared_version(Path(folder, match[0]))
                found.setdefault(re.sub(r"[_.]+", "-", match[1]).lower(), version)
    return dict(sorted(found.items()))


def _declared_version(folder: Path) -> str:
    with suppress(OSError):
        if version := _VERSION.search((folder / "PKG-INFO").read_text(errors="replace")):
            return version[1]
    return ""


def hardware() -> dict[str, object]:
    """`cores` and `memory` are what the job may use."""
    cpu_limit = cgroups.cpu_limit()
    with Gpus.opened() as gpus:
        return {
            "host": socket.gethostname(),
            "os": f"{platform.system()} {platform.release()}",
            "cpu": _processor(),
            "cores": len(cgroups.allowed_cores()) if cpu_limit is None else cpu_limit.cores,
            "memory": _memory(),
            "gpus": gpus.describe() or _gpus_of_torch(),
        }


def _processor() -> str:
    with suppress(OSError), open("/proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            if line.startswith("model name"):
                return line.partition(":")[2].strip()
    return platform.machine()


def _memory() -> int | None:
    if not hasattr(os, "sysconf"):
        return None
    total = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = cgroups.memory_limit(below=total)
    return total if limit is None else limit.bytes


def _gpus_of_torch() -> list[dict[str, object]]:
    """Only if CUDA has been started, which we must not do."""
    cuda: Any = sys.modules.get("torch.cuda")
    if not hasattr(cuda, "is_initialized") or not cuda.is_initialized():
        return []
    devices = map(cuda.get_device_properties, range(cuda.device_count()))
    return [{"index": index, "name": one.name, "memory": one.total_memory} for index, one in enumerate(devices)]


def job() -> str | None:
    return next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)


def seed_of_keras() -> int | None:
    """On backends other than torch. Keras keeps it for each thread, and has no public way to ask."""
    state: Any = sys.modules.get("keras.src.backend.common.global_state")
    if not hasattr(state, "get_global_attribute") or "keras.src.backend.torch" in sys.modules:
        return None
    seed = state.get_global_attribute("global_random_seed")
    return seed if isinstance(seed, int) else None


def seed_of_torch() -> int | None:
    """Every framework on torch passes its seed on to torch."""
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "initial_seed") and (seed := torch.initial_seed()) < _CHOSEN_SEEDS:
        return int(seed)
    return None
