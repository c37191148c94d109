"""What all Loggables share: they are frozen, and may finish their conversion later."""

from __future__ import annotations

import hashlib
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer

from unilog.loggables.compiling import in_compiled_call, untraced
from unilog.loggables.device import OnDevice
from unilog.util import limits
from unilog.util.text import suggest

Fields = Mapping[str, object]
V = TypeVar("V", bound="Value")
NO_DATA = object()
REMARK = "remark"
"""Among the fields that a conversion gives: what was wrong with a part of the data, where the rest is kept."""


@dataclass(frozen=True)
class Later:
    """The rest of a conversion: the part that waits for a device, encodes or reads a file."""

    finish: Callable[[], Fields]
    waits_for: OnDevice | None = None
    nbytes: int = 0
    encodes: bool = False
    """It takes as long as a file does, though the value is none."""


class Value(BaseModel):
    """A Loggable's constructor takes a snapshot, and never raises over the data that it is given.

    The fields are filled in on first use, normally by the collector thread. Bad data raises there, where it
    becomes a warning that names the key, instead of in the training loop.
    """

    __slots__ = ("_later", "_remark")
    model_config = ConfigDict(
        frozen=True, extra="forbid", ser_json_bytes="base64", val_json_bytes="base64",
        ser_json_inf_nan="strings",
    )  # fmt: skip

    if TYPE_CHECKING:

        def __init__(self, **fields: object) -> None: ...

    def _begin(self, snapshot: Callable[[], Later], unknown: Iterable[str] = ()) -> None:
        """`unknown` are the constructor's further arguments. Only a value that is built from its fields has any."""
        refuse_arguments(type(self), unknown)
        (untraced(_take) if in_compiled_call() else _take)(self, snapshot)

    @model_serializer(mode="wrap")
    def _serialize(self, handler: SerializerFunctionWrapHandler) -> object:
        settle(self)
        return handler(self)

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and isinstance(other, Value) and self.model_dump() == other.model_dump()

    def __hash__(self) -> int:
        return hash(self.model_dump_json())

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            if name in type(self).model_fields:
                settle(self)
                return self.__dict__[name]
            return super().__getattr__(name)


def _settling(method: str) -> Callable[..., object]:
    def settled(self: Value, *args: object) -> object:
        settle(self)
        return getattr(BaseModel, method)(self, *args)

    return settled


for _method in ("__iter__", "__repr_args__", "__getstate__", "__copy__", "__deepcopy__"):  # all read __dict__
    setattr(Value, _method, _settling(_method))


class Blob(Value):
    """A value that is stored as a file."""

    data: bytes = Field(repr=False)
    suffix: str = Field(pattern=r"^(\.[a-z0-9]{1,12})?$")

    @property
    def path(self) -> str:
        """Where the bytes lie, relative to the run's folder."""
        return f"media/{hashlib.sha256(self.data).hexdigest()[:32]}{self.suffix}"


def refuse_arguments(kind: type[Value], unknown: Iterable[str]) -> None:
    for name in unknown:
        known = [one for one in inspect.signature(kind.__init__).parameters if one not in ("self", "fields")]
        hint = suggest(name, known) or f" It takes: {', '.join(known)}."
        raise TypeError(f"{kind.__name__} has no argument {name!r}.{hint}")


def attempted(snapshot: Callable[[], Later]) -> Later:
    """What `snapshot` takes. If it raises, so does the result when it is finished."""
    try:
        return snapshot()
    except Exception as error:
        return _failing(str(error))


def _take(value: Value, snapshot: Callable[[], Later]) -> None:
    _postpone(value, attempted(snapshot))


def _postpone(value: Value, later: Later) -> None:
    for slot in ("__pydantic_extra__", "__pydantic_private__"):
        object.__setattr__(value, slot, None)
    object.__setattr__(value, "__pydantic_fields_set__", set())
    object.__setattr__(value, "_later", later)


def _failing(reason: str) -> Later:
    def fail() -> Fields:
        raise ValueError(reason)

    return Later(fail)


def pending(value: Value) -> Later | None:
    """What is left of the conversion of `value`; None once it is finished."""
    later: Later | None = getattr(value, "_later", None)
    return later


def settle(value: Value) -> None:
    """Finish the conversion now. Raises if the data was bad."""
    later = pending(value)
    if later is None:
        return
    fields = dict(later.finish())
    object.__setattr__(value, "_remark", fields.pop(REMARK, ""))
    if isinstance(data := fields.get("data"), bytes):
        limits.check(len(data), limits.VALUE_BYTES, "bytes")
    BaseModel.__init__(value, **fields)
    object.__setattr__(value, "_later", None)


def remark_on(value: Value) -> str:
    """What was wrong with a part of a settled value's data. Empty if nothing was."""
    return str(getattr(value, "_remark", ""))


def fields_of(value: Value) -> Fields:
    """What the conversion of `value` gives."""
    return {**dict(value), REMARK: remark_on(value)}


def begun(kind: type[V], snapshot: Callable[[], Later]) -> V:
    """A value of `kind`, built as its constructor would from what `snapshot` takes."""
    value = kind.__new__(kind)
    (untraced(_take) if in_compiled_call() else _take)(value, snapshot)
    return value


def lazily(kind: type[V], load: Callable[[], Fields]) -> V:
    """A value of `kind` whose fields are loaded when they are first used."""
    return unfinished(kind, Later(load))


def unfinished(kind: type[V], later: Later) -> V:
    """A value of `kind` whose snapshot has been taken."""
    value = kind.__new__(kind)
    _postpone(value, later)
    return value
