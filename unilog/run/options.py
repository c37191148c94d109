"""A run's options: the arguments of `start` and `attach`, the variables and the config file, checked."""

from __future__ import annotations

import math
import numbers
import os
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from unilog.backends import Backend
from unilog.backends.configured import chosen_backends
from unilog.capture.settings import DEFAULT, Capture
from unilog.journal.locate import root_folder
from unilog.loggables.hparams import Leaf, flatten
from unilog.recording.spikes.settings import SpikeSettings
from unilog.run import ray_workers
from unilog.util import config, limits
from unilog.util.masking import mask_arguments
from unilog.util.processes import launch_folder
from unilog.util.text import encodable, shorten, suggest
from unilog.writing.rules import Rules

_SYSTEM_SECONDS = "UNILOG_SYSTEM_SECONDS"
_SHORTEST_PERIOD = 0.01


@dataclass(frozen=True)
class Options:
    """What the user has chosen for a run. `project`, `name` and `id` are None unless they were given."""

    backends: list[Backend]
    project: str | None
    name: str | None
    id: str | None
    root: Path
    tags: dict[str, str]
    rules: Rules
    timeout: float
    per_rank: bool
    val_batches: bool
    hparams: Mapping[str, Leaf] = field(default_factory=dict)
    """The config file's, which the script's own come after."""
    fork: bool | None = None
    merges_ranks: bool = True
    is_trial: bool = False
    capture: Capture = field(default_factory=Capture)
    spikes: SpikeSettings | None = None
    strict: bool = False
    disabled: bool = False
    """Whether the run only counts its steps, and keeps nothing."""

    @classmethod
    def parse(cls, backends: object = None, **given: Any) -> Options:
        """From the arguments of `unilog.start`. Where one is None, the team's config has the say."""
        for key in given.keys() - {*config.KEYS, "on_alert"}:
            raise TypeError(f"A run has no option {key!r}.{suggest(key, config.KEYS)}")
        team = config.load()
        usual = {key: value for key, value in team.values.items() if key not in ("backends", "dir", "hparams")}
        try:
            if usual:  # by themselves first, so that a mistake in them names the file
                cls._checked([], **usual)
        except (ValueError, TypeError) as error:
            raise type(error)(f"In {team.path}: {error}") from None
        chosen = usual | {key: value for key, value in given.items() if value is not None}
        for key in ("reduce", "best", "axes"):  # the first name that fits counts
            if isinstance(chosen.get(key), Mapping):
                chosen[key] = {**chosen[key], **usual.get(key, {}), **chosen[key]}
        chosen["tags"] = _tags(usual.get("tags")) | _tags(given.get("tags"))
        return cls._checked(chosen_backends(backends, default="csv"), hparams=team.values.get("hparams", {}), **chosen)

    @classmethod
    def _checked(
        cls,
        backends: list[Backend],
        *,
        hparams: object = None,
        project: object = None,
        name: object = None,
        id: object = None,
        dir: str | os.PathLike[str] | None = None,
        tags: Mapping[str, object] | Iterable[str] | None = None,
        reduce: Mapping[str, str | Sequence[str]] | None = None,
        best: Mapping[str, str] | None = None,
        timeout: float = 30,
        per_rank: bool = False,
        val_batches: bool = False,
        group: object = None,
        fork: bool | None = None,
        capture: Iterable[str] = DEFAULT,
        stall: float | None = None,
        on_alert: Callable[[str], object] | None = None,
        axes: Mapping[str, str] | None = None,
        spikes: object = False,
    ) -> Options:
        if fork not in (None, True, False):
            raise ValueError(f"fork is True, False or None, not {fork!r}.")
        on_ray = ray_workers.usual()
        group = _label("group", group) or on_ray.group
        if not isinstance(timeout, numbers.Real) or not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds, not {timeout!r}.")
        captured = Capture.parse(capture, stall, on_alert)
        options = cls(
            backends=backends,
            hparams=flatten(hparams or {}),
            project=_label("project", project),
            name=_label("name", name) or on_ray.name,
            id=_label("id", id) or on_ray.id,
            root=root_folder(dir or on_ray.dir),
            tags=_tags(tags) | ({"group": group} if group else {}),
            rules=Rules(reduce, best, axes),
            spikes=SpikeSettings.parse(spikes),
            timeout=min(float(timeout), 1e9),
            per_rank=per_rank,
            val_batches=val_batches,
            fork=None if fork is None else bool(fork),
            capture=replace(captured, period=_period()) if "system" in captured.words else captured,
            strict=_switched_on("UNILOG_STRICT"),
        )
        return options.turned_off() if is_disabled() else options

    @classmethod
    def of_guest(cls, dir: str | os.PathLike[str] | None) -> Options:
        """For a process that only adds values to a run."""
        return replace(cls.parse((), dir=dir, capture=(), stall=0, spikes=False), merges_ranks=False, hparams={})

    def turned_off(self) -> Options:
        return replace(self, disabled=True, backends=[], capture=Capture(), spikes=None)

    def default_project(self) -> str:
        return self.project or encodable(launch_folder().name) or "default"


def is_disabled() -> bool:
    return _switched_on("UNILOG_DISABLED")


def _switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() not in ("", "0", "false", "no", "off")


def _period() -> float:
    given = os.environ.get(_SYSTEM_SECONDS, "").strip()
    try:
        seconds = float(given or Capture.period)
    except ValueError:
        seconds = math.nan
    if not _SHORTEST_PERIOD <= seconds < math.inf:
        raise ValueError(
            f"{_SYSTEM_SECONDS} is a number of seconds, at least {_SHORTEST_PERIOD}, not {given!r}. "
            "To take no samples, leave 'system' out of capture=."
        )
    return seconds


def new_id() -> str:
    return f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"  # leaves seeded generators alone


def _label(option: str, value: object) -> str | None:
    text = "" if value is None else encodable(str(value))
    if len(text) > limits.NAME_LENGTH:
        raise ValueError(f"{option} has {len(text):,} characters, and the limit is {limits.NAME_LENGTH:,}.")
    return text or None


def _tags(tags: Mapping[str, object] | Iterable[str] | None) -> dict[str, str]:
    if not isinstance(tags, Mapping):
        tags = dict.fromkeys([tags] if isinstance(tags, str) else tags or (), "")
    return {name: str(value) for name, value in flatten(tags).items()}


def provenance() -> dict[str, str]:
    """Tags that say how the run was started."""
    is_rays = sys.argv[:1] and sys.argv[0].endswith("default_worker.py")
    tags = {} if is_rays else {"command": shorten(encodable(shlex.join(mask_arguments(sys.argv))), 5_000)}
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        tags["git_commit"] = subprocess.check_output(
            command, cwd=launch_folder(), stderr=subprocess.DEVNULL, text=True, timeout=2
        ).strip()
    return tags
