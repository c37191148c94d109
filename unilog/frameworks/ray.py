"""Ray Tune and Ray Train: ``RunConfig(callbacks=[UnilogCallback(["mlflow"])])``. Each trial is a run, in one group."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from ray.train.v2._internal.execution.callback import ControllerCallback, ReportCallback
from ray.tune import Callback
from ray.tune.result import AUTO_RESULT_KEYS

from unilog.compat.wandb.media import translate
from unilog.driver import TRAIN, Driver, Setup, State, callers_in
from unilog.loggables import Histogram
from unilog.run.ray_workers import runs_under
from unilog.util import limits
from unilog.util.notices import Notices

_RAYS_OWN = {*AUTO_RESULT_KEYS, "done", "experiment_tag", "trial_id", "should_checkpoint"} - {
    "timesteps_total",
    "episodes_total",
}
_CLOSING_AT_ONCE = 4
_MOST_PAUSED = 8  # runs that stay open
_SAVED_AT = "checkpoint_step"


@dataclass
class _Trial:
    """What is known of a trial beyond its run. It is saved with the sweep."""

    run_id: str
    generation: int = 0
    """How often it has taken over another's checkpoint."""
    taken: str | None = None
    """The path of the last of those."""
    is_cut_short: bool = False
    """Whether it is pruned if it ends now."""


