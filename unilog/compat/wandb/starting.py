"""Turns the arguments of ``wandb.init``, and the ``WANDB_*`` variables, into a run."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.backends import Backend, WandB
from unilog.backends.errors import CredentialsError
from unilog.backends.wandb.account import Account, CannotAskError
from unilog.compat.sdks import backends_for, loaded
from unilog.compat.takeover import take_over_writers
from unilog.compat.wandb.dicts import as_dict
from unilog.compat.wandb.runs import Error, Given, Run
from unilog.driver import Member, StandInDriver
from unilog.driver.stand_in import has_run, parsed
from unilog.run.ending.launcher import is_launched
from unilog.run.options import is_disabled
from unilog.util import config

_VARIABLES = {
    "project": "WANDB_PROJECT", "name": "WANDB_NAME", "id": "WANDB_RUN_ID", "group": "WANDB_RUN_GROUP",
    "resume": "WANDB_RESUME", "mode": "WANDB_MODE", "entity": "WANDB_ENTITY", "job_type": "WANDB_JOB_TYPE",
    "notes": "WANDB_NOTES", "tags": "WANDB_TAGS", "resume_from": "WANDB_RESUME_FROM", "fork_from": "WANDB_FORK_FROM",
    "sync_tensorboard": "WANDB_SYNC_TENSORBOARD",
}  # fmt: skip
_SETTINGS = {"run_name": "name", "run_id": "id", "run_group": "group", "run_tags": "tags", "run_notes": "notes"}
_LABELS = ("job_type", "notes")  # tags, for the backends that have no such field
_FOR_WANDB = ("entity", "mode", "settings", "save_code", "force", "anonymous", *_LABELS)
_OWN = (
    "config", "config_include_keys", "config_exclude_keys", "allow_val_change", "resume", "resume_from", "fork_from",
    "sync_tensorboard", "tensorboard", "monitor_gym", "magic",
)  # fmt: skip
_MOMENT = re.compile(r"(.+)\?_step=(\d+)")


class Settings(dict[str, Any]):
    """W&B's settings. Those that say which run this is hold for every backend, and W&B's gets the rest."""

    def __init__(self, **settings: object) -> None:
        super().__init__(settings)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)

    __setattr__ = dict.__setitem__


def finishes_earlier(reinit: object, earlier: Run) -> bool:
    """In a notebook, that is W&B's default. A sweep's agent ends each trial before the next."""
    is_default = reinit in (None, "default") and "ipykernel" in sys.modules
    return reinit in (True, "finish_previous") or is_default or earlier.given.trial != trial()


def trial() -> tuple[str | None, ...]:
    names = ("WANDB_SWEEP_ID", "WANDB_RUN_ID", "WANDB_SWEEP_PARAM_PATH")
    return tuple(map(os.environ.get, names)) if os.environ.get(names[0]) else ()


def start(backends: object, arguments: Mapping[str, Any], alone: bool) -> Run:
    """Start a run from the arguments of `init`. What W&B has no meaning for goes to `unilog.start`."""
    given = _with_variables(arguments)
    options = {name: value for name, value in given.items() if name not in (*_FOR_WANDB, *_OWN)}
    told = Given(
        _config(given), tags=tuple(given.get("tags", ())), settings=given.get("settings", {}), trial=trial(),
        **{name: given[name] for name in ("project", "name", "entity", "group", "mode", *_LABELS) if name in given},
    )  # fmt: skip
    member = Member("wandb", "replaced")
    if told.mode == "disabled":
        driver = StandInDriver.start(member, [], options, disabled=True)
    else:
        chosen = [_told(backend, given) for backend in backends_for("wandb", backends)]
        remarks = ["monitor_gym= has no effect here. Log the files with wandb.Video."] * bool(given.get("monitor_gym"))
        state = _place_to_go_on_from(given, options, chosen, remarks)
        labels = {name: str(given[name]) for name in _LABELS if name in given}
        driver = StandInDriver.start(member, chosen, options, labels, alone=alone or state is not None)
        if state is not None:
            driver.run.load_state_dict(state)
        for remark in remarks:
            driver.notices.warn(("init", remark), f"wandb.init: {remark}")
    told.swept = _swept()
    if given.get("sync_tensorboard") or given.get("tensorboard"):
        take_over_writers(lambda: not (driver.has_left or driver.is_disabled))
    return Run(driver, told)


def _with_variables(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """An argument wins over a setting, and that over a variable."""
    given: dict[str, Any] = {
        name: value for name, variable in _VARIABLES.items() if (value := os.environ.get(variable))
    }
    if "tags" in given:
        given["tags"] = [tag.strip() for tag in given["tags"].split(",") if tag.strip()]
    if given.get("sync_tensorboard", "").lower() in ("0", "false"):
        del given["sync_tensorboard"]
    if os.environ.get("WANDB_DISABLED", "").lower() in ("1", "true"):
        given["mode"] = "disabled"
    if os.environ.get("WANDB_DIR") and not config.load().setting("dir"):
        given["dir"] = os.path.join(os.environ["WANDB_DIR"], "runs")
    settings = arguments.get("settings") or {}
    settings = dict(settings if isinstance(settings, Mapping) else settings.model_dump(exclude_unset=True))
    for name in [name for name in settings if _SETTINGS.get(name, name) in _VARIABLES]:
        given[_SETTINGS.get(name, name)] = settings.pop(name)
    given |= {name: value for name, value in arguments.items() if value is not None} | {"settings": settings}
    if is_launched():  # the script means a place for W&B's own files, and the command has said where runs go
        given.pop("dir", None)
    if isinstance(given.get("tags"), str):
        given["tags"] = [given["tags"]]
    if "mode" in given:
        given["mode"] = str(given["mode"]).strip().lower()
    return {name: value for name, value in given.items() if value is not None}


def _config(given: Mapping[str, Any]) -> dict[str, object]:
    own = as_dict(given.get("config"))
    wanted = given.get("config_include_keys", own)
    files = [
        *filter(os.path.isfile, ["config-defaults.yaml"]),
        *filter(None, os.environ.get("WANDB_CONFIG_PATHS", "").split(",")),
    ]
    defaults = {key: value for file in files for key, value in as_dict(file).items()}
    return defaults | {
        key: value for key, value in own.items() if key in wanted and key not in given.get("config_exclude_keys", ())
    }


def _place_to_go_on_from(
    given: Mapping[str, Any], options: dict[str, Any], backends: list[Backend], remarks: list[str]
) -> dict[str, object] | None:
    """Settle the `id` among the `options`. Returns a checkpoint's state, if the run begins as if it had loaded that."""
    for how in ("resume_from", "fork_from"):
        if how in given:
            if (moment := _MOMENT.fullmatch(str(given[how]))) is None:
                raise Error(f"{how}= has the form '<id>?_step=<step>', not {given[how]!r}.")
            options.update({"id": moment[1]} if how == "resume_from" else {"fork": True})
            return _state(moment[1], int(moment[2]), options)
    id, resume = options.get("id"), given.get("resume")
    if id is None:
        remarks += ["resume= needs id=, so this is a new run."] * (resume in (True, "auto", "must"))
    elif has_run(options):
        if resume == "never":
            raise Error(f"resume='never', but a run with the id {id!r} exists.")
        if not resume and not trial():
            del options["id"]
            remarks.append(
                f"A run with the id {id!r} exists, so this one gets another. To continue it, give resume='allow'."
            )
    elif resume and resume != "never" and not is_disabled():
        if (step := _last_step_on_wandb(id, options, backends)) is not None:
            return _state(id, step, options)
        if resume == "must":
            raise Error(f"resume='must', but there is no run with the id {id!r}. Give its project= and dir=.")
    return None


