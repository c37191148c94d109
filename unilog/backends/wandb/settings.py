"""The settings that W&B's SDK would have, worked out without importing it, which takes a second of the trainer's."""

from __future__ import annotations

import configparser
import functools
import importlib.util
import netrc
import os
import re
import runpy
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from typing_extensions import Self

INIT_PARAMETERS = (
    "entity", "project", "dir", "id", "name", "notes", "tags", "config", "config_exclude_keys", "config_include_keys",
    "allow_val_change", "group", "job_type", "mode", "force", "anonymous", "reinit", "resume", "resume_from",
    "fork_from", "save_code", "tensorboard", "sync_tensorboard", "monitor_gym", "settings",
)  # fmt: skip
_FROM_OPTIONS = ("mode", "resume", "fork_from", "resume_from")
_RENAMED = {"name": "run_name", "notes": "run_notes", "tags": "run_tags"}
_FROM_SETUP = ("api_key", "base_url", "entity", "project", "mode")
_OLD_SERVICE = "https://api.wandb.ai"


@dataclass(frozen=True)
class Moment:
    """A row of a run, as ``resume_from=`` and ``fork_from=`` name it."""

    run: str
    value: str

    def __str__(self) -> str:
        return f"{self.run}?_step={self.value}"


def _moment(given: Any) -> Moment | None:
    if given is None or hasattr(given, "run"):
        return given and Moment(given.run, str(given.value))
    if isinstance(given, Mapping):
        return Moment(given["run"], str(given["value"]))
    if (found := re.fullmatch(r"([^?]+)\?_step=([\d.]+)", str(given))) is None:
        raise ValueError("it has the form <id>?_step=<step>")
    return Moment(found[1], found[2])


def _resume(given: object) -> object:
    return "auto" if given is True else given or None


def _words(given: object) -> object:
    return given.split(",") if isinstance(given, str) else given


def _server(given: object) -> object:
    if not re.match(r"https?://[^/]", str(given)):
        raise ValueError("it begins with http:// or https://")
    return _sdk_urls().get("normalize_forge_base_url", str)(given).rstrip("/")


class Settings(BaseModel):
    """Those that unilog itself goes by. The SDK checks the others when the run is opened."""

    model_config = ConfigDict(extra="ignore", frozen=True, coerce_numbers_to_str=True, hide_input_in_errors=True)

    mode: Literal["online", "offline", "shared", "disabled", "dryrun", "run"] = "online"
    base_url: Annotated[str, BeforeValidator(_server)]
    api_key: str | None = Field(None, repr=False)
    identity_token_file: str | None = None
    entity: str | None = None
    project: str | None = None
    run_id: str | None = None
    run_name: str | None = None
    run_group: str | None = None
    run_notes: str | None = None
    run_tags: Annotated[tuple[str, ...] | None, BeforeValidator(_words)] = None
    resume: Annotated[Literal["allow", "must", "never", "auto"] | None, BeforeValidator(_resume)] = None
    resume_from: Annotated[Moment | None, BeforeValidator(_moment)] = None
    fork_from: Annotated[Moment | None, BeforeValidator(_moment)] = None
    console: str = "auto"
    https_proxy: str | None = None
    http_proxy: str | None = None
    x_extra_http_headers: Any = Field(None, repr=False)

    @model_validator(mode="after")
    def _begins_in_one_way(self) -> Self:
        if sum(one is not None for one in (self.resume, self.resume_from, self.fork_from)) > 1:
            raise ValueError("give only one of resume, resume_from and fork_from")
        return self


@dataclass(frozen=True, repr=False)
class Found:
    """The settings for `wandb.init(**options)`."""

    settings: Settings
    given: dict[str, Any] = field(default_factory=dict)
    """What the script has set, which another process cannot find by itself."""
    names: frozenset[str] = frozenset()
    """Of all that are set anywhere."""


def find(options: Mapping[str, Any]) -> Found:
    """Raises `ValueError` for settings that the SDK would refuse."""
    script = options.get("settings") or {}
    given = dict(script) if isinstance(script, Mapping) else script.model_dump(include=script.model_fields_set)
    around = _in_environment()
    given = _set_up() | given
    chosen = {name: options[name] for name in _FROM_OPTIONS if options.get(name)}
    everything = {**_in_files(), **around, **{name: one for name, one in given.items() if one is not None}, **chosen}
    try:
        settings = Settings(**{"base_url": _sdk_urls().get("DEFAULT_BASE_URL", _OLD_SERVICE), **everything})
    except ValidationError as error:
        faults = (": ".join([*map(str, fault["loc"]), fault["msg"]]) for fault in error.errors())
        raise ValueError(f"W&B refuses its settings. {'; '.join(faults)}") from None
    return Found(settings, given, frozenset(everything))


def _in_files() -> dict[str, str]:
    """The user's, and then the working folder's."""
    home = Path(os.environ.get("WANDB_CONFIG_DIR") or "~/.config/wandb").expanduser()
    root = Path(os.environ.get("WANDB_DIR") or ".")
    files = configparser.ConfigParser(interpolation=None)
    with suppress(configparser.Error, UnicodeError):  # the SDK passes over such a file too
        files.read([home / "settings", root / (".wandb" if (root / ".wandb").is_dir() else "wandb") / "settings"])
    return dict(files["default"]) if "default" in files else {}


def _in_environment() -> dict[str, str]:
    found = {}
    for variable, value in os.environ.items():
        if variable.startswith("WANDB_") and value:
            name = re.sub("^_", "x_", variable.removeprefix("WANDB_").lower())
            found[_RENAMED.get(name, name)] = value
    return found


def _set_up() -> dict[str, object]:
    """What `wandb.setup` or `wandb.login` was given, if the script has called the SDK. It has no public name."""
    setup = getattr(sys.modules.get("wandb.sdk.wandb_setup"), "_singleton", None)
    if (settings := getattr(setup, "_settings", None)) is None:
        return {}
    read = getattr(setup, "_settings_environ", None) or {}
    found = {}
    for name in settings.model_fields_set.intersection(_FROM_SETUP):
        then, now = (variables.get(f"WANDB_{name.upper()}") for variables in (read, os.environ))
        if getattr(settings, name) != then and now in (None, then):  # a variable that was set since wins
            found[name] = getattr(settings, name)
    return found


@functools.cache
def _sdk_urls() -> dict[str, Any]:
    """The SDK's releases differ in their default server. The small file that knows it runs without the package."""
    with suppress(Exception):
        spec: Any = importlib.util.find_spec("wandb")
        path = Path(spec.origin).parent / "sdk/lib/urls.py"
        if b"DEFAULT_BASE_URL" in path.read_bytes():  # in older releases it lacks that, and imports the package
            return runpy.run_path(str(path))
    return {}


def stored_key(server: str) -> str | None:
    """The one that ``wandb login`` has saved, or that SageMaker has been given."""
    with suppress(OSError):
        if "SM_TRAINING_ENV" in os.environ and (
            found := re.search("WANDB_API_KEY=(.+)", Path("secrets.env").read_text())
        ):
            return found[1].strip()
    usual = [Path.home() / name for name in (".netrc", "_netrc")]
    path = os.environ.get("NETRC") or next(filter(Path.exists, usual), usual[0])
    with suppress(OSError, ValueError, netrc.NetrcParseError):
        logins = netrc.netrc(os.path.expanduser(path))
        for url in (server, _sdk_urls().get("forge_upstream_url", str)(server)):
            if login := logins.authenticators(urlsplit(url).netloc):
                return login[2] or None
    return None
