"""An MLflow run and the one that replaces it. Tags on the two say how far that has got, since a folder can be lost.

A successor has `replaces` from its creation. It is the current run only once its predecessor has `replaced_by`. The
predecessor is retired once it is deleted or has `superseded`.
"""

from __future__ import annotations

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from unilog.backends.base import RunInfo
from unilog.backends.errors import PermanentError
from unilog.backends.mlflow.calls import MissingError, translated
from unilog.backends.mlflow.writer import LOSS_COPIES, TRAINING_STEP, file_key, key, milliseconds
from unilog.backends.replacing import (
    REPLACED_BY,
    REPLACES,
    SUPERSEDED,
    Point,
    TakenBack,
    counts_batches,
    is_system,
    superseded_name,
)
from unilog.loggables import Record
from unilog.loggables.record import OnAxis, Values

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.entities import Metric, Run

_HANDOVER = "unilog.handover"
_NAME = "mlflow.runName"
_TABLES = "mlflow.loggedArtifacts"
_MODELS = "mlflow.log-model.history"
_NOT_INHERITED = (REPLACES, REPLACED_BY, SUPERSEDED, _HANDOVER, _NAME, _TABLES, _MODELS)
_TAG_LENGTH = 5_000
_PER_REQUEST = 40
# The step in the path of a file of ours, and then the part that only tells values of one step apart.
_STEPPED = re.compile(r"(?:/step-(\d{8,})|\+step\+(\d+)\+timestamp\+\d+)(-[0-9a-f]+(?=[./])|\+[0-9a-f]{32}(?=[.+]))")
_REWRITTEN = re.compile(r"hparams\.json|attempts/\d+/environment\.json")
_CHECKPOINT = re.compile(r"(artifact/checkpoints/(?:best|last))/step-(\d+)")


@dataclass(frozen=True)
class _Handover:
    """What a replaced run is told, for whichever process retires it."""

    taken: TakenBack
    has_other_series: bool
    journal: int
    """When the journal began that went on to the successor."""

    def tag(self) -> str:
        fields = [self.taken.after, self.taken.series, self.has_other_series, self.journal]
        if len(json.dumps(fields)) > _TAG_LENGTH:  # then the run stays, for values that its successor lacks
            fields[1] = {}
        return json.dumps(fields)

    @classmethod
    def of(cls, run: Run) -> _Handover:
        after, series, has_other_series, journal = json.loads(run.data.tags[_HANDOVER])
        return cls(TakenBack(after, series), has_other_series, journal)


def _is_handed_over(run: Run) -> bool:
    return REPLACED_BY in run.data.tags and _HANDOVER in run.data.tags


def _predecessor(client: MlflowClient, run: Run) -> Run | None:
    """The run that `run` was made to replace, unless that is gone."""
    try:
        with translated():
            found = client.get_run(run.data.tags[REPLACES]) if REPLACES in run.data.tags else None
    except (MissingError, ValueError):
        return None
    return found if found is not None and found.info.lifecycle_stage == "active" else None


def complete(client: MlflowClient, run: Run) -> Run:
    """`run`, or its predecessor if it has never taken over from that."""
    old = _predecessor(client, run)
    return run if old is None or old.data.tags.get(REPLACED_BY) == run.info.run_id else old


def current(client: MlflowClient, run: Run, info: RunInfo) -> Run:
    """`run`, or the last of its successors."""
    seen = set()
    while _is_handed_over(run) and run.info.run_id not in seen:
        seen.add(run.info.run_id)
        if info.status != "running" and not info.adopted and _Handover.of(run).journal != milliseconds(info.start_time):
            raise PermanentError("the run has gone on in another folder, which has taken back the end of this one")
        run = client.get_run(run.data.tags[REPLACED_BY])
    return run


def create(client: MlflowClient, old_id: str) -> Run:
    """A new run that is labelled like the old. Those that were made for this before, and never took over, go."""
    old = client.get_run(old_id)
    experiment = old.info.experiment_id
    for unfinished in client.search_runs([experiment], f"tags.{REPLACES} = '{old_id}'"):
        client.delete_run(unfinished.info.run_id)
    tags = {name: value for name, value in old.data.tags.items() if name not in _NOT_INHERITED}
    return client.create_run(experiment, old.info.start_time, {**tags, REPLACES: old_id}, old.info.run_name)


