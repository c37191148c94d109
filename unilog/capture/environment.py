"""The facts of `History.environment`. Of the environment's variables, only those named here are read."""

from __future__ import annotations

import ctypes
import os
import platform
import re
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.capture import cgroups
from unilog.capture.gpus import Gpus, torch_cuda
from unilog.loggables.hparams import Leaf, flatten
from unilog.util.threads import no_fork

_JOB_VARIABLES = (
    "SLURM_JOB_ID", "SLURM_JOBID", "PBS_JOBID", "LSB_JOBID", "AWS_BATCH_JOB_ID", "TRAINING_JOB_NAME",
    "CLOUD_ML_JOB_ID", "AZUREML_RUN_ID", "JOB_ID",
)  # fmt: skip
_INSTALLED = re.compile(r"([^-]+)(?:-(\d[^-]*).*)?\.(?:dist|egg)-info")
_VERSION = re.compile(r"^Version: (\S+)", re.MULTILINE)
_CHOSEN_SEEDS = 2**32  # torch draws a larger one for itself


def packages() -> dict[str, str]:
    """Each package's version. Folders' names are read, since parsing all metadata takes a hundred times as long."""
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
    """The machine. `cores` and `memory` are what the job may use."""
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
    """The processor's model, or else its architecture."""
    with suppress(OSError):
        if sys.platform == "win32":
            import winreg

            with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
                return str(winreg.QueryValueEx(key, "ProcessorNameString")[0]).strip()
        if sys.platform == "darwin":
            name = ctypes.create_string_buffer(256)
            size = ctypes.c_size_t(len(name))
            ctypes.CDLL(None).sysctlbyname(b"machdep.cpu.brand_string", name, ctypes.byref(size), None, 0)
            return name.value.decode() or platform.machine()
        with open("/proc/cpuinfo", errors="replace") as lines:
            for line in lines:
                if line.startswith("model name"):
                    return line.partition(":")[2].strip()
    return platform.machine()


def _memory() -> int:
    with no_fork():
        import psutil  # it would slow `import unilog`

    total = psutil.virtual_memory().total
    limit = cgroups.memory_limit(below=total)
    return total if limit is None else limit.bytes


def _gpus_of_torch() -> list[dict[str, object]]:
    cuda = torch_cuda()
    devices = map(cuda.get_device_properties, range(cuda.device_count())) if cuda else ()
    return [{"index": index, "name": one.name, "memory": one.total_memory} for index, one in enumerate(devices)]


def job() -> str | None:
    return next(filter(None, map(os.environ.get, _JOB_VARIABLES)), None)


def seed_of_keras() -> int | None:
    """Keras's seed, unless it runs on torch. It keeps one for each thread, and has no public way to ask."""
    state: Any = sys.modules.get("keras.src.backend.common.global_state")
    if not hasattr(state, "get_global_attribute") or "keras.src.backend.torch" in sys.modules:
        return None
    seed = state.get_global_attribute("global_random_seed")
    return seed if isinstance(seed, int) else None


def seed_of_torch() -> int | None:
    """The seed that torch was given. Every framework on torch passes its own on."""
    torch: Any = sys.modules.get("torch")
    if hasattr(torch, "initial_seed") and (seed := torch.initial_seed()) < _CHOSEN_SEEDS:
        return int(seed)
    return None


def config_of_hydra() -> dict[str, Leaf]:
    """The job's resolved config, without Hydra's own settings. Empty outside ``hydra.main``."""
    hydra = getattr(sys.modules.get("hydra.core.hydra_config"), "HydraConfig", None)
    if hydra is None or not hydra.initialized():
        return {}
    config = hydra.get()._get_root()  # noqa: SLF001 (Hydra hands the job's config only to the task function)
    return {name: value for name, value in flatten(config).items() if not name.startswith("hydra.")}
