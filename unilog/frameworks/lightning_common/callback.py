"""The Lightning callback, for both of its import namespaces."""

from __future__ import annotations

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from unilog.driver import TRAIN, Driver, RunPerFold, Scope, State, batch_size, callers_in, guarded
from unilog.frameworks.lightning_common import checkpoints, results
from unilog.run.api import Run

if TYPE_CHECKING:
    from lightning.pytorch import LightningModule, Trainer

PACKAGES = ("lightning", "pytorch_lightning")
_KEY = "unilog"  # in the checkpoint itself: among its callbacks, Lightning would ask for unilog at every load
_RETURNED = TRAIN._replace(unasked=True)
_SPAWNING_LAUNCHERS = ("_MultiProcessingLauncher", "_XLALauncher")
_TUNERS_FILES = (".lr_find_", ".scale_batch_size_")
_UNUSED_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_TRAINER_ARGUMENTS = (
    "max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision", "num_devices", "num_nodes",
    "val_check_interval",
)  # fmt: skip


def _prepare(driver: Driver) -> None:
    driver.drive(counts_updates=True)
    driver.let_travel()


def _has_checkpoint() -> bool:
    """Whether the trainer is going to load one. During `setup`, its `ckpt_path` is not set yet."""
    return any(variables.get("ckpt_path") for variables in callers_in(*PACKAGES))


def _is_cut_short(trainer: Trainer, batches: int) -> bool:
    """Whether training stops within an epoch that has had `batches`."""
    stops = trainer.should_stop or 0 <= trainer.max_steps <= trainer.global_step
    return stops and not trainer.is_last_batch and batches < trainer.num_training_batches


@dataclass(slots=True)
class _Group:
    values: dict[str, object]
    scope: Scope
    weight: int


class _Batch:
    """Keeps a batch's values together, which takes one snapshot for all. Lightning has copied each already."""

    def __init__(self, size: int, global_step: int) -> None:
        self.size = size
        self.global_step = global_step
        self.groups: list[_Group] = []

    def hold(self, name: str, value: object, scope: Scope, weight: int) -> None:
        for group in reversed(self.groups):
            if group.scope == scope and group.weight == weight:
                if name in group.values:  # logged twice: both count, in this order
                    break
                group.values[name] = value
                return
        self.groups.append(_Group({name: value}, scope, weight))


