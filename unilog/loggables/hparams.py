"""Hyperparameters: any config as one flat, readable set of dotted names, with secrets masked."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import functools
import inspect
import json
import math
import os
import re
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import Any, Literal

from pydantic import BaseModel

from unilog.loggables.base import NO_DATA, Later, Value
from unilog.util import limits
from unilog.util.masking import MASK, is_secret, mask_arguments, mask_settings
from unilog.util.text import encodable, shorten

Leaf = bool | int | float | str | None
_Children = list[tuple[Any, Callable[[], Any]]]  # read one by one, since reading a leaf can fail
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_ITEMS = 1_000  # of a list or array that is spelled out


class HParams(Value):
    """A config: a dict, Namespace, dataclass, pydantic model or OmegaConf, nested in any way."""

    kind: Literal["hparams"] = "hparams"
    values: dict[str, Leaf]

    def __init__(self, config: Any = NO_DATA, **fields: Any) -> None:
        def begin() -> Later:
            values = flatten(config)
            return Later(lambda: {"values": values})

        if config is NO_DATA:
            super().__init__(**fields)
        else:
            self._begin(begin)


def flatten(config: Any) -> dict[str, Leaf]:
    if isinstance(config, HParams):
        config = config.values
    children = _children(config)
    if children is None and hasattr(config, "__dict__"):  # a plain class of settings, or an instance of one
        owners = [*reversed(config.__mro__)] if isinstance(config, type) else [*reversed(type(config).__mro__), config]
        named = {key: value for owner in owners for key, value in vars(owner).items() if not key.startswith("_")}
        children = _children({key: value for key, value in named.items() if not hasattr(type(value), "__get__")})
    if children is None:
        raise ValueError(f"hyperparameters are a dict, Namespace, dataclass or model, not a {type(config).__name__}")
    flat: dict[str, Leaf] = {}
    for name, value in _walk("", children, (id(config),), _Budget()):
        name = shorten(encodable(name), limits.NAME_LENGTH)
        while name in flat:  # "a.b" beside {"a": {"b": ...}}
            name += "_"
        flat[name] = value
        limits.check(len(flat), limits.HPARAMS, "or more hyperparameters")
    return flat


class _Budget:
    """Bounds the work on a config whose parts are shared many times over."""

    def __init__(self) -> None:
        self.left = 50 * limits.HPARAMS

    def spend(self) -> None:
        self.left -= 1
        if self.left < 0:
            raise ValueError("too many values")


def _children(value: Any) -> _Children | None:
    if isinstance(value, Mapping):
        return [(key, functools.partial(value.__getitem__, key)) for key in value]
    if isinstance(value, argparse.Namespace | types.SimpleNamespace):
        names = list(vars(value))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [field.name for field in dataclasses.fields(value)]
    elif isinstance(value, BaseModel):
        names = [name for name, _ in value]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        names = list(value._fields)
    else:
        return None
    return [(name, functools.partial(getattr, value, name)) for name in names]


def _walk(prefix: str, children: _Children, parents: tuple[int, ...], budget: _Budget) -> Iterator[tuple[str, Leaf]]:
    for key, read in children:
        name = prefix + (key if isinstance(key, str) else str(_plain(key, parents, budget)))
        try:
            value = read()
            inner = None if id(value) in parents or len(parents) >= limits.NESTING else _children(value)
            leaf = None if inner else _plain(value, parents, budget)
        except Exception as error:
            value, inner, leaf = None, None, f"<unreadable: {type(error).__name__}>"
        if is_secret(name, value):
            yield name, MASK
        elif inner:
            yield from _walk(name + ".", inner, (*parents, id(value)), budget)
        elif isinstance(leaf, list | dict):
            yield name, shorten(json.dumps(leaf, ensure_ascii=False), limits.TEXT_LENGTH)
        else:
            yield name, leaf


def _plain(value: Any, parents: tuple[int, ...], budget: _Budget) -> Any:
    """`value` as JSON data."""
    budget.spend()
    if isinstance(value, enum.Enum):
        return _plain(value.value if isinstance(value.value, str) else value.name, parents, budget)
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int):
        return int(value) if value.bit_length() < 64 else str(value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else str(value)
    if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
        if math.prod(value.shape) <= _MAX_ITEMS:
            return _plain(value.tolist(), parents, budget)
        return f"<array of shape {tuple(value.shape)}>"
    if id(value) in parents:
        return "<cycle>"
    if len(parents) > limits.NESTING:
        return f"<nested deeper than {limits.NESTING} levels>"
    inside = (*parents, id(value))
    if (children := _children(value)) is not None:
        items = ((str(key), read()) for key, read in children)
        return {key: MASK if is_secret(key, item) else _plain(item, inside, budget) for key, item in items}
    if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
        if len(value) > _MAX_ITEMS:
            return f"<{type(value).__name__} of {len(value):,} items>"
        listed = [_plain(item, inside, budget) for item in value]
        listed = mask_arguments(listed) if all(isinstance(item, str) for item in listed) else listed
        return sorted(listed, key=str) if isinstance(value, Set) else listed
    return shorten(encodable(mask_settings(_describe(value))), limits.TEXT_LENGTH)


def _describe(value: Any) -> str:
    if hasattr(value, "get_secret_value"):
        return MASK
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, type) or inspect.isroutine(value):
        return ".".join(filter(None, (getattr(value, "__module__", None), value.__name__)))
    if isinstance(value, functools.partial):
        keywords = ", ".join(f"{key}={item}" for key, item in flatten(value.keywords).items())
        return f"{_describe(value.func)}({keywords})"
    is_module = isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))
    text = _ADDRESS.sub("", str(value))
    if (is_module and "\n" in text) or text.endswith(" object>"):
        return type(value).__name__
    return text
