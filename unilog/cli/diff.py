"""``unilog diff``."""

import json
import math
from collections.abc import Mapping
from dataclasses import dataclass

from rich.console import Group

from unilog.cli import facts, terminal
from unilog.cli.arguments import Json, Root, Run
from unilog.journal.locate import locate
from unilog.journal.names import PERF
from unilog.loggables.hparams import Leaf, flatten
from unilog.reading.history import History
from unilog.reading.query.columns import Row, project_of
from unilog.reading.runs import labels
from unilog.util.text import for_stdout

_HEADERS = {"run": "run", "hparams": "hyperparameter", "tags": "tag", "environment": "environment", "results": "result"}
_WORDS = {"hparams": "hyperparameters", "environment": "environment", "results": "results"}
_ABSENT = "-"


@dataclass(frozen=True)
class _Section:
    """What two runs have of one sort."""

    first: Mapping[str, Leaf]
    second: Mapping[str, Leaf]

    def differing(self) -> list[str]:
        names = dict.fromkeys([*self.first, *self.second])
        return [name for name in names if repr(self.first.get(name, ...)) != repr(self.second.get(name, ...))]


def diff(first: Run, second: Run, as_json: Json = False, root: Root = None) -> None:
    """Show how two runs differ: in hyperparameters, tags, environment and results."""
    histories = [History(locate(run, root)) for run in (first, second)]
    sections = _sections(*histories)
    if as_json:
        differences = {
            key: {name: [section.first.get(name), section.second.get(name)] for name in section.differing()}
            for key, section in sections.items()
        }
        print(json.dumps(facts.as_json({"runs": [history.id for history in histories], **differences}), indent=2))
    else:
        _print(sections, histories)


def _sections(first: History, second: History) -> dict[str, _Section]:
    environments = _Section(flatten(first.environment), flatten(second.environment))
    return {
        "run": _Section(_standing(first), _standing(second)),
        "hparams": _Section(first.hparams, second.hparams),
        "tags": _Section(first.tags, second.tags),
        "environment": environments if environments.first and environments.second else _Section({}, {}),
        "results": _Section(_results(first), _results(second)),
    }


def _standing(history: History) -> dict[str, Leaf]:
    return {"project": project_of(history), "status": history.status, "steps": history.step}


def _results(history: History) -> dict[str, float]:
    """Last values, with the speed at the end."""
    return dict(sorted(Row(history).metrics.items(), key=lambda item: (item[0].startswith(PERF), item[0])))


def _print(sections: Mapping[str, _Section], histories: list[History]) -> None:
    names = labels(histories) if histories[0].dir != histories[1].dir else [history.name for history in histories]
    parts = []
    for key, section in sections.items():
        if key == "results":
            parts += terminal.section(
                [_HEADERS[key], *names, "change"], [_result(section, name) for name in section.differing()]
            )
        else:
            parts += terminal.section(
                [_HEADERS[key], *names], [_setting(section, name) for name in section.differing()]
            )
    console = terminal.console()
    if parts:
        console.print(Group(*parts[1:], ""))
    if same := [word for key, word in _WORDS.items() if sections[key].first and not sections[key].differing()]:
        print(f"The same in both: {', '.join(same)}.")
    for name, history in zip(names, histories, strict=True):
        environment = flatten(history.environment)
        if not environment:
            print(for_stdout(f"{name} has no record of its environment."))
        elif environment.get("git.dirty"):
            print(for_stdout(f"{name} ran with uncommitted changes."))


def _setting(section: _Section, name: str) -> list[object]:
    """A setting in full. Text that looks like the other run's number is put in quotes."""
    sides = (section.first, section.second)
    spell = repr if len({str(side.get(name, _ABSENT)) for side in sides}) == 1 else str
    return [name, *(terminal.text(spell(side[name]) if name in side else _ABSENT, 5_000) for side in sides)]


def _result(section: _Section, name: str) -> list[object]:
    before = section.first.get(name)
    after = section.second.get(name)
    change = ""
    if isinstance(before, float) and isinstance(after, float) and math.isfinite(after - before):
        change = f"{after - before:+.4g}" + (f" ({(after - before) / abs(before):+.1%})" if before else "")
    return [name, _ABSENT if before is None else before, _ABSENT if after is None else after, change]
