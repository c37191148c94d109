"""The keras-tuner trial that a `fit` belongs to. The tuner tells its users' callbacks nothing of it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from unilog.driver import Driver, RunPerFold, callers_in

_UNNAMED = "untitled_project"


@dataclass(frozen=True)
class Trial:
    """One execution of a trial."""

    tuner: Any
    trial: Any
    execution: int

    @classmethod
    def in_progress(cls) -> Trial | None:
        execution = 0
        for variables in callers_in("keras_tuner"):
            if isinstance(number := variables.get("execution"), int):
                execution = number
            if {"self", "trial", "fit_args"} <= variables.keys():  # the search, which is outside the executions
                return cls(variables["self"], variables["trial"], execution)
        return None

    def begin(self, folds: RunPerFold, model: object) -> None:
        """Give it a run of its own, which ends with it."""
        label = str(self.trial.trial_id)
        if getattr(self.tuner, "executions_per_trial", 1) > 1:
            label += f"-{self.execution}"
        search = self.tuner.project_name
        if search == _UNNAMED:  # its first run names it, so that it differs from other searches
            search = vars(self.tuner).setdefault("unilog_group", folds.current.name)
        folds.train_trial(model, label, search)
        folds.current.hparams(self.trial.hyperparameters.values)
        _close_with_trial(folds.current, self.tuner)


def _close_with_trial(driver: Driver, tuner: Any) -> None:
    """The tuner swallows a trial's error, so only the trial's status tells of it."""
    end_trial = tuner.on_trial_end

    def on_trial_end(trial: Any) -> object:
        driver.abandon(None if trial.status == "COMPLETED" else RuntimeError(trial.message))
        return end_trial(trial)

    driver.patch(tuner, "on_trial_end", on_trial_end)
