"""Lists the settings of any library's config object. Each is known by its shape, so no library is imported."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import re
import types
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Any

from pydantic import BaseModel

_CONFIG_NAME = re.compile(r"(?i)(?:config|configuration|cfg|args|arguments|settings|options|params)$")


@dataclasses.dataclass(frozen=True)
class Setting:
    """One entry of a config. Entries are read one by one, since reading one can fail."""

    key: object
    read: Callable[[], object]


def settings_of(value: Any) -> list[Setting] | None:
    """The settings that `value` holds, or None if it is a single value."""
    kind = type(value)  # asked in place of the value, since many configs make up any attribute
    if isinstance(value, str | int | float | type | enum.Enum | None):
        return None
    if isinstance(value, Mapping):
        return _items(value, value)
    if hasattr(kind, "flag_values_dict"):
        return _flags(value)
    if hasattr(kind, "to_diff_dict"):  # Hugging Face's: a dataclass whose fields are not all of it
        return settings_of(value.to_dict())
    if (names := _declared_names(value)) is not None:
        return _attributes(value, names)
    if hasattr(kind, "shape") or hasattr(kind, "state_dict"):  # data and models, which may have the methods below
        return None
    if hasattr(kind, "keys") and hasattr(kind, "__getitem__"):  # ConfigDict, wandb.Config
        return _items(value, value.keys())
    if (exported := _exported(value)) is not None:
        return _items(exported, exported)
    if _CONFIG_NAME.search(kind.__name__) or _is_bare_record(value):
        return attributes_of(value) or None
    return None


def attributes_of(value: object) -> list[Setting] | None:
    """The public data of a plain class of settings, or of an instance of one. None if it can have none."""
    if not hasattr(value, "__dict__") and not hasattr(value, "__slots__"):
        return None
    classes = value.__mro__ if isinstance(value, type) else type(value).__mro__
    found: dict[str, object] = {}
    for owner in [*reversed(classes), value]:
        found.update(getattr(owner, "__dict__", {}))
    names = [name for name, item in found.items() if not name.startswith("_") and _is_data(value, name, item)]
    return _attributes(value, names)


def _is_bare_record(value: object) -> bool:
    """Whether it has slots, and no text of its own as a path or a date has."""
    describes_itself = any("__repr__" in vars(kind) or "__str__" in vars(kind) for kind in type(value).__mro__[:-1])
    return not describes_itself and bool(getattr(type(value), "__slots__", ()))


def _is_data(owner: object, name: str, item: object) -> bool:
    if isinstance(item, types.MemberDescriptorType):  # a slot, which may be empty
        return not isinstance(owner, type) and hasattr(owner, name)
    return not hasattr(type(item), "__get__")


def _declared_names(value: Any) -> Iterable[str] | None:
    kind = type(value)
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        return list(vars(value))
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    if isinstance(value, BaseModel):
        return [name for name, _ in value]
    if hasattr(kind, "__attrs_attrs__"):
        return [field.name for field in kind.__attrs_attrs__]
    return getattr(kind, "_fields" if isinstance(value, tuple) else "__struct_fields__", None)  # the latter is msgspec


def _exported(value: object) -> Mapping[object, object] | None:
    if isinstance(value, Iterable):  # a data set's to_dict would load all of it
        return None
    for method in ("to_dict", "as_dict"):
        with suppress(TypeError):  # it may need arguments
            if hasattr(type(value), method) and isinstance(exported := getattr(value, method)(), Mapping):
                return exported
    return None


def _flags(flags: Any) -> list[Setting]:
    """absl's flags by their long names, without those that absl defines for itself."""
    by_module = flags.flags_by_module_dict()
    own = {flag.name for module in by_module if module.startswith("absl.") for flag in by_module[module]}
    names = [name for name in flags if flags[name].name == name and name not in own]
    return _items(flags.flag_values_dict(), names)


def _items(container: Any, keys: Iterable[object]) -> list[Setting]:
    return [Setting(key, functools.partial(container.__getitem__, key)) for key in keys]


def _attributes(owner: object, names: Iterable[str]) -> list[Setting]:
    return [Setting(name, functools.partial(getattr, owner, name)) for name in names]
