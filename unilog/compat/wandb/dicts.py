"""``wandb.config`` and ``wandb.summary``: dicts whose keys are attributes too, and whose changes are logged."""

from __future__ import annotations

import json
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from unilog.loggables import device
from unilog.loggables.hparams import flatten

Changes = dict[str, object]


class Logged(Mapping[str, Any]):
    """Reads from `items`, and tells `on_change` of what is written. Keys that are `locked` keep their values."""

    _items: dict[str, Any]
    _on_change: Callable[[Changes], None] | None
    _locked: Container[str]
    _told: dict[str, object]  # the sections and lists, as they were when `on_change` last heard of them

    def __init__(
        self, items: dict[str, Any], on_change: Callable[[Changes], None] | None = None, locked: Container[str] = ()
    ) -> None:
        vars(self).update(_items=items, _on_change=on_change, _locked=locked, _told={})

    def __getitem__(self, key: str) -> Any:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __getattr__(self, key: str) -> Any:
        if key not in vars(self).get("_items", ()):
            raise AttributeError(f"wandb.{type(self).__name__.lower()} has no {key!r}.")
        return self[key]

    def __setitem__(self, key: str, value: object) -> None:
        self.update({key: value})

    __setattr__ = __setitem__

    def __repr__(self) -> str:
        return repr(dict(self))

    def __reduce__(self) -> tuple[object, ...]:
        """A copy, as in a checkpoint or a loader's worker, logs nothing."""
        return type(self), (dict(self),)

    def update(self, d: object = None, allow_val_change: bool | None = None, **more: object) -> None:
        """Add or change values."""
        changes = {key: _copied(value) for key, value in (as_dict(d) | more).items() if key not in self._locked}
        self._items.update(changes)
        self._tell(changes)

    def _tell(self, changes: Changes) -> None:
        self._told.update({key: _copied(value) for key, value in changes.items() if type(value) in (dict, list)})
        if self._on_change is not None and changes:
            self._on_change(changes)

    def look_for_changes(self) -> None:
        """Find what has been changed within a section. Those are plain dicts, which tell nobody."""
        sections = {key: value for key, value in self._items.items() if type(value) in (dict, list)}
        self._tell({key: one for key, one in sections.items() if key in self._told and _differ(one, self._told[key])})

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def setdefaults(self, d: object) -> None:
        """Add the values whose names are new."""
        self.update({key: value for key, value in as_dict(d).items() if key not in self})

    def as_dict(self) -> dict[str, Any]:
        """A plain copy."""
        return dict(self)

    _as_dict = as_dict

    def persist(self) -> None:
        """Every change is kept anyway."""


def _copied(value: Any) -> Any:
    if type(value) is dict:
        return {key: _copied(inner) for key, inner in value.items()}
    return list(map(_copied, value)) if type(value) is list else value


def _differ(one: object, other: object) -> bool:
    with suppress(ValueError, RuntimeError):  # an array has taken another's place
        return one != other
    return True


class Config(Logged):
    """The run's hyperparameters."""


class Summary(Logged):
    """Each name's last value, and those that were set here. `worked_out` gives any that comes before those."""

    _worked_out: Callable[[str], object]

    def __init__(
        self, items: dict[str, Any], on_change: Callable[[Changes], None] | None = None,
        worked_out: Callable[[str], object] = lambda name: None,
    ) -> None:  # fmt: skip
        super().__init__(items, on_change)
        vars(self)["_worked_out"] = worked_out

    def __getitem__(self, key: str) -> Any:
        value: Any = self._items[key] if (found := self._worked_out(key)) is None else found
        return device.to_numpy(value).item() if getattr(value, "shape", None) in ((), (1,)) else value


def in_sections(hparams: Mapping[str, object]) -> dict[str, Any]:
    """A config as it was before it was flattened."""
    config: dict[str, Any] = {}
    for name, value in hparams.items():
        section = config
        *outer, key = name.split(".")
        while outer and isinstance(section.setdefault(outer[0], {}), dict):
            section = section[outer.pop(0)]
        with suppress(ValueError):
            value = json.loads(value) if isinstance(value, str) and value.startswith(("[", "{}")) else value
        section[".".join([*outer, key])] = value
    return config


def as_dict(config: object) -> dict[str, Any]:
    """From a dict, a Namespace or other object with fields, or the path of a YAML file."""
    if config is None:
        return {}
    if isinstance(config, str | Path):
        import yaml

        loaded = yaml.safe_load(Path(config).read_text(encoding="utf-8-sig")) or {}
        loaded.pop("wandb_version", None)
        return {key: one["value"] if isinstance(one, dict) and "value" in one else one for key, one in loaded.items()}
    if isinstance(config, Mapping):
        return dict(config)
    fields = {key: value for key, value in getattr(config, "__dict__", {}).items() if not key.startswith("_")}
    return fields or dict(flatten(config))