def _state(id: str, step: int, options: Mapping[str, Any]) -> dict[str, object]:
    project = parsed((), options).default_project()
    return {"id": id, "project": project, "name": options.get("name") or id, "step": step, "epoch": 0}


def _last_step_on_wandb(id: str, options: Mapping[str, Any], backends: list[Backend]) -> int | None:
    """Of a run whose folder is not here. None if W&B does not have it, or does not say."""
    project = parsed((), options).default_project()
    for settings in (backend.model_extra or {} for backend in backends if isinstance(backend, WandB)):
        with suppress(CannotAskError, CredentialsError, OSError):
            account = Account.load(settings)
            entity = settings.get("entity") or account.settings.entity
            if (
                account.online
                and (found := account.look_up(entity, settings.get("project") or project, id))
                and found.rows
            ):
                return found.last_row.reach if found.last_row.reach >= 0 else found.rows - 1
    return None


def _told(backend: Backend, given: Mapping[str, Any]) -> Backend:
    """W&B's backend gets the arguments that only it has a use for. Its own settings win."""
    if not isinstance(backend, WandB):
        return backend
    passed: dict[str, Any] = {"output": True} | {
        name: given[name] for name in _FOR_WANDB if given.get(name) not in (None, {})
    }
    passed |= {name: str(given[name]) for name in ("project", "name") if name in given}
    return type(backend)(**passed | {name: getattr(backend, name) for name in backend.model_fields_set})


def _swept() -> dict[str, object]:
    """What a sweep has chosen for this trial: in the agent's file, and in the run that W&B's backend has opened."""
    if not trial():
        return {}
    path = os.environ.get("WANDB_SWEEP_PARAM_PATH")
    opened = getattr(loaded("wandb"), "run", None)
    return (as_dict(path) if path and Path(path).is_file() else {}) | ({} if opened is None else dict(opened.config))