class CallbackBase:
    """Translates the trainer's hooks into calls of the driver. What `self.log` is given comes through a `Tap`."""

    def __init__(self, backends: Any = None, **options: Any) -> None:
        """Takes the arguments of `unilog.attach`. Each new trainer or module that it fits gets a run of its own."""
        self._folds = RunPerFold(Driver.of(backends, options), _prepare)
        _prepare(self.driver)
        self.is_running = False
        """Whether a trainer is in `fit`, `test` or the like."""
        self.phase = "train"
        self._attached = False
        self._taps: dict[str, results.Tap] = {}
        self._loaded: State | None = None  # our part of the checkpoint; empty if it has none
        self._restored: dict[int, State] = {}  # by its id, the module that holds a checkpoint's weights
        self._batch: _Batch | None = None
        self._logs_loss = False

    @property
    def driver(self) -> Driver:
        return self._folds.current

    @property
    def run(self) -> Run:
        """The run of the latest fold."""
        return self.driver.run

    def install(self, trainer: Trainer) -> None:
        self._attached = True
        self.insert_into(trainer)
        self.driver.on_close(functools.partial(self._uninstall, trainer))
        launcher = trainer.strategy.launcher
        if type(launcher).__name__ in _SPAWNING_LAUNCHERS:
            self.driver.patch(launcher, "launch", functools.partial(self._launch, launcher))

    def insert_into(self, trainer: Trainer) -> None:
        trainer.callbacks.insert(0, self)  # so that other callbacks' checkpoints and values see the step as ended
        vars(self).update(dict.fromkeys(_UNUSED_HOOKS))  # Lightning passes over what is not callable

    def _launch(self, launcher: Any, *args: object, **kwargs: object) -> object:
        with self.driver.handover.launching():
            return type(launcher).launch(launcher, *args, **kwargs)

    def _uninstall(self, trainer: Trainer) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        self._untap()

    def _untap(self) -> None:
        while self._taps:
            self._taps.popitem()[1].remove()

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self.driver.handover.arrive()
        self.is_running = True
        if stage == "fit" and not self._attached and not _has_checkpoint():
            self._folds.train(module, trainer)

    @guarded
    def on_save_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, object]) -> None:
        if self.driver.is_open:  # else it is the tuner's, from before training
            checkpoint[_KEY] = self.driver.state()

    @guarded
    def on_load_checkpoint(self, trainer: Trainer, module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if not os.path.basename(trainer.ckpt_path or "").startswith(_TUNERS_FILES):
            self._loaded = checkpoint.get(_KEY, {})

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        if self._attached or self._loaded:
            self._folds.resume(module, trainer)
        else:
            self._folds.train(module, trainer)
        self._begin_training(trainer, module)

    @guarded
    def _begin_training(self, trainer: Trainer, module: LightningModule) -> None:
        taken = results.steps_taken(trainer)
        self.driver.begin(trainer.current_epoch, self._loaded, 0 if self._loaded is None else taken)
        self._loaded = None
        self._restored = {}
        self._logs_loss = False
        self._tap(trainer, "train")
        self._note_hparams(trainer, module)
        self.driver.follow(module, [one for one in trainer.optimizers if getattr(one, "param_groups", None)])
        checkpoints.note_monitors(trainer, self.driver)
        self.driver.plan(trainer.estimated_stepping_batches - taken)
        checkpoints.follow(trainer, self.driver)

    def _note_hparams(self, trainer: Trainer, module: LightningModule) -> None:
        config: dict[str, object] = {}
        for source in (module, trainer.datamodule):
            if getattr(source, "_log_hyperparams", False):
                for key, value in source.hparams.items():  # not `hparams_initial`: a tuner may have set some
                    config[f"datamodule.{key}" if repr(config.get(key, value)) != repr(value) else key] = value
        self.driver.hparams(config)
        parsed = _cli_config(trainer) if "environment" in self.driver.setup.options.capture.words else {}
        in_effect = {name: getattr(trainer, name) for name in _TRAINER_ARGUMENTS}
        self.driver.hparams({**parsed, "trainer": parsed.get("trainer", {}) | in_effect})

    def _tap(self, trainer: Trainer, phase: str) -> None:
        ending = functools.partial(self._end_epoch, trainer) if phase == "train" else lambda: None
        self._taps[phase] = results.Tap(trainer, self, phase, self._logged, ending)

    @guarded
    def _logged(self, tap: results.Tap, result: results.Result, value: object, size: int) -> None:
        batch = self._batch
        weight = size if size > 1 or batch is None else batch.size or 1
        if tap.phase != "train":
            if self.driver.keeps_val_batches and tap.phase == "val" and batch is not None and result.is_tensor:
                batch.hold(results.name_of(result), value, TRAIN, 1)
            if not result.meta.on_epoch:
                series = tap.series_of(result)
                self.driver.evaluated({series.name: series.value_of(result, value)}, series.scope, weight)
        elif result.meta.on_step:
            series = tap.series_of(result)
            self._logs_loss |= series.is_loss
            if batch is None:
                self.driver.record({series.name: series.value_of(result, value)}, series.scope, weight)
            else:
                batch.hold(series.name, series.value_of(result, value), series.scope, weight)

    def _take_batch(self) -> _Batch | None:
        batch = self._batch
        self._batch = None
        return batch

    @guarded
    def on_train_batch_start(self, trainer: Trainer, module: object, batch: object, batch_idx: int) -> None:
        self.driver.begin_batch(trainer.current_epoch)
        self.driver.remember(batch, trainer.current_epoch, batch_idx)
        self._batch = _Batch(batch_size(batch), trainer.global_step)

    @guarded
    def on_train_batch_end(
        self, trainer: Trainer, module: object, outputs: object, batch: object, *_: object, **__: object
    ) -> None:
        held = self._take_batch()
        if held is None:  # the loader gave None, so the batch never started
            return
        driver = self.driver
        for group in held.groups:
            driver.record(group.values, group.scope, group.weight)
        if not self._logs_loss and isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            scale = trainer.accumulate_grad_batches  # Lightning has divided by it
            driver.record({"loss": outputs["loss"] * scale}, _RETURNED, held.size or 1)
        updated = trainer.global_step != held.global_step or driver.has_updated()  # AMP may skip the update
        driver.end_batch(held.size, int(updated), batch, outputs)

    @guarded
    def _end_epoch(self, trainer: Trainer) -> None:
        self._batch = None
        values = (({one.name: one.value}, one.scope, one.weight) for one in self._taps["train"].epoch_values())
        self.driver.end_epoch(values, _is_cut_short(trainer, trainer.fit_loop.batch_idx + 1))

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.phase = "val"
        if not trainer.sanity_checking:
            self._begin_evaluation(trainer, module, "val")

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.phase = "test"
        self._begin_evaluation(trainer, module, "test")

    def on_predict_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.phase = "predict"

    def _begin_evaluation(self, trainer: Trainer, module: LightningModule, phase: str) -> None:
        self._folds.return_to(module)
        self._begin_pass(trainer, module, phase)

    @guarded
    def _begin_pass(self, trainer: Trainer, module: LightningModule, phase: str) -> None:
        fitting = trainer.state.fn == "fit"
        if self._loaded is not None:
            self._restored = {id(module): self._loaded}
        self.driver.begin_evaluation(None if fitting else self._restored.get(id(module)))
        if not fitting and not self.run.step:
            self._note_hparams(trainer, module)
        self._tap(trainer, phase)

    @guarded
    def on_validation_batch_start(
        self, trainer: Trainer, module: object, batch: object, *_: object, **__: object
    ) -> None:
        self._batch = _Batch(batch_size(batch), trainer.global_step)

    on_test_batch_start = on_validation_batch_start

    @guarded
    def on_validation_batch_end(self, *_: object, **__: object) -> None:
        if (held := self._take_batch()) is not None:
            self.driver.val_batch((group.values, group.weight) for group in held.groups)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._end_evaluation("val")

    def on_test_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._end_evaluation("test")

    @guarded
    def _end_evaluation(self, phase: str) -> None:
        self.phase = "train"
        if (tap := self._taps.pop(phase, None)) is not None:
            tap.remove()
            for one in tap.epoch_values():
                self.driver.evaluated({one.name: one.value}, one.scope, one.weight)
            self.driver.end_evaluation()

    def teardown(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._finish(None)

    def on_exception(self, trainer: Trainer, module: LightningModule, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None) -> None:
        self._untap()
        self.is_running = False
        self.phase = "train"
        self._loaded = None
        self._batch = None
        self.driver.stop_following()
        self.driver.finish(error)


def _cli_config(trainer: Any) -> dict[str, Any]:
    """What LightningCLI has parsed, with its defaults and links filled in. Empty if there is none."""
    found = [one.config for one in trainer.callbacks if _is_a(one, "SaveConfigCallback")]
    for variables in callers_in(*PACKAGES):  # with that callback turned off, only this tells
        cli: Any = variables.get("self")
        if _is_a(cli, "LightningCLI"):
            found.append(cli.config.get(str(cli.subcommand), cli.config))
    if not found:
        return {}
    return {name: value for name, value in found[0].as_dict().items() if name != "config"}  # the files' paths


def _is_a(thing: object, class_name: str) -> bool:
    """`isinstance` by name, since Lightning has two import namespaces."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)
