"""The Lightning callback, for both of its import namespaces."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from unilog.api import Run
from unilog.frameworks import lightning_results as results
from unilog.frameworks.driver import Driver, Setup, batch_size, guarded, note_hparams
from unilog.frameworks.lightning_spawn import Handover
from unilog.frameworks.torch import as_optimizers, follow
from unilog.journal.calls import TRAIN, Scope

_KEY = "unilog"  # in the checkpoint itself: among its callbacks, Lightning would ask for unilog at every load
_RETURNED = TRAIN._replace(unasked=True)
_UNUSED_HOOKS = ("on_before_zero_grad", "on_before_backward", "on_after_backward", "on_before_optimizer_step")
_TRAINER_ARGUMENTS = (
    "max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision", "num_devices", "num_nodes",
    "val_check_interval",
)  # fmt: skip


class CallbackBase:
    def __init__(self, backends: Any = None, **same: Any) -> None:
        """Takes the arguments of `unilog.attach`. The run is in `run`."""
        setup = backends if isinstance(backends, Setup) else Setup.of(backends, **same)
        self.run: Run = setup.run
        self._driver = Driver(setup, counts_updates=True)
        self._handover = Handover(self.run)
        self._taps: dict[str, results.Tap] = {}
        self._saved: Mapping[str, Any] | None = None
        self._restored = False
        self._pending: dict[tuple[Scope, int], dict[str, Any]] | None = None  # the batch in progress
        self._size = 0
        self._global_step = 0
        self._logs_loss = False

    def install(self, trainer: Any) -> None:
        trainer.callbacks.insert(0, self)  # so that other callbacks' checkpoints and values see the step as ended
        self.run._on_close.append(functools.partial(self._uninstall, trainer))
        self._handover.install(trainer)
        vars(self).update(dict.fromkeys(_UNUSED_HOOKS))  # Lightning passes over what is not callable

    def _uninstall(self, trainer: Any) -> None:
        trainer.callbacks = [callback for callback in trainer.callbacks if callback is not self]
        self._untap()

    def _untap(self) -> None:
        while self._taps:
            self._taps.popitem()[1].remove()

    def setup(self, trainer: Any, module: Any, stage: str) -> None:
        self._handover.arrive()

    @guarded
    def on_save_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        if self.run._outlet is not None:  # else it is the tuner's, from before training
            checkpoint[_KEY] = self._driver.state()

    @guarded
    def on_load_checkpoint(self, trainer: Any, module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved, self._restored = checkpoint.get(_KEY), True

    @guarded
    def on_train_start(self, trainer: Any, module: Any) -> None:
        taken = results.steps_taken(trainer)
        self._driver.begin(trainer.current_epoch, self._saved, taken if self._restored else 0)
        self._saved, self._restored, self._logs_loss = None, False, False
        self._tap(trainer, "train")
        self._note_hparams(trainer, module)
        follow(self.run, module, as_optimizers([one for one in trainer.optimizers if getattr(one, "param_groups", 0)]))
        self._driver.watch(module)
        self._driver.plan(trainer.estimated_stepping_batches - taken)

    def _note_hparams(self, trainer: Any, module: Any) -> None:
        config: dict[str, Any] = {}
        for source in (module, trainer.datamodule):
            if getattr(source, "_log_hyperparams", False):
                for key, value in source.hparams_initial.items():
                    config[f"datamodule.{key}" if repr(config.get(key, value)) != repr(value) else key] = value
        note_hparams(self.run, config)
        note_hparams(self.run, {"trainer": {name: getattr(trainer, name) for name in _TRAINER_ARGUMENTS}})

    def _tap(self, trainer: Any, phase: str) -> None:
        ending = self._end_epoch if phase == "train" else lambda: None
        self._taps[phase] = results.Tap(trainer, phase, self._logged, ending)

    @guarded
    def _logged(self, tap: results.Tap, result: Any, value: Any, size: int) -> None:
        weight = size if size > 1 else self._size or 1
        if tap.phase != "train":
            if self.run._keeps_val_batches and tap.phase == "val" and self._pending is not None and result.is_tensor:
                self._hold(Scope("val_batch", "point"), 1, results.name_of(result), value)
            if not result.meta.on_epoch:
                name, value, scope = tap.step_value(result, value)
                self._driver.evaluated({name: value}, scope, weight)
        elif result.meta.on_step:
            name, value, scope = tap.step_value(result, value)
            self._logs_loss = self._logs_loss or "loss" in name.lower()
            self._hold(scope, weight, name, value)

    def _hold(self, scope: Scope, weight: int, name: str, value: Any) -> None:
        """Keep a batch's values together, which takes one snapshot for all. Lightning has copied each already."""
        if self._pending is None or name in (values := self._pending.setdefault((scope, weight), {})):
            self.run._record({name: value}, scope, weight)
        else:
            values[name] = value

    @guarded
    def on_train_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._driver.begin_batch(trainer.current_epoch)
        self._pending, self._size = {}, batch_size(batch)
        self._global_step = trainer.global_step

    @guarded
    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *_: Any, **__: Any) -> None:
        pending, self._pending = self._pending, None
        if pending is None:  # the loader gave None, so the batch never started
            return
        for (scope, weight), values in pending.items():
            self.run._record(values, scope, weight)
        if not self._logs_loss and isinstance(outputs, Mapping) and outputs.get("loss") is not None:
            scale = trainer.accumulate_grad_batches  # Lightning has divided by it
            self.run._record({"loss": outputs["loss"] * scale}, _RETURNED, self._size or 1)
        updated = trainer.global_step != self._global_step or self._driver.has_updated()  # AMP may skip the update
        self._driver.end_batch(self._size, int(updated), batch, outputs)

    @guarded
    def _end_epoch(self) -> None:
        self._pending = None
        self._driver.leave_step()
        if self.run._epoch_has_steps():  # a resumed trainer ends its checkpoint's epoch a second time
            for values, scope, weight in self._taps["train"].epoch_values():
                self.run._record(values, scope, weight)
            self._driver.end_epoch()

    @guarded
    def on_validation_start(self, trainer: Any, module: Any) -> None:
        if not trainer.sanity_checking:
            self._begin_evaluation(trainer, module, "val")

    @guarded
    def on_test_start(self, trainer: Any, module: Any) -> None:
        self._begin_evaluation(trainer, module, "test")

    def _begin_evaluation(self, trainer: Any, module: Any, phase: str) -> None:
        if trainer.state.fn != "fit":
            saved, self._saved = self._saved, None
            if saved and self.run._outlet is None:  # joins the checkpoint's run, and takes nothing back
                self.run._take_identity(saved)
            self.run._open()
            if saved and self.run.step < saved["step"]:
                self.run._open(saved["step"], saved["epoch"])
            if not self.run.step:
                self._note_hparams(trainer, module)
        self._tap(trainer, phase)

    @guarded
    def on_validation_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._pending, self._size = {}, batch_size(batch)

    @guarded
    def on_validation_batch_end(self, *_: Any, **__: Any) -> None:
        pending, self._pending = self._pending, None
        for values in (pending or {}).values():
            self.run._record_val_batch(values)

    @guarded
    def on_test_batch_start(self, trainer: Any, module: Any, batch: Any, *_: Any, **__: Any) -> None:
        self._size = batch_size(batch)

    def on_validation_end(self, trainer: Any, module: Any) -> None:
        self._end_evaluation("val")

    def on_test_end(self, trainer: Any, module: Any) -> None:
        self._end_evaluation("test")

    @guarded
    def _end_evaluation(self, phase: str) -> None:
        if (tap := self._taps.pop(phase, None)) is not None:
            tap.remove()
            for values, scope, weight in tap.epoch_values():
                self._driver.evaluated(values, scope, weight)

    def teardown(self, trainer: Any, module: Any, stage: str) -> None:
        self._finish(None)

    def on_exception(self, trainer: Any, module: Any, exception: BaseException) -> None:
        self._finish(exception)

    def _finish(self, error: BaseException | None) -> None:
        self._untap()
        self._saved, self._restored, self._pending = None, False, None
        self.run._probes.release()
        if not self._handover.depart(error):
            self._driver.finish(error)
