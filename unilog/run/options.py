"""The arguments of `start` and `attach`, checked before training begins."""

from __future__ import annotations

import numbers
import os
import secrets
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from unilog.backends import Backend
from unilog.backends.registry import build
from unilog.capture.settings import DEFAULT, Capture
from unilog.journal.locate import launch_folder, root_folder
from unilog.loggables.hparams import flatten
from unilog.util import limits
from unilog.util.masking import mask_arguments
from unilog.util.text import encodable, shorten
from unilog.writing.rules import Rules


@dataclass(frozen=True)
class Options:
    """`project`, `name` and `id` are None unless the user gave them."""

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
    fork: bool | None = None
    merges_ranks: bool = True
    capture: Capture = field(default_factory=Capture)

    @classmethod
    def parse(
        cls,
        backends: object = None,
        *,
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
    ) -> Options:
        if fork not in (None, True, False):
            raise ValueError(f"fork is True, False or None, not {fork!r}.")
        group = _label("group", group)
        if not isinstance(timeout, numbers.Real) or not timeout >= 0:
            raise ValueError(f"timeout is a number of seconds, not {timeout!r}.")
        return cls(
            backends=build((os.environ.get("UNILOG_BACKENDS") or "csv") if backends is None else backends),
            project=_label("project", project),
            name=_label("name", name),
            id=_label("id", id),
            root=root_folder(dir),
            tags=_tags(tags) | ({"group": group} if group else {}),
            rules=Rules(reduce, best),
            timeout=min(float(timeout), 1e9),
            per_rank=per_rank,
            val_batches=val_batches,
            fork=None if fork is None else bool(fork),
            capture=Capture.parse(capture, stall, on_alert),
        )

    def default_project(self) -> str:
        return self.project or encodable(launch_folder().name) or "default"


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
    tags = {"command": shorten(encodable(shlex.join(mask_arguments(sys.argv))), 5_000)}
    with suppress(OSError, subprocess.SubprocessError):
        command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
        tags["git_commit"] = subprocess.check_output(command, stderr=subprocess.DEVNULL, text=True, timeout=2).strip()
    return tags
