"""The Model kind."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from unilog.loggables import flavours
from unilog.loggables.artifact import Artifact
from unilog.loggables.base import Fields, Later, Value, pending
from unilog.util import limits
from unilog.util.text import encodable

_ALIAS = re.compile(r"(?!latest$|v\d+$)[\w-]{1,255}", re.IGNORECASE | re.ASCII)  # the trackers keep those two


@dataclass(frozen=True, kw_only=True)
class _Unsaved(Later):
    save: Callable[[Path], None]


class Model(Artifact):
    """A trained model, as in ``run.log({"model": Model(net, example=x, register="digits", alias="champion")})``.

    `Run.log` saves it into the run's folder before it returns. In what a backend or `History.media` gets, `path` is
    that copy.

    Args:
        source: A model of torch, Keras, scikit-learn, XGBoost, LightGBM or Transformers, which MLflow's flavour for it
            saves. Or the path of a saved one.
        example: A batch of inputs, from which MLflow learns the model's signature.
        register: The registry's entry that it becomes a new version of.
        alias: A name such as ``"champion"``, which moves to that version.
    """

    kind: Literal["model"] = "model"  # type: ignore[assignment]
    registered_as: str | None = None
    alias: str | None = None

    def __init__(
        self, source: object = None, *, example: object = None, register: str | None = None, alias: str | None = None,
        **fields: object,
    ) -> None:  # fmt: skip
        if source is None and fields:
            Value.__init__(self, **fields, alias=alias)
        else:
            self._begin(lambda: _begin(source, example, register, alias), fields)

    @property
    def token(self) -> str:
        """Of a saved copy: what tells it from every other, and stays the same in forks and copies of the run."""
        return self.place.parent.name


def _begin(source: object, example: object, register: str | None, alias: str | None) -> Later:
    if register is not None:
        if not isinstance(register, str) or not register.strip() or re.search(r"[/:@'\"\\]", register):
            raise ValueError(f"register= is a name without quotes, slashes, : or @, not {register!r:.60}")
        limits.check(len(register), 255, "characters in register=")
    if alias is not None and not (isinstance(alias, str) and _ALIAS.fullmatch(alias)):
        raise ValueError(f"alias= has letters, digits, - and _, and is not 'latest' or like 'v1'; it is {alias!r:.60}")
    if alias is not None and register is None:
        raise ValueError("alias= names a version in the registry, so it needs register=")
    entry: Fields = {"registered_as": register and encodable(register.strip()), "alias": alias}
    if isinstance(source, str | os.PathLike):
        artifact = Artifact(source)
        return Later(lambda: {"path": artifact.place, "name": artifact.name, **entry})
    return _Unsaved(lambda: {"path": Path(), "name": "model", **entry}, save=flavours.saver(source, example))


def saver_of(model: Model) -> Callable[[Path], None] | None:
    """What writes a model that is not saved yet to a new folder. Ask before any of its fields is used."""
    later = pending(model)
    return later.save if isinstance(later, _Unsaved) else None
