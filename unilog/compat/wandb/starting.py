"""Turns the arguments of ``wandb.init`` into a run."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from unilog.backends import Backend, WandB
from unilog.compat.wandb.dicts import as_dict
from unilog.compat.wandb.runs import Error, Run
from unilog.driver import StandInDriver
from unilog.driver.stand_in import has_run
from unilog.run.options import chosen_backends, is_disabled

_VARIABLES = {
    "project": "WANDB_PROJECT", "name": "WANDB_NAME", "id": "WANDB_RUN_ID", "group": "WANDB_RUN_GROUP",
    "resume": "WANDB_RESUME",
}  # fmt: skip
_LABELS = ("job_type", "notes")  # tags, for the backends that have no such field
_FOR_WANDB = ("entity", "mode", "settings", "save_code", "force", "anonymous", *_LABELS)
_OWN = ("config", "config_include_keys", "config_exclude_keys", "allow_val_change", "resume")
_USE_WRITER = "Import SummaryWriter from unilog.compat, and give it backends=."
_USE_CHECKPOINT = "Keep wandb.run.run.state_dict() in your checkpoint, and load that."
_UNKEPT = {
    "sync_tensorboard": _USE_WRITER,
    "tensorboard": _USE_WRITER,
    "monitor_gym": "Log the files with wandb.Video.",
    "resume_from": _USE_CHECKPOINT,
    "fork_from": _USE_CHECKPOINT,
}


def finishes_earlier(reinit: object) -> bool:
    """In a notebook, that is W&B's default."""
    return reinit in (True, "finish_previous") or (reinit in (None, "default") and "ipykernel" in sys.modules)


def start(backends: object, arguments: Mapping[str, Any]) -> Run:
    """Start a run from the arguments of `init`. What W&B has no meaning for goes to `unilog.start`."""
    given = {name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))}
    given |= {name: value for name, value in arguments.items() if value is not None}
    options = {name: value for name, value in given.items() if name not in (*_FOR_WANDB, *_OWN, *_UNKEPT)}
    config = _config(given)
    if given.get("mode") == "disabled":
        driver = StandInDriver.start([], options, disabled=True)
    else:
        remarks = [f"{name}= has no effect here. {advice}" for name, advice in _UNKEPT.items() if given.get(name)]
        remarks += _settle_id(options, given.get("resume"))
        chosen = [_told(backend, given) for backend in chosen_backends(backends, "wandb")]
        labels = {name: str(given[name]) for name in _LABELS if name in given}
        driver = StandInDriver.start(chosen, options, "replaced", labels)
        for remark in remarks:
            driver.notices.warn(("init", remark), f"wandb.init: {remark}")
    return Run(driver, config, _swept())


def _config(given: Mapping[str, Any]) -> dict[str, object]:
    config = as_dict(given.get("config"))
    wanted = given.get("config_include_keys", config)
    return {
        key: value for key, value in config.items() if key in wanted and key not in given.get("config_exclude_keys", ())
    }


def _settle_id(options: dict[str, Any], resume: object) -> list[str]:
    """Only `resume` continues a run. Returns what the user should know."""
    id = options.get("id")
    if id is None:
        return ["resume= needs id=, so this is a new run."] if resume in (True, "auto", "must") else []
    if not has_run(options):
        if resume == "must" and not is_disabled():
            raise Error(f"resume='must', but there is no run folder with the id {id!r}. Give its project= and dir=.")
        return []
    if resume == "never":
        raise Error(f"resume='never', but a run with the id {id!r} exists.")
    if resume:
        return []
    del options["id"]
    return [f"A run with the id {id!r} exists, so this one gets another. To continue it, give resume='allow'."]


def _told(backend: Backend, given: Mapping[str, Any]) -> Backend:
    """W&B's backend gets the arguments that only it has a use for. Its own settings win."""
    if not isinstance(backend, WandB):
        return backend
    passed: dict[str, Any] = {"output": True} | {name: given[name] for name in _FOR_WANDB if name in given}
    return type(backend)(**passed | {name: getattr(backend, name) for name in backend.model_fields_set})


def _swept() -> dict[str, object]:
    """What a sweep has chosen for this trial. W&B's backend has opened the trial's run by now."""
    trial = getattr(sys.modules.get("wandb"), "run", None)
    if trial is None or not os.environ.get("WANDB_SWEEP_ID"):
        return {}
    return dict(trial.config)
