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
    return _uses_pool(keras.callbacks.CallbackList()) and on_device(keras.ops.zeros(()))


def _uses_pool(callbacks: keras.callbacks.CallbackList) -> bool:
    return bool(getattr(callbacks, "_async_train", False))


def list_in_use() -> keras.callbacks.CallbackList | None:
    """The one whose call is in progress."""
    lists = (variables.get("self") for variables in callers_in("keras"))
    return next((one for one in lists if isinstance(one, keras.callbacks.CallbackList)), None)


def tap_batch_ends(heard: Callable[[int, Logs], None]) -> bool:
    """Call `heard` with each training batch's logs, unread. False if the callbacks are called in order anyway."""
    callbacks = list_in_use()
    if callbacks is None or not _uses_pool(callbacks):
        return False
    dispatch = callbacks.on_train_batch_end

    def on_train_batch_end(batch: int, logs: Logs | None = None) -> None:
        heard(batch, _flat(logs or {}))
        dispatch(batch, logs)

    callbacks.on_train_batch_end = on_train_batch_end
    return True


def _flat(logs: Logs) -> Logs:
    flat: dict[str, object] = {}
    for key, value in sorted(logs.items()):
        flat |= _flat(value) if isinstance(value, dict) else {key: value}
    return flat


def as_floats(logs: Logs) -> Logs:
    """As a callback gets them. This waits for the device."""
    read: dict[str, Any] = {}
    for key, value in logs.items():
        read[key] = keras.ops.convert_to_numpy(value) if keras.ops.is_tensor(value) else value
        with suppress(TypeError, ValueError):
            read[key] = float(read[key])
    return read