def hand_over(
    client: MlflowClient, old_id: str, new_id: str, taken: TakenBack, names: Sequence[str] | None, info: RunInfo
) -> None:
    from mlflow.entities import Param

    old, new = client.get_run(old_id), client.get_run(new_id)
    if _is_handed_over(old) or old.info.lifecycle_stage != "active":
        return
    params = [Param(name, value) for name, value in old.data.params.items() if name not in new.data.params]
    for start in range(0, len(params), _PER_REQUEST):
        client.log_batch(new_id, params=params[start : start + _PER_REQUEST], synchronous=True)
    if datasets := getattr(old.inputs, "dataset_inputs", None):
        client.log_inputs(new_id, datasets)
    ours = set(map(key, names or ()))
    others = (one for one in old.data.metrics.keys() - new.data.metrics.keys() if not _is_derived(one))
    has_other_series = names is not None and any(ours.isdisjoint(_series_of(one)) for one in others)
    handover = _Handover(taken, has_other_series, milliseconds(info.start_time))
    client.set_tag(old_id, _HANDOVER, handover.tag(), synchronous=True)
    client.set_tag(old_id, REPLACED_BY, new_id, synchronous=True)


def _is_derived(metric: str) -> bool:
    return metric == TRAINING_STEP or metric in LOSS_COPIES.values()


def _series_of(metric: str) -> tuple[str, ...]:
    """The keys that the series behind a metric may have: it can be a histogram's curve, or be made from another."""
    return metric, metric.rpartition("/")[0], metric.partition("/")[2], metric.replace("train_epoch/", "train/", 1)


class Points:
    """The metrics of one run, with their training steps. With `on_axis`, the backend has an ``x=``."""

    def __init__(self, client: MlflowClient, run: Run, on_axis: bool) -> None:
        self._client = client
        self._run = run
        self._on_axis = on_axis
        self._steps = {(one.step, one.timestamp): int(one.value) for one in self.history(TRAINING_STEP)}
        self._earliest = {at: step for (at, _), step in sorted(self._steps.items(), key=lambda pair: -pair[1])}

    def history(self, metric: str) -> list[Metric]:
        has_it = metric in self._run.data.metrics
        return list(self._client.get_metric_history(self._run.info.run_id, metric)) if has_it else []

    def step_of(self, point: Metric) -> int:
        """Where it is unknown, as in a run of 0.2 on an axis, it is 0, which nothing takes back."""
        return self._steps.get((point.step, point.timestamp), 0 if self._on_axis else point.step)

    def step_of_file(self, step: int) -> int:
        return self._earliest.get(step, 0) if self._on_axis else min(step, self._earliest.get(step, step))

    def last(self) -> list[Point]:
        latest = (one for one in self._run.to_proto().data.metrics if not _is_derived(one.key))
        return [Point(one.key, self.step_of(one), one.timestamp / 1000) for one in latest]

    def records(self) -> Iterator[Record]:
        for metric in self._run.data.metrics:
            for one in () if _is_derived(metric) else self.history(metric):
                step = self.step_of(one)
                x = None if step == one.step and not self._on_axis else OnAxis("", one.step, step)
                yield Record(one.step, 0, one.timestamp / 1000, Values({metric: one.value}, {}), x=x)