class UnilogCallback(Callback, ControllerCallback, ReportCallback):  # type: ignore[misc]
    """Logs what trials or workers report. It takes the arguments of `unilog.start`.

    It runs on Tune's driver or in Train's controller, so by default it records nothing of that process.
    """

    def __init__(self, backends: object = None, **options: Any) -> None:
        self._arguments = {"backends": backends, "capture": (), "stall": 0, **options}
        self._setup = Setup.of(**self._arguments)
        self._notices = Notices(self._setup.options.strict)
        self._trials: dict[str, _Trial] = {}
        self._owners: dict[str, State] = {}  # the run that each checkpoint is from, by its path
        self._open: dict[Any, Driver] = {}
        self._closing: _Closers | None = None
        self._goal: tuple[str, str] | None = None
        self._training: Driver | None = None
        self._saved: State | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_open": {}, "_closing": None, "_training": None, "_notices": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__ = {**state, "_notices": Notices(state["_setup"].options.strict)}

    # Tune

    def setup(self, *_: object, **__: object) -> None:
        sweep = next(
            (one for one in callers_in("ray") if one.get("metric") and one.get("mode") in ("min", "max")), None
        )
        self._goal = None if sweep is None else (sweep["metric"], sweep["mode"])

    def get_state(self) -> dict[str, Any]:
        return {"trials": {id: vars(trial) for id, trial in self._trials.items()}, "owners": self._owners}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self._trials = {id: _Trial(**fields) for id, fields in state["trials"].items()}
        self._owners = dict(state["owners"])

    def on_trial_start(self, iteration: int, trials: object, trial: Any, **_: object) -> None:
        with self._notices.guard(f"Starting the run of {trial}"):
            known = self._known(trial)
            known.is_cut_short = False
            path = trial.checkpoint and trial.checkpoint.path
            owner = self._owners.get(path)
            if owner is not None and owner["id"] != known.run_id and path != known.taken:
                self._take_over(trial, path, owner)
            self._driver(trial).run.log_hparams(trial.config)

    def _known(self, trial: Any) -> _Trial:
        return self._trials.setdefault(trial.trial_id, _Trial(trial.trial_id))

    def _take_over(self, trial: Any, path: str, owner: State) -> None:
        """In population-based training. The trial's curve so far stays, and it goes on as a fork of the other's."""
        known = self._known(trial)
        self._close(trial, pruned=True)
        self._closers.wait_for(owner["id"])
        for driver in self._open.values():
            if driver.run.id == owner["id"]:
                driver.state()
        known.generation += 1
        known.run_id, known.taken = f"{trial.trial_id}-{known.generation}", path
        self._driver(trial, owner)

    def _driver(self, trial: Any, parent: State | None = None) -> Driver:
        if trial not in self._open:
            known = self._known(trial)
            self._closers.wait_for(known.run_id)
            name = f"{trial}-{known.generation}" if known.generation else str(trial)
            setup = self._setup.sibling(name, self._setup.group or trial.experiment_dir_name).for_one_rank()
            options = replace(setup.options, id=known.run_id, fork=parent is not None or None)
            driver = self._open[trial] = Driver(replace(setup, options=options))
            driver.drive()
            driver.begin(0, parent)
            if self._goal is not None:
                driver.best(*self._goal)
        return self._open[trial]

    def on_trial_result(
        self, iteration: int, trials: object, trial: Any, result: Mapping[str, Any], **_: object
    ) -> None:
        with self._notices.guard(f"Logging a result of {trial}"):
            _log(self._driver(trial), [result], result["training_iteration"])
            self._known(trial).is_cut_short = bool(result.get("done")) and _is_stopped_early(trial)

    def on_checkpoint(self, iteration: int, trials: object, trial: Any, checkpoint: Any, **_: object) -> None:
        if trial in self._open and checkpoint is not None:
            self._owners[checkpoint.path] = self._open[trial].state(on_disk=False)

    def on_step_end(self, iteration: int, trials: object, **_: object) -> None:
        paused = [trial for trial in self._open if trial.status == "PAUSED"]
        for trial in paused:
            self._known(trial).is_cut_short = True
        for trial in paused[:-_MOST_PAUSED]:
            self._close(trial)

    def on_trial_complete(self, iteration: int, trials: object, trial: Any, **_: object) -> None:
        with self._notices.guard(f"Ending the run of {trial}"):
            known = self._trials.get(trial.trial_id)
            if known is not None and known.is_cut_short:
                self._driver(trial)
            self._close(trial, pruned=known is not None and known.is_cut_short)

    def on_trial_error(self, iteration: int, trials: object, trial: Any, **_: object) -> None:
        with self._notices.guard(f"Ending the run of {trial}"):
            self._driver(trial)
            self._close(trial, error=RuntimeError())

    def on_experiment_end(self, trials: object, **_: object) -> None:
        """Trials that are still open were interrupted, and a restored sweep continues their runs."""
        for trial in list(self._open):
            self._close(trial, error=KeyboardInterrupt())
        self._closers.finish()
        self._closing = None

    @property
    def _closers(self) -> _Closers:
        self._closing = self._closing or _Closers(self._notices)
        return self._closing

    def _close(self, trial: Any, pruned: bool = False, error: BaseException | None = None) -> None:
        if (driver := self._open.pop(trial, None)) is not None:
            driver.tag_at_close({"pruned": ""} if pruned else {})
            self._closers.close(driver, error)

    # Train

    def after_controller_start(self, train_run_context: Any) -> None:
        config = train_run_context.run_config
        with self._notices.guard("Starting the run"):
            options = replace(self._setup.options, id=self._setup.options.id or config.name)
            if self._arguments.get("dir") is None and (root := runs_under(config)) is not None:
                options = replace(options, root=Setup.of((), dir=root).options.root)
            driver = self._training = Driver(replace(self._setup, options=options).for_one_rank())
            driver.drive()
            driver.begin(0)
            driver.run.log_hparams(train_run_context.train_loop_config or {})
            self._saved = {**driver.state(on_disk=False), "step": int(driver.tags.get(_SAVED_AT, 0))}

    def after_controller_state_update(self, previous_state: object, current_state: Any) -> None:
        """Each time that the workers start, they do so from the last checkpoint."""
        driver, state = self._training, type(current_state).__name__
        if driver is not None and self._saved is not None and state == "SchedulingState":
            if driver.run.step > self._saved["step"]:
                driver.begin_again(self._saved)
        elif driver is not None and state == "ShuttingDownState":
            self._end_training(getattr(current_state.next_state, "training_failed_error", None))

    def after_report(self, training_report: Any, metrics: Sequence[Mapping[str, object]]) -> None:
        """Each report is a step, on which the ranks' values merge."""
        if (driver := self._training) is not None:
            with self._notices.guard("Logging a report"):
                _log(driver, metrics, driver.run.step + 1)
                if training_report.checkpoint is not None:
                    self._saved = driver.state(on_disk=False)
                    driver.tag({_SAVED_AT: str(driver.run.step)})

    async def before_controller_shutdown(self) -> None:
        await asyncio.to_thread(self._end_training, None)

    def before_controller_abort(self) -> None:
        self._end_training(KeyboardInterrupt())

    def _end_training(self, error: BaseException | None) -> None:
        driver, self._training = self._training, None
        if driver is not None:
            with self._notices.guard("Ending the run"):
                driver.close(error)


