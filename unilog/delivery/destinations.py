"""Makes backends ready for one run, and gives each the key under which its cursor is kept."""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from unilog.backends import Addressed, Backend, PerRun, Restorable
from unilog.backends.base import CADENCES
from unilog.backends.mixins import plain_settings
from unilog.backends.registry import name_of
from unilog.journal.entries import StoredBackend


@dataclass(frozen=True)
class Destination:
    """A backend that is ready for one run."""

    backend: Backend
    key: str

    @functools.cached_property
    def label(self) -> str:
        """What messages call it."""
        return _label(self.backend)

    def target(self) -> StoredBackend:
        """What the journal keeps, so that `unilog sync` can build the backend again."""
        return {"key": self.key, "type": name_of(type(self.backend)), "settings": _stored(self.backend)}


def prepare(backend: Backend, project: str | None, name: str | None) -> Backend:
    """The backend to use for one run. Raises if its SDK is missing or its settings are wrong."""
    check_sdk(backend)
    return backend.for_run(project, name) if isinstance(backend, PerRun) else backend


def check_sdk(backend: Backend) -> None:
    traits = backend.traits
    if traits.sdk and importlib.util.find_spec(traits.sdk) is None:
        package = traits.package or traits.sdk
        raise ImportError(f"The {type(backend).__name__} backend needs its SDK. Run: pip install {package}")


def assign_keys(backends: Sequence[Backend], recorded: Mapping[str, StoredBackend]) -> list[Destination]:
    """Give each backend its key. One with no address gets back the key of its settings, or else the first free."""
    keys: dict[int, str] = {}
    for index, backend in enumerate(backends):
        if isinstance(backend, Addressed):
            if first_key(backend) in keys.values():
                raise ValueError(f"{_label(backend)} is among the backends twice. Give it once.")
            keys[index] = first_key(backend)
        else:
            free = (key for key, target in recorded.items() if key not in keys.values() and _is_same(backend, target))
            if key := next(free, None):
                keys[index] = key
    for index, backend in enumerate(backends):
        if index not in keys:
            first = first_key(backend)
            numbered = itertools.chain([first], (f"{first}-{number}" for number in itertools.count(2)))
            keys[index] = next(key for key in numbered if key not in keys.values())
    return [Destination(backend, keys[index]) for index, backend in enumerate(backends)]


def first_key(backend: Backend) -> str:
    """The key of a backend that is the only one of its class and address."""
    name = name_of(type(backend))
    address = _address(backend)
    return f"{name}-{hashlib.sha256(address.encode()).hexdigest()[:10]}" if address else name


def _address(backend: Backend) -> str:
    return backend.destination() if isinstance(backend, Addressed) else ""


def _label(backend: Backend) -> str:
    address = _address(backend)
    return type(backend).__name__ + (f" ({address})" if address else "")


def _stored(backend: Backend) -> dict[str, object]:
    return backend.stored() if isinstance(backend, Restorable) else plain_settings(backend)


def _is_same(backend: Backend, target: StoredBackend) -> bool:
    if target["type"] != name_of(type(backend)):
        return False
    return _without_cadences(target["settings"]) == _without_cadences(_stored(backend))


def _without_cadences(settings: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in settings.items() if name not in CADENCES}
