"""``unilog why``."""

import dataclasses
import json
import math
from collections.abc import Iterator, Sequence
from typing import Annotated

import typer

from unilog.cli import facts, terminal
from unilog.cli.arguments import Json, Root, Run
from unilog.journal.incidents import Incident
from unilog.journal.locate import locate
from unilog.reading import spikes
from unilog.reading.history import History
from unilog.reading.spikes import Sign

_EXPLAINED = 3  # incidents; the others are only listed
_LISTED = 4
_NORMS = {
    "own": "",
    "reduced": ", averaged over the ranks",
    "sharded": ", put together from all shards",
}


def why(
    run: Run,
    step: Annotated[int | None, typer.Option(help="Explain the incident nearest to this step.")] = None,
    attempt: Annotated[int | None, typer.Option(help="Look at an attempt that a resume has taken back.")] = None,
    as_json: Json = False,
    root: Root = None,
) -> None:
    """Explain a run's loss spikes and NaNs: the step, the rank, the batch and the layer."""
    history = History(locate(run, root), attempt)
    recorded = history.incidents
    incidents = recorded or spikes.find(history)
    if step is not None and incidents:
        incidents = [min(incidents, key=lambda incident: abs(incident.step - step))]
    if as_json:
        print(json.dumps(facts.as_json([_as_data(history, one, bool(recorded)) for one in incidents]), indent=2))
        return
    for line in _answer(history, incidents, bool(recorded), step):
        print(terminal.plain(line, 2_000))


def _as_data(history: History, incident: Incident, is_recorded: bool) -> facts.Facts:
    signs = list(map(dataclasses.asdict, spikes.signs_of(history, incident)))
    before = list(map(list, incident.before))
    return {**dataclasses.asdict(incident), "before": before, "unusual": signs, "recorded": is_recorded}


def _answer(history: History, incidents: Sequence[Incident], is_recorded: bool, step: int | None) -> Iterator[str]:
    if not incidents:
        names = ", ".join(spikes.watched(history))
        yield f"Nothing stands out in {names}." if names else "The run has no loss to look at."
        if len(history.attempts) > 1:
            yield f"It has had {len(history.attempts)} attempts. --attempt N shows what a resume has taken back."
        return
    if step is not None and incidents[0].step != step:
        yield f"Nothing began at step {step:,}. This is the nearest:"
    shown = sorted(sorted(incidents, key=_gravity, reverse=True)[:_EXPLAINED], key=lambda incident: incident.step)
    for incident in shown:
        yield incident.headline()
        yield from (f"  {line}" for line in _explain(incident, spikes.signs_of(history, incident), is_recorded))
        yield ""
    if others := [f"{incident.step:,}" for incident in incidents if not any(incident is one for one in shown)]:
        yield f"Smaller ones, which --step explains, are at: {_some(others, 20, '; ')}."
    if not is_recorded:
        yield "This is from the curves alone. With spikes=True, a run also records the rank, the batch and the layer."


def _gravity(incident: Incident) -> float:
    distance = abs(incident.value - incident.usual) / (abs(incident.usual) or 1)
    return distance if math.isfinite(distance) else math.inf


def _explain(incident: Incident, signs: Sequence[Sign], is_recorded: bool) -> Iterator[str]:
    if len(incident.ranks) > 1:
        yield _ranks(incident)
    culprit = incident.rank if incident.rank is not None else min(incident.remembered, default=0)
    if remembered := incident.remembered.get(culprit):
        whose = f" of rank {culprit}" if len(incident.ranks) > 1 else ""
        shown = [
            f"{key} {terminal.plain(json.dumps(value, ensure_ascii=False), 120)}" for key, value in remembered.items()
        ]
        yield f"The batch{whose}: {_some(shown, 8)}."
    yield from _layers(incident)
    for when, group in (
        ("Beforehand", [sign for sign in signs if sign.step < incident.step]),
        ("On that step", [sign for sign in signs if sign.step == incident.step]),
    ):
        if group:
            yield f"{when}, {_some([_sign(sign, incident) for sign in group], separator='; ')}."
    if all(sign.step == incident.step for sign in signs):
        yield "Nothing was unusual in the steps before."
    if incident.checkpoint is not None:
        yield f"The last checkpoint before it is that of step {incident.checkpoint:,}."
    else:
        yield f"The run {'had saved' if is_recorded else 'holds'} no checkpoint from before it."


def _ranks(incident: Incident) -> str:
    others = [value for rank, value in incident.ranks.items() if rank != incident.rank]
    low, high = (f"{pick(others):.4g}" for pick in (min, max))
    span = low if low == high else f"{low} to {high}"
    if incident.rank not in incident.ranks:
        return f"No rank stands out: all {len(others)} had {span}."
    assert incident.rank is not None
    own = incident.ranks[incident.rank]
    return f"Rank {incident.rank} had {own:.4g}, and the other{'s' * (len(others) > 1)} {span}."


def _layers(incident: Incident) -> Iterator[str]:
    if incident.first_nonfinite is not None:
        yield f"The first layer with a value that is not finite is {incident.first_nonfinite}."
    elif incident.layers and all(map(math.isfinite, incident.layers.values())):
        is_own = incident.norms == "own" and len(incident.ranks) > 1
        how = f", as rank {incident.rank or 0} had them" if is_own else _NORMS[incident.norms]
        usual = incident.usual_layers
        shown = [
            f"{layer} {norm:.3g}" + (f" (usually {usual[layer]:.3g})" if layer in usual else "")
            for layer, norm in list(incident.layers.items())[:3]
        ]
        yield f"The most unusual gradient norms, before clipping{how}: {', '.join(shown)}."


def _sign(sign: Sign, incident: Incident) -> str:
    when = f" at step {sign.step:,}" * (sign.step != incident.step)
    return f"{sign.series} went from {sign.usual:.3g} to {sign.value:.3g}{when}"


def _some(items: Sequence[str], most: int = _LISTED, separator: str = ", ") -> str:
    return separator.join(items[:most]) + f" and {len(items) - most:,} more" * (len(items) > most)
