"""For tests: a backend that keeps everything in memory, and the contract that every backend must meet."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from pydantic import Field

import unilog
from unilog import Backend, Record, Run, RunInfo, Scalar
from unilog.backends import Addressed, Replaceable, Restorable, Rewritable
from unilog.backends.base import ALL_KINDS
from unilog.delivery.destinations import prepare
from unilog.delivery.sync import Job, Request

__all__ = ["BackendContract", "Memory"]


class Memory(Backend):
    """A backend for tests. It holds what it was sent in `records`, and the run's last status in `status`."""

    kinds = ALL_KINDS

    records: list[Record] = Field(default_factory=list, exclude=True, repr=False)
    status: str | None = Field(default=None, exclude=True)

    def open(self, run_info: RunInfo) -> None:
        self.status = "running"

    def write(self, records: Sequence[Record]) -> None:
        self.records += [Record(one.step, one.epoch, one.time, dict(one.values), x=one.x) for one in records]

    def close(self, status: str) -> None:
        self.status = status

    def values(self, name: str) -> list[tuple[int, Any]]:
        """The series `name` as ``[(step, Loggable), ...]``."""
        return [(record.step, record.values[name]) for record in self.records if name in record.values]

    def scalars(self, name: str) -> list[tuple[int, float]]:
        """The curve `name` as ``[(step, number), ...]``."""
        return [(step, value.value) for step, value in self.values(name) if isinstance(value, Scalar)]


