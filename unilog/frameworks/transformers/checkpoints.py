"""Tells the driver of the checkpoints that Hugging Face's `Trainer` saves."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from unilog.driver import Driver, Verdict, guarded
from unilog.frameworks.transformers.adapter import Callback


class Saves(TrainerCallback):  # type: ignore[misc]
    """The callback that hears of checkpoints. It comes after `main`, whose driver may be a trial's."""

    def __init__(self, main: Callback, wait_for_ranks: Callable[[], None]) -> None:
        self._main = main
        self._wait_for_ranks = wait_for_ranks
        self._loaded: Path | None = None
        self._saving: Path | None = None

    @property
    def driver(self) -> Driver:
        return self._main.driver

    def load_checkpoint(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        self._loaded = Path(str(args[0] if args else kwargs.get("resume_from_checkpoint")))
        return original(*args, **kwargs)

    def save_model(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        """No callback is told a checkpoint's folder."""
        self._saving = Path(str(args[0] if args else kwargs.get("output_dir")))
        return original(*args, **kwargs)

    @guarded
    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object
    ) -> None:
        resumed = self._loaded if state.global_step else None
        self._loaded = None
        home = Path(args.output_dir) if resumed is None else resumed.parent
        ahead = self.driver.run.step - state.global_step
        if self.driver.checkpoints is not None:
            self.driver.checkpoints.begin(
                resumed, _verdict(args, state), lambda which, step: home / f"checkpoint-{step - ahead}"
            )

    def on_save(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        self._wait_for_ranks()  # each writes files of its own, and every one must get here
        self._saved(args, state)

    def save_on_signal(self, trainer: Trainer, original: Callable[[], None]) -> None:
        """``enable_jit_checkpoint`` saves with no `on_save`. Ranks may do so on different steps, so none waits."""
        original()
        self._saved(trainer.args, trainer.state)

    @guarded
    def _saved(self, args: TrainingArguments, state: TrainerState) -> None:
        if self.driver.checkpoints is not None and self._saving is not None:
            self.driver.checkpoints.saved(self._saving, _verdict(args, state), step=self.driver.run.step)


def _verdict(args: TrainingArguments, state: TrainerState) -> Verdict:
    if args.metric_for_best_model is None:
        return None
    return Path(state.best_model_checkpoint or "").name == f"checkpoint-{state.global_step}"


def follow(trainer: Trainer, main: Callback) -> None:
    driver = main.driver
    saves = Saves(main, trainer.accelerator.wait_for_everyone)
    trainer.callback_handler.callbacks.insert(1, saves)
    driver.on_close(lambda: trainer.remove_callback(saves))
    driver.wrap(trainer, "save_model", saves.save_model)
    driver.wrap(trainer, "_load_from_checkpoint", saves.load_checkpoint)
    for callback in trainer.callback_handler.callbacks:
        if (manager := getattr(callback, "jit_manager", None)) is not None:
            driver.wrap(manager, "execute_jit_checkpoint", functools.partial(saves.save_on_signal, trainer))
            driver.hide_in_copies(manager, ["execute_jit_checkpoint"])