class Retirement:
    """Moves what is still needed from replaced runs to the run `new_id`, and then deletes or labels them."""

    def __init__(self, client: MlflowClient, new_id: str, on_axis: bool) -> None:
        self._client = client
        self._new_id = new_id
        self._on_axis = on_axis
        self._is_needed = False  # the run in hand holds something that the new one lacks

    def waiting(self, run: Run) -> list[tuple[Run, TakenBack]]:
        """The predecessors of `run` that are not retired yet, the latest first, with all that was taken from each."""
        found: dict[str, tuple[Run, TakenBack]] = {}
        taken = TakenBack()
        while (old := _predecessor(self._client, run)) is not None and old.info.run_id not in found:
            if not _is_handed_over(old) or SUPERSEDED in old.data.tags:
                break
            taken |= _Handover.of(old).taken
            found[old.info.run_id] = (old, TakenBack(taken.after, {key(n): s for n, s in taken.series.items()}))
            run = old
        return list(found.values())

    def retire(self, waiting: Sequence[tuple[Run, TakenBack]]) -> Iterator[None]:
        needed = {}
        for old, taken in waiting:
            points = Points(self._client, old, self._on_axis)
            self._is_needed = _Handover.of(old).has_other_series or self._is_named_elsewhere(old, taken)
            yield from self._move_files(old, taken, points)
            yield from self._compare_metrics(old, taken, points)
            needed[old.info.run_id] = self._is_needed
        for old, _ in reversed(waiting):  # so that the next try still finds the rest
            id = old.info.run_id
            if old.info.status == "RUNNING":
                self._client.set_terminated(id, "KILLED")
            if needed[id]:
                self._client.update_run(id, name=superseded_name(old.info.run_name))
                self._client.set_tag(id, SUPERSEDED, "true", synchronous=True)
            else:
                self._client.delete_run(id)

    def _is_named_elsewhere(self, old: Run, taken: TakenBack) -> bool:
        """Whether a nested run, a registered version or a logged model points to it."""
        from mlflow.exceptions import MlflowException

        id = old.info.run_id
        if self._client.search_runs([old.info.experiment_id], f"tags.mlflow.parentRunId = '{id}'", max_results=1):
            return True
        try:
            if self._client.search_model_versions(f"run_id = '{id}'", max_results=1):
                return True
        except MlflowException as error:  # a store may have no registry, or one that cannot be searched so
            if error.get_http_status_code() in (429, 500, 502, 503, 504):
                raise
        ours = {token for token, _ in self._models(self._client.get_run(self._new_id))}
        lacking = (not token or (token not in ours and not taken.takes("", step)) for token, step in self._models(old))
        return _MODELS in old.data.tags or any(lacking)

    def _models(self, run: Run) -> list[tuple[str | None, int]]:
        """The token and step of each logged model. Only those that unilog has logged have a token."""
        outputs = getattr(getattr(run, "outputs", None), "model_outputs", None) or ()
        return [(self._client.get_logged_model(one.model_id).tags.get("unilog.token"), one.step) for one in outputs]

    def _compare_metrics(self, old: Run, taken: TakenBack, points: Points) -> Iterator[None]:
        new = Points(self._client, self._client.get_run(self._new_id), self._on_axis)
        for metric in old.data.metrics:
            if self._is_needed or _is_derived(metric) or counts_batches(metric):
                continue
            kept = {(one.step, repr(one.value)) for one in new.history(metric)}
            lacking = (one for one in points.history(metric) if (one.step, repr(one.value)) not in kept)
            # What was measured after a checkpoint may have been lost with its machine, on the step that is resumed.
            is_measured = is_system(metric) or metric.startswith("perf/")
            steps = (points.step_of(one) + is_measured for one in lacking)
            self._is_needed = not all(any(taken.takes(name, step) for name in _series_of(metric)) for step in steps)
            yield

    def _move_files(self, old: Run, taken: TakenBack, points: Points) -> Iterator[None]:
        """Copy the files of ours that stand and that the new run lacks. Any other file keeps the old run alive."""
        theirs: dict[str, int | None] = {}
        ours: dict[str, int | None] = {}
        yield from self._list(old.info.run_id, "", theirs)
        yield from self._list(self._new_id, "", ours)
        alike = {(_without_position(path), size) for path, size in ours.items()}
        latest = {found[1]: int(found[2]) for path in sorted(ours) if (found := _CHECKPOINT.match(path))}
        for path, size in theirs.items():
            checkpoint = _CHECKPOINT.match(path)
            if stepped := _STEPPED.search(path):
                is_outdated = checkpoint is not None and int(checkpoint[2]) < latest.get(checkpoint[1], -1)
                step = points.step_of_file(int(stepped[1] or stepped[2]))
                if is_outdated or _takes_file(taken, path, step) or (_without_position(path), size) in alike:
                    continue
            elif not _REWRITTEN.fullmatch(path):
                self._is_needed = True
                continue
            if path not in ours:
                self._copy(old.info.run_id, path)
                yield
            elif stepped and size != ours[path]:
                self._is_needed = True
        self._list_tables(old, taken, points)

    def _list(self, run_id: str, folder: str, found: dict[str, int | None]) -> Iterator[None]:
        for entry in self._client.list_artifacts(run_id, folder or None):
            if entry.is_dir:
                yield from self._list(run_id, entry.path, found)
            else:
                found[entry.path] = entry.file_size
        yield

    def _copy(self, old_id: str, path: str) -> None:
        with tempfile.TemporaryDirectory() as directory:
            file = self._client.download_artifacts(old_id, path, directory)
            self._client.log_artifact(self._new_id, file, path.rpartition("/")[0] or None)

    def _list_tables(self, old: Run, taken: TakenBack, points: Points) -> None:
        """The web app shows a file as a table only if a tag lists it."""
        if _TABLES not in old.data.tags:
            return
        listed = json.loads(self._client.get_run(self._new_id).data.tags.get(_TABLES, "[]"))
        for entry in reversed(json.loads(old.data.tags[_TABLES])):
            stepped = _STEPPED.search(entry["path"])
            stands = stepped and not _takes_file(taken, entry["path"], points.step_of_file(int(stepped[1] or 0)))
            if stands and entry not in listed and len(json.dumps([entry, *listed])) <= _TAG_LENGTH:
                listed.insert(0, entry)
        self._client.set_tag(self._new_id, _TABLES, json.dumps(listed), synchronous=True)


def _without_position(path: str) -> str:
    return _STEPPED.sub(lambda found: found[0].removesuffix(found[3]), path, count=1)


def _takes_file(taken: TakenBack, path: str, step: int) -> bool:
    place = re.sub(r"[/~_]", "/", path.partition("/")[2])
    starts = {name: file_key(name).replace("_", "/") for name in taken.series}
    own = [name for name, start in starts.items() if place.startswith((f"{start}/step-", f"{start}+step+"))]
    return any(taken.takes(name, step) for name in ("", *own))