class BackendContract:
    """Subclass this in a pytest file, as ``Test...``, and fill in `make` and `read_scalars`."""

    def make(self, folder: Path, **settings: Any) -> Backend:
        """The backend, with `settings` such as ``every=10``. Calls with one `folder` must reach one store."""
        raise NotImplementedError

    def read_scalars(self, run: Run) -> dict[str, list[tuple[int, float]]]:
        """Every curve of the closed run, read back from the store."""
        raise NotImplementedError

    def read_status(self, run: Run) -> str | None:
        """``finished``, ``failed`` or ``killed``; None if the tracker keeps no status."""
        return None

    def _start(self, folder: Path, every: int = 1, **options: Any) -> Run:
        return unilog.start([self.make(folder, every=every)], dir=folder / "runs", project="contract", **options)

    @contextmanager
    def _start_with_fault(self, folder: Path, fault: Callable[[Sequence[Record]], None]) -> Iterator[Run]:
        """A run in which `fault` comes before each `write`, and may raise."""
        backend = self.make(folder, every=1)
        kind = type(backend)
        write = kind.write

        def faulty(instance: Backend, records: Sequence[Record]) -> None:
            fault(records)
            write(instance, records)

        with ExitStack() as stack:
            stack.enter_context(mock.patch.object(kind, "write", faulty))
            if backend.traits.helper_process:  # the fault is only in this one
                stack.enter_context(mock.patch.object(kind, "traits", replace(backend.traits, helper_process=False)))
            yield stack.enter_context(unilog.start([backend], dir=folder / "runs", project="contract"))

    def _curve(self, run: Run, name: str) -> list[tuple[int, float]]:
        return sorted(self.read_scalars(run).get(name, []))

    def test_every_point_arrives_once_on_its_step(self, tmp_path: Path) -> None:
        with self._start(tmp_path) as run:
            for step in range(1, 51):
                run.log({"loss": step / 4})
                if step == 20:
                    run.flush()
        assert self._curve(run, "train/loss") == [(step, step / 4) for step in range(1, 51)]
        assert self.read_status(run) in (None, "finished")

    def test_windows_are_means_and_the_last_one_is_sent(self, tmp_path: Path) -> None:
        with self._start(tmp_path, every=10) as run:
            for step in range(1, 26):
                run.log({"loss": step})
        assert self._curve(run, "train/loss") == [(10, 5.5), (20, 15.5), (25, 23.0)]

    def test_an_earlier_step_and_a_late_key_are_stored(self, tmp_path: Path) -> None:
        with self._start(tmp_path) as run:
            run.log({"loss": 0.5}, step=900)
            run.flush()
            run.log({"acc": 0.25}, step=1, phase="val")
            run.log({"late": -2})
        assert self._curve(run, "train/loss") == [(900, 0.5)]
        assert self._curve(run, "val/acc") == [(1, 0.25)]
        assert self._curve(run, "train/late") == [(901, -2)]

    def test_nan_is_stored_and_counted(self, tmp_path: Path) -> None:
        with self._start(tmp_path, every=3) as run:
            for value in (1, math.nan, 3):
                run.log({"loss": value, "broken": math.nan})
        assert self._curve(run, "train/loss") == [(3, 2)]
        assert self._curve(run, "nonfinite/train/loss") == [(3, 1)]
        assert [(step, math.isnan(value)) for step, value in self._curve(run, "train/broken")] == [(3, True)]

    def test_awkward_names_stay_distinct(self, tmp_path: Path) -> None:
        keys = ["AR@100", "AR_100", "time(s)", "a,b", "精度", "../x", "k" * 300, "k" * 301, "=1+1", "<script>", "[red]"]
        with self._start(tmp_path) as run:
            run.log({key: 1000 + number for number, key in enumerate(keys)})
        curves = [curve for curve in self.read_scalars(run).values() if curve and curve[0][1] >= 1000]
        assert sorted(curves) == [[(1, 1000 + number)] for number in range(len(keys))]

    def test_every_declared_kind_is_taken(self, tmp_path: Path) -> None:
        values = [
            unilog.Text("hello"), unilog.Histogram(np.arange(100)), unilog.Image(np.eye(8)), unilog.HParams({"a": 1}),
            unilog.Audio(np.zeros(800), 8000), unilog.Video(np.eye(8)[None].repeat(2, 0)),
            unilog.Table([[1, "a"]], ["n", "s"]), unilog.File(b"bytes", "notes.txt"),
        ]  # fmt: skip
        kinds = self.make(tmp_path).kinds
        with _warnings() as warnings, self._start(tmp_path) as run:
            run.log({"loss": 1, **{type(value).__name__: value for value in values if type(value) in kinds}})
        assert warnings == []
        assert self._curve(run, "train/loss") == [(1, 1)]

    def test_results_are_taken_as_they_are_or_in_a_plainer_form(self, tmp_path: Path) -> None:
        boxes = {"guess": {"boxes": [[1, 1, 6, 6]], "labels": [1], "scores": [0.5]}}
        picture = unilog.Image(np.eye(8), caption="a", masks={"truth": np.eye(8)}, boxes=boxes, classes=["no", "yes"])
        tmp_path.mkdir(exist_ok=True)
        (tmp_path / "weights.bin").write_bytes(b"weights")
        values = {
            "matrix": unilog.ConfusionMatrix([0, 1], [1, 1]), "picture": picture,
            "pr": unilog.PRCurve([0, 1], [0.2, 0.7]), "roc": unilog.ROCCurve([0, 1], [0.2, 0.7]),
            "worst": unilog.Table([[picture, unilog.Audio(np.zeros(800), 8000)]], ["seen", "heard"]),
            "page": unilog.Html("<b>bold</b>"), "model": unilog.Model(tmp_path / "weights.bin"),
            "data": unilog.Dataset("s3://bucket/digits", version=2),
        }  # fmt: skip
        shows_all = {unilog.Image, unilog.Table} <= set(self.make(tmp_path).kinds)
        with _warnings() as warnings, self._start(tmp_path) as run:
            run.log({"loss": 1, **values})
        assert [warning for warning in warnings if shows_all or "does not take" not in warning] == []
        assert self._curve(run, "train/loss") == [(1, 1)]

    def test_the_same_id_continues_the_run(self, tmp_path: Path) -> None:
        for value in (1, 2):
            with self._start(tmp_path, id=f"again-{tmp_path.name}") as run:
                run.log({"loss": value})
        assert self._curve(run, "train/loss") == [(1, 1), (2, 2)]

    def test_a_failed_run_keeps_its_steps(self, tmp_path: Path) -> None:
        with suppress(MemoryError), self._start(tmp_path) as run:
            run.log({"loss": 1})
            raise MemoryError
        assert self._curve(run, "train/loss") == [(1, 1)]
        assert self.read_status(run) in (None, "failed")

    def test_every_point_arrives_once_after_an_outage(self, tmp_path: Path) -> None:
        errors = [ConnectionError("the tracker is down") for _ in range(2)]

        def outage(records: Sequence[Record]) -> None:
            if errors and any(record.step > 2 for record in records):
                raise errors.pop()

        with self._start_with_fault(tmp_path, outage) as run:
            for step in range(1, 5):
                run.log({"loss": step})
                if step == 2:
                    run.flush()
        assert errors == []
        assert self._curve(run, "train/loss") == [(step, step) for step in range(1, 5)]

    def test_a_refused_value_is_set_aside_and_the_rest_arrives(self, tmp_path: Path) -> None:
        def refuse(records: Sequence[Record]) -> None:
            if any(record.step == 2 and "train/odd" in record.values for record in records):
                raise ValueError("the tracker will never take this")

        with _warnings() as warnings, self._start_with_fault(tmp_path, refuse) as run:
            for step in (1, 2, 3):
                run.log({"loss": step, "odd": -step})
        assert self._curve(run, "train/loss") == [(1, 1), (2, 2), (3, 3)]
        assert self._curve(run, "train/odd") == [(1, -1), (3, -3)]
        assert sum("refuses 'train/odd' at step 2" in warning for warning in warnings) == 1

    def test_sync_sends_an_ended_run_once_and_later_only_what_is_new(self, tmp_path: Path) -> None:
        for value in (1, 2):
            with unilog.start([], dir=tmp_path / "runs", project="contract", id=f"sync-{tmp_path.name}") as run:
                run.log({"loss": value})
            for _ in range(2):
                assert Job(run.dir, Request(timeout=60, backends=[self.make(tmp_path, every=1)])).finish()
        assert self._curve(run, "train/loss") == [(1, 1), (2, 2)]
        assert self.read_status(run) in (None, "finished")
        backend = prepare(self.make(tmp_path), None, None)
        if isinstance(backend, Restorable) and isinstance(backend, Addressed):
            restored = prepare(backend.restore(json.loads(json.dumps(backend.stored())), named=False), None, None)
            assert isinstance(restored, Addressed) and restored.destination() == backend.destination()

    def test_after_a_rewind_the_new_points_arrive(self, tmp_path: Path) -> None:
        with self._start(tmp_path, id=f"rewind-{tmp_path.name}") as run:
            run.log({"loss": 1})
            checkpoint = run.state_dict()
            run.log({"loss": 98})
            run.log({"loss": 99})
        with self._start(tmp_path, id=run.id) as run:
            run.load_state_dict(checkpoint)
            run.log({"loss": 2})
        curve = self._curve(run, "train/loss")
        if not isinstance(self.make(tmp_path), Rewritable | Replaceable):  # it may keep the points that were taken back
            curve = [point for point in curve if point not in ((2, 98), (3, 99))]
        assert curve == [(1, 1), (2, 2)]

    def test_two_instances_in_one_run_are_both_served_or_refused_at_the_start(self, tmp_path: Path) -> None:
        first = self.make(tmp_path, every=1, include="train/a")
        second = self.make(tmp_path, every=1, include="train/b")
        if first is second:  # this store is the instance itself, so there cannot be two
            return
        try:
            run = unilog.start([first, second], dir=tmp_path / "runs", project="contract")
        except ValueError as refusal:
            assert isinstance(first, Addressed) and "twice" in str(refusal)
            return
        with run:
            run.log({"a": 1, "b": 2})
        assert self._curve(run, "train/a") == [(1, 1)]
        assert self._curve(run, "train/b") == [(1, 2)]


@contextmanager
def _warnings() -> Iterator[list[str]]:
    messages: list[str] = []
    handler = logging.Handler(logging.WARNING)
    handler.emit = lambda record: messages.append(record.getMessage())  # type: ignore[method-assign]
    logging.getLogger("unilog").addHandler(handler)
    try:
        yield messages
    finally:
        logging.getLogger("unilog").removeHandler(handler)
