"""Keeps a stand-in's errors from ending training."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Protocol, TypeVar, cast

from unilog.loggables.compiling import in_compiled_call, untraced
from unilog.util.notices import Notices


class _StandIn(Protocol):
    @property
    def notices(self) -> Notices: ...


Method = TypeVar("Method", bound=Callable[..., None])


def kept_or_told(method: Method) -> Method:
    """For a method of something with `notices`: an error becomes one warning, which names the call and its tag."""

    @functools.wraps(method)
    def guarded(self: _StandIn, /, *args: object, **kwargs: object) -> None:
        if in_compiled_call():
            return untraced(guarded)(self, *args, **kwargs)
        try:
            method(self, *args, **kwargs)
        except Exception as error:
            tag = args[0] if args else kwargs.get("tag")
            what = method.__name__ + (f" of {tag[:120]!r}" if isinstance(tag, str) else "")
            self.notices.failed(f"A call to {what}", error, cause=str(error)[:12])
        return self.notices.check() if self.notices.strict else None

    return cast(Method, guarded)
