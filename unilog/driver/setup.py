"""The arguments of `attach`, checked."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from unilog.backends.base import check_options
from unilog.driver.checkpoints import Which, which_of
from unilog.recording.probes.traces import Trace
from unilog.recording.probes.watch import WatchSettings
from unilog.run.options import Options


@dataclass(frozen=True)
class Setup:
    options: Options
    hparams: object
    watch: WatchSettings | None
    traces: Mapping[str, Trace]
    checkpoints: tuple[Which, ...] = ()

    @classmethod
    def of(
        cls, backends: object = None, hparams: object = None, watch: object = False,
        traces: Mapping[str, object] | None = None, checkpoints: object = None, **options: Any,
    ) -> Setup:  # fmt: skip
        checked = {
            name: Trace.checked(name, *trace) if isinstance(trace, tuple) else Trace.checked(name, trace)
            for name, trace in (traces or {}).items()
        }
        return cls(Options.parse(backends, **options), hparams, _watch_settings(watch), checked, which_of(checkpoints))

    @property
    def group(self) -> str | None:
        return self.options.tags.get("group")

    def labelled(self, name: str, group: str | None) -> Setup:
        tags = self.options.tags | ({"group": group} if group else {})
        return replace(self, options=replace(self.options, name=name, tags=tags))

    def for_one_rank(self) -> Setup:
        """For a run that only this process will hear of."""
        return replace(self, options=replace(self.options, merges_ranks=False))

    def sibling(self, name: str, group: str) -> Setup:
        """For another run of the same search."""
        labelled = self.labelled(name, group)
        return replace(labelled, options=replace(labelled.options, id=None, is_trial=True))


def _watch_settings(watch: Any) -> WatchSettings | None:
    if not watch:
        return None
    given = {} if watch is True else dict(watch) if isinstance(watch, Mapping) else {"what": watch}
    check_options("watch", given, ("what", "every", "include"))
    return WatchSettings.checked(**given)
