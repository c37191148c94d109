"""Finds backends by name, and builds them from what users write."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from importlib.metadata import EntryPoint, entry_points
from typing import Any

from pydantic import ValidationError

from unilog.backends import CSV, Backend, Console, MLflow, Rerun, TensorBoard, Trackio, WandB
from unilog.util.text import suggest

BUILT_IN: dict[str, type[Backend]] = {
    kind.__name__.lower(): kind for kind in (CSV, MLflow, WandB, TensorBoard, Trackio, Rerun, Console)
}
_ALIASES = {"w&b": "wandb", "tb": "tensorboard"}


def _plugins() -> dict[str, EntryPoint]:
    return {point.name.lower(): point for point in entry_points(group="unilog.backends")}


def find(name: str) -> type[Backend]:
    key = name.strip().lower()
    key = _ALIASES.get(key, key)
    if key in BUILT_IN:
        return BUILT_IN[key]
    plugins = _plugins()
    if key not in plugins:
        known = [*BUILT_IN, *plugins]
        raise ValueError(f"There is no backend {name!r}.{suggest(key, known)} The backends are: {', '.join(known)}.")
    found = plugins[key].load()
    if not (isinstance(found, type) and issubclass(found, Backend)):
        raise TypeError(f"The entry point {name!r} must name a subclass of unilog.Backend, not {found!r}.")
    return found


def name_of(kind: type[Backend]) -> str:
    """The name that `find` knows it by, or else its class name."""
    if kind not in BUILT_IN.values():
        for name, point in _plugins().items():
            if point.attr == kind.__name__ and kind.__module__.startswith(point.module):
                return name
    return kind.__name__.lower()


def is_named(kind: type[Backend]) -> bool:
    """Whether `find` knows its name, so that `unilog sync` can build it."""
    return name_of(kind) in BUILT_IN.keys() | _plugins().keys()


def build(given: object) -> list[Backend]:
    """Backends from instances, classes, names or dicts with a ``type``; one of them or a list."""
    return [_build_one(item) for item in listed(given)]


def listed(given: object) -> list[object]:
    """What `build` takes, with an item for each backend."""
    if isinstance(given, str):
        return list(re.findall(r"[^,\s]+", given))
    if isinstance(given, Backend | Mapping | type) or not isinstance(given, Iterable):
        return [given]
    return list(given)


def _build_one(given: object) -> Backend:
    if isinstance(given, Backend):
        return given
    settings: dict[str, Any] = {}
    if isinstance(given, str):
        kind = find(given)
    elif isinstance(given, type) and issubclass(given, Backend):
        kind = given
    elif isinstance(given, Mapping) and "type" in given:
        kind = find(str(given["type"]))
        settings = {key: given[key] for key in given if key != "type"}
    else:
        raise TypeError(
            "A backend is a name such as 'csv', a dict such as {'type': 'csv', 'every': 10} or a unilog.Backend, "
            f"not a {type(given).__name__}" + (" without 'type'." if isinstance(given, Mapping) else ".")
        )
    try:
        return kind(**settings)
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"{kind.__name__}'s {option}: " for option in first["loc"][:1])
        raise ValueError(where + first["msg"].removeprefix("Value error, ")) from None
