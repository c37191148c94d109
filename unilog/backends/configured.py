"""The backends that a run gets, by its arguments, the environment and the team's config."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any

from unilog.backends.base import Backend
from unilog.backends.registry import build, find, listed
from unilog.util import config


def chosen_backends(given: object, default: str) -> list[Backend]:
    """Those that were `given`, else those of ``UNILOG_BACKENDS``, else the config's, else `default`.

    One that is given by its name alone has the settings of the config's table for it.
    """
    team = config.load()
    own = configured_backends()
    if given is None and team.source("backends") == str(team.path):
        return own
    named = listed((team.setting("backends") or default) if given is None else given)
    alike = {type(backend): backend for backend in reversed(own)}
    return build([alike.get(find(one), one) if isinstance(one, str) else one for one in named])


def configured_backends() -> list[Backend]:
    """Those of the config file."""
    team = config.load()
    try:
        return build([_without_overruled(one) for one in listed(team.values.get("backends", ()))])
    except (ValueError, TypeError) as error:
        raise type(error)(f"In {team.path}: {error}") from None


def _without_overruled(given: Any) -> object:
    """A tracker's own variable wins over the file."""
    if not isinstance(given, Mapping) or "type" not in given:
        return given
    variables = find(str(given["type"])).traits.variables
    return {name: value for name, value in given.items() if not os.environ.get(variables.get(name, ""))}
