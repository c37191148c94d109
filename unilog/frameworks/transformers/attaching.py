"""What `attach` and ``report_to="unilog"`` do to a `Trainer`: they add the callback, and wrap some methods."""

from __future__ import annotations

import copy
import functools
import itertools
from collections.abc import Callable

from transformers import Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.integration_utils import INTEGRATION_TO_CALLBACK

from unilog.driver import Driver, callers_in, guarded
from unilog.frameworks import attach
from unilog.frameworks.transformers import checkpoints, facts, trl
from unilog.frameworks.transformers.adapter import Callback
from unilog.run.api import Run

_NO_PROJECT = "huggingface"  # the default of the argument `project`


class UnilogReporter(TrainerCallback):  # type: ignore[misc]
    """What ``report_to="unilog"`` builds. It attaches to the trainer, with the backends of ``UNILOG_BACKENDS``."""

    run: Run

    def on_init_end(self, args: TrainingArguments, *_: object, **__: object) -> None:
        owners = (variables.get("self") for variables in callers_in("transformers"))  # callbacks are not given it
        trainer = next(owner for owner in owners if isinstance(owner, Trainer))
        project = getattr(args, "project", _NO_PROJECT)
        self.run = attach(trainer, project=None if project == _NO_PROJECT else project)


INTEGRATION_TO_CALLBACK["unilog"] = UnilogReporter


class _Methods:
    """Wraps those of a trainer's methods that no callback hears of. Each gets the original first."""

    def __init__(self, callback: Callback) -> None:
        self._callback = callback
        self.driver = callback.driver
        self._trials = itertools.count()
        self.driver.on_close(self._end_trial)

    def train(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        callback = self._callback
        self._end_trial()
        if (trial := kwargs.get("trial", args[1] if len(args) > 1 else None)) is not None:
            self._begin_trial(getattr(trial, "number", next(self._trials)))
        with callback.driver.finishing(), callback.training():
            return original(*args, **kwargs)

    def hyperparameter_search(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        try:
            return original(*args, **kwargs)
        except BaseException as error:
            self._end_trial(error)
            raise
        finally:
            self._end_trial()

    @guarded
    def _begin_trial(self, number: object) -> None:
        own = self.driver
        own.finish()  # so that the user's own run leaves nothing, unless it is used
        trial = Driver(own.setup.sibling(f"{own.name}-{number}", own.setup.group or own.name))
        trial.drive()
        self._callback.driver = trial

    def _end_trial(self, error: BaseException | None = None) -> None:
        """Close the trial's run once the next begins or the search is over. It may be evaluated after its training."""
        if self._callback.driver is not self.driver:
            self._callback.driver.abandon(error)
            self._callback.driver = self.driver


def hook(trainer: Trainer, driver: Driver) -> None:
    driver.drive()
    for name in driver.backend_names & set(trainer.args.report_to or ()):
        message = f"{name!r} is in report_to as well, so it gets two runs. Set report_to='none'."
        driver.notices.warn(("report_to", name), message)
    if driver.setup.options.name is None and (run_name := facts.run_name(trainer.args)):
        driver.rename(run_name)

    callback = Callback(driver)
    if trainer.train_dataset is None:  # else a checkpoint's weights are only the start of other training
        callback.note_weights(getattr(trainer.model, "name_or_path", None))
    trainer.callback_handler.callbacks = [callback, *trainer.callback_handler.callbacks]  # it may be going through them
    driver.on_close(lambda: trainer.remove_callback(callback))

    methods = _Methods(callback)
    wrappers: dict[str, Callable[..., object]] = {
        "train": methods.train,
        "hyperparameter_search": methods.hyperparameter_search,
        "training_step": callback.training_step,
        "save_model": callback.save_model,
        "_load_from_checkpoint": callback.load_checkpoint,
    }
    for name, wrapper in wrappers.items():
        driver.wrap(trainer, name, wrapper)
    trl.follow(trainer, callback)
    if driver.setup.checkpoints:
        checkpoints.follow(trainer, callback)
    driver.hide_in_copies(trainer, list(wrappers), functools.partial(_users_callbacks, trainer))


def _users_callbacks(trainer: Trainer) -> dict[str, object]:
    handler = copy.copy(trainer.callback_handler)
    handler.callbacks = [
        one for one in handler.callbacks if not isinstance(one, Callback | checkpoints.Saves | trl.Extras)
    ]
    return {"callback_handler": handler}
