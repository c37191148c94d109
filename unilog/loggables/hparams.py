"""Hyperparameters: any config as one flat, readable set of dotted names, with secrets masked."""

from __future__ import annotations

import enum
import functools
import inspect
import json
import math
import os
import re
import sys
from collections.abc import Iterator, Sequence, Set
from typing import Literal

from unilog.loggables import configs
from unilog.loggables.base import NO_DATA, Later, Value
from unilog.util import limits
from unilog.util.masking import MASK, is_secret, mask_arguments, mask_text
from unilog.util.text import encodable, shorten

Leaf = bool | int | float | str | None
_Json = Leaf | list["_Json"] | dict[str, "_Json"]
_Parents = tuple[int, ...]  # the ids of the containers around a value
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_MAX_ITEMS = 1_000  # of a list or array that is spelled out
_MAX_IN_SETTING = 20_000  # values, in the lists within one list
_MAX_VALUES = 20 * limits.HPARAMS  # in a config, where 100 characters of text count as one


class _TooLargeError(ValueError):
    """One setting holds too many values to be spelled out."""


class HParams(Value):
    """Hyperparameters: a `config` of any kind, flattened into dotted names in `values`, with secrets masked."""

    kind: Literal["hparams"] = "hparams"
    values: dict[str, Leaf]

    def __init__(self, config: object = NO_DATA, **fields: object) -> None:
        def begin() -> Later:
            values = flatten(config)
            return Later(lambda: {"values": values})

        if config is NO_DATA:
            super().__init__(**fields)
        else:
            self._begin(begin)


def flatten(config: object) -> dict[str, Leaf]:
    """`config` as dotted names and plain values, masked and fit for UTF-8. Raises if it is no config."""
    if isinstance(config, HParams):
        config = config.values
    settings = configs.settings_of(config)
    if settings is None:
        settings = configs.attributes_of(config)
    if settings is None:
        raise ValueError(f"hyperparameters are a dict, Namespace, dataclass or model, not a {type(config).__name__}")
    flat: dict[str, Leaf] = {}
    for name, value in _Walk().leaves("", settings, (id(config),)):
        name = shorten(_clean(name), limits.NAME_LENGTH)
        while name in flat:  # "a.b" beside {"a": {"b": ...}}
            name += "_"
        flat[name] = value
        limits.check(len(flat), limits.HPARAMS, "or more hyperparameters")
    return flat


class _Walk:
    """One pass over a config. It bounds the work on a config whose parts are shared many times over."""

    def __init__(self) -> None:
        self._values = 0
        self._too_large: dict[int, object] = {}  # by id; holding them keeps the ids theirs
        self._setting_ends = _MAX_IN_SETTING

    def leaves(self, prefix: str, settings: list[configs.Setting], parents: _Parents) -> Iterator[tuple[str, Leaf]]:
        for setting in settings:
            limits.check(self._values, _MAX_VALUES, "or more values with its shared parts spelled out")
            self._setting_ends = self._values + _MAX_IN_SETTING
            key = setting.key
            name = prefix + (key if isinstance(key, str) else str(self._plain(key, parents)))
            try:
                value = setting.read()
                inner = None if id(value) in parents or len(parents) >= limits.NESTING else configs.settings_of(value)
                leaf = None if inner else self._plain(value, parents)
            except _TooLargeError:
                self._too_large[id(value)] = value
                inner, leaf = None, f"<{type(value).__name__} of over {_MAX_IN_SETTING:,} values>"
            except Exception as error:
                yield name, f"<unreadable: {type(error).__name__}>"
                continue
            if is_secret(name, value):
                yield name, MASK
            elif inner:
                yield from self.leaves(name + ".", inner, (*parents, id(value)))
            elif isinstance(leaf, list | dict):
                yield name, shorten(json.dumps(leaf, ensure_ascii=False), limits.TEXT_LENGTH)
            else:
                yield name, leaf

    def _plain(self, value: object, parents: _Parents) -> _Json:
        if self._values > self._setting_ends or id(value) in self._too_large:
            raise _TooLargeError
        self._values += 1 + (min(len(value), limits.TEXT_LENGTH) // 100 if isinstance(value, str | bytes) else 0)
        if isinstance(value, enum.Enum):
            return self._plain(value.value if isinstance(value.value, str) else value.name, parents)
        if value is None or isinstance(value, bool):
            return value
        if isinstance(value, int):
            return int(value) if value.bit_length() < 64 else str(value)
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else str(value)
        if id(value) in parents:
            return "<cycle>"
        if len(parents) > limits.NESTING:
            return f"<nested deeper than {limits.NESTING} levels>"
        if (settings := configs.settings_of(value)) is not None:
            return self._plain_dict(settings, (*parents, id(value)))
        if hasattr(value, "tolist") and hasattr(value, "shape") and not isinstance(value, type):
            if math.prod(value.shape) <= _MAX_ITEMS:
                return self._plain(value.tolist(), parents)
            return f"<array of shape {tuple(value.shape)}>"
        if isinstance(value, Sequence | Set) and not isinstance(value, str | bytes):
            if len(value) > _MAX_ITEMS:
                return f"<{type(value).__name__} of {len(value):,} items>"
            listed = [_mask_pair(self._plain(item, (*parents, id(value)))) for item in value]
            return sorted(listed, key=str) if isinstance(value, Set) else _mask_words(listed)
        if isinstance(value, functools.partial):
            keywords = self._plain_dict(configs.settings_of(value.keywords) or [], (*parents, id(value)))
            text = f"{_describe(value.func)}({', '.join(f'{key}={item}' for key, item in keywords.items())})"
            return shorten(encodable(text), limits.TEXT_LENGTH)
        return shorten(_clean(_describe(value)), limits.TEXT_LENGTH)

    def _plain_dict(self, settings: list[configs.Setting], parents: _Parents) -> dict[str, _Json]:
        values = {str(setting.key): setting.read() for setting in settings}
        label = values.get("name", values.get("key"))
        if "value" in values and isinstance(label, str) and is_secret(label, values["value"]):
            values["value"] = MASK  # {"name": "API_KEY", "value": ...}
        return {
            _clean(key): MASK if is_secret(key, item) else self._plain(item, parents) for key, item in values.items()
        }


def _clean(text: str) -> str:
    return encodable(mask_text(text))


def _mask_pair(item: _Json) -> _Json:
    """An item of a list, which may be a name and its value."""
    if isinstance(item, list) and len(item) == 2 and isinstance(item[0], str) and is_secret(item[0], item[1]):
        return [item[0], MASK]
    return item


def _mask_words(items: list[_Json]) -> list[_Json]:
    """A list, which may be a command line."""
    if not any(isinstance(item, str) for item in items):
        return items
    words = mask_arguments([item if isinstance(item, str) else "" for item in items])
    return [word if isinstance(item, str) else item for item, word in zip(items, words, strict=True)]


def _describe(value: object) -> str:
    if hasattr(value, "get_secret_value"):
        return MASK
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    if isinstance(value, type) or inspect.isroutine(value):
        return ".".join(filter(None, (getattr(value, "__module__", None), value.__name__)))
    is_module = isinstance(value, getattr(sys.modules.get("torch.nn"), "Module", ()))
    text = _ADDRESS.sub("", str(value))
    if (is_module and "\n" in text) or text.endswith(" object>"):
        return type(value).__name__
    return text
