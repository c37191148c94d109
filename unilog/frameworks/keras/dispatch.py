"""Hears of a batch's end without making Keras wait for the device.

Keras turns each batch's logs into floats before any callback hears of its end. It does that on a pool of threads,
unless a callback with that hook is not `async_safe`. But the pool's calls come late and out of order, when the model
has moved on. So unilog's callbacks pass over those, and tap the list of callbacks on the training thread instead.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import keras

from unilog.driver import callers_in, on_device

Logs = Mapping[str, object]


def is_worth_tapping() -> bool:
    """Whether Keras would use its pool, says so as the tap expects, and has a device to wait for."""
    return uses_pool(keras.callbacks.CallbackList()) and on_device(keras.ops.zeros(()))


def uses_pool(callbacks: keras.callbacks.CallbackList) -> bool:
    return bool(getattr(callbacks, "_async_train", False))


def list_in_use() -> keras.callbacks.CallbackList | None:
    """The list of callbacks whose call is in progress."""
    lists = (variables.get("self") for variables in callers_in("keras"))
    return next((one for one in lists if isinstance(one, keras.callbacks.CallbackList)), None)


def tap(callbacks: keras.callbacks.CallbackList, hook: str, heard: Callable[[int, dict[str, Any]], None]) -> None:
    """Call `heard` with each batch's logs, unread, before any callback's `hook`."""
    dispatch = getattr(callbacks, hook)

    def tapped(batch: int, logs: dict[str, Any] | None = None) -> None:
        heard(batch, logs or {})
        dispatch(batch, logs)

    setattr(callbacks, hook, tapped)


def flat(logs: Logs) -> Logs:
    found: dict[str, object] = {}
    for key, value in sorted(logs.items()):
        found |= flat(value) if isinstance(value, dict) else {key: value}
    return found


def as_floats(logs: Logs) -> Logs:
    """The logs as a callback gets them. This waits for the device."""
    read: dict[str, Any] = {}
    for key, value in flat(logs).items():
        read[key] = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value
        with suppress(TypeError, ValueError):
            read[key] = float(read[key])
    return read