class _Closers:
    """Closing a run waits for its trackers, which Tune's loop must not. A few runs close at a time."""

    def __init__(self, notices: Notices) -> None:
        self._notices = notices
        self._threads = ThreadPoolExecutor(_CLOSING_AT_ONCE, "ray-closer")
        self._room = threading.Semaphore(2 * _CLOSING_AT_ONCE)
        self._busy: dict[str, threading.Event] = {}

    def close(self, driver: Driver, error: BaseException | None) -> None:
        self._room.acquire()
        self._busy[id := driver.run.id] = threading.Event()
        self._threads.submit(self._close, id, driver, error)

    def _close(self, id: str, driver: Driver, error: BaseException | None) -> None:
        try:
            with self._notices.guard(f"Ending the run of {driver.name}"):
                driver.close(error)
        finally:
            self._busy.pop(id).set()
            self._room.release()

    def wait_for(self, id: str) -> None:
        if (closed := self._busy.get(id)) is not None:
            closed.wait()

    def finish(self) -> None:
        self._threads.shutdown()


def _log(driver: Driver, reports: Sequence[Mapping[str, object]], step: int) -> None:
    """A step that the run has had already shows that the trial has gone back to a checkpoint, or to its beginning."""
    if step <= driver.run.step:
        driver.begin_again({**driver.state(on_disk=False), "step": step - 1})
    steps = step - driver.run.step
    driver.begin_batch()
    driver.land_on(steps)
    for report in reports:
        driver.record(_values({key: one for key, one in report.items() if key not in _RAYS_OWN}, driver), TRAIN)
    driver.end_batch(0, steps)


def _values(report: Mapping[str, Any], driver: Driver, depth: int = 0) -> dict[str, object]:
    """Scripts that were written for Ray's W&B callback report W&B's media. RLlib reports lists of numbers."""
    values: dict[str, object] = {}
    for key, value in report.items():
        if isinstance(value, Mapping) and depth < limits.NESTING:
            values[key] = _values(value, driver, depth + 1)
        elif type(value).__module__.startswith(("wandb.", "unilog.compat.")):
            values |= translate({key: value}, driver.notices)
        elif (
            isinstance(value, list | tuple | np.ndarray)
            and np.ndim(value) == 1
            and np.asarray(value).dtype.kind in "iuf"
        ):
            values[key] = Histogram(value) if len(value) else None
        else:
            values[key] = value
    return values


def _is_stopped_early(trial: Any) -> bool:
    """Whether a scheduler has ended the trial short of its full length. Only Tune's own variables tell."""
    found = next((one for one in callers_in("ray") if "flat_result" in one and "self" in one), None)
    if found is None or trial.should_stop(found["flat_result"]):
        return False
    scheduler = vars(found["self"].scheduler_alg)
    length = scheduler.get("_max_t", scheduler.get("_max_t_attr", float("inf")))
    return "_time_attr" in scheduler and bool(found["flat_result"].get(scheduler["_time_attr"], 0) < length)
