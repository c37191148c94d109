"""The config that LightningCLI has parsed for a trainer."""

from __future__ import annotations

from typing import Any

from unilog.driver import callers_in


def config_of(trainer: Any) -> dict[str, Any]:
    """With its defaults and links filled in. Empty if no LightningCLI is found."""
    found = [one.config for one in trainer.callbacks if _is_a(one, "SaveConfigCallback")]
    for variables in callers_in("lightning", "pytorch_lightning"):  # with that callback turned off, only this tells
        cli: Any = variables.get("self")
        if _is_a(cli, "LightningCLI"):
            found.append(cli.config.get(str(cli.subcommand), cli.config))
    if not found:
        return {}
    return {name: value for name, value in found[0].as_dict().items() if name != "config"}  # the files' paths


def _is_a(thing: object, class_name: str) -> bool:
    """By name, since Lightning has two import namespaces."""
    return any(kind.__name__ == class_name for kind in type(thing).__mro__)
