"""Translates records into rows of one W&B run."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from unilog.backends.base import RunInfo
from unilog.loggables import Audio, File, Histogram, HParams, Image, Record, Table, Text
from unilog.loggables.record import split
from unilog.util.text import folder_name, rename

_AXIS = "step"
_POSITION = "_unilog"  # ends up in the run's summary, which tells a resumed run what the service already has


@functools.lru_cache(maxsize=2**16)
def _key(name: str) -> str:
    return rename(name, rf"^{_AXIS}$|^_(?=(step|runtime|timestamp|wandb|unilog)$)|\*", 500, "-")


def _file_key(name: str) -> str:
    return rename(name, r"[^\w /.-]|^[/._]|/$|(?<=/)[/.]|^step$", 120 if name.isascii() else 50, "-")


class RunWriter:
    def __init__(self, run: Any, run_info: RunInfo, shared: bool) -> None:
        self.run = run
        self._folder = run_info.dir
        self._named: set[str] | None = set() if shared else None  # a shared run's other metrics keep their axis
        known = run.summary.get(_POSITION) if run.resumed and run_info.state.get("opened") else None
        self._sent = known if isinstance(known, int) else -1
        run_info.state["opened"] = True
        run.define_metric(_AXIS)
        if not shared:
            run.define_metric("*", step_metric=_AXIS)

    def write(self, records: Sequence[Record]) -> None:
        for record in records:
            numbers, objects = split(record)
            row: dict[str, Any] = {_key(name): number for name, number in numbers.items()}
            for name, value in objects.items():
                if isinstance(value, HParams):
                    self.run.config.update(value.values, allow_val_change=True)
                elif record.position > self._sent:
                    row |= self._convert(record, name, value)
            if row and record.position > self._sent:
                if self._named is not None:
                    for name in row.keys() - self._named:
                        self.run.define_metric(name, step_metric=_AXIS)
                    self._named.update(row)
                self.run.log({**row, _AXIS: record.step, "_timestamp": record.time, _POSITION: record.position})

    def _convert(self, record: Record, name: str, value: Any) -> dict[str, Any]:
        import wandb

        if isinstance(value, Text):
            return {_key(name): value.text}
        if isinstance(value, Histogram):
            return {_key(name): wandb.Histogram(np_histogram=(list(value.counts), list(value.edges)))}
        if isinstance(value, Table):
            table = wandb.Table(list(value.columns), [list(row) for row in value.rows], allow_mixed_types=True)
            return {_file_key(name): table}
        path = str(self._folder / value.path)
        if isinstance(value, File):
            artifact = wandb.Artifact(rename(f"{self.run.id}-{name}", r"[^A-Za-z0-9_.-]", 120), "file")
            artifact.add_file(path, folder_name(value.name))
            self.run.log_artifact(artifact, aliases=[f"step-{record.step}"])
            return {_key(name): value.name}
        if isinstance(value, Image):
            return {_file_key(name): wandb.Image(path)}
        if isinstance(value, Audio):
            return {_file_key(name): wandb.Audio(path, sample_rate=value.sample_rate)}
        return {_file_key(name): wandb.Video(path, format=value.suffix[1:])}
