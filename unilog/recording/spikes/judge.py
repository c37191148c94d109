"""Looks at each step of the run's merged stream, and adds an incident to the stream where one begins."""

from __future__ import annotations

import functools
import json
import math
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from unilog.journal.calls import Barrier, Call, Details, End, Flush, IncidentNote, Item, Scope, Seek, Testimony
from unilog.journal.curves.accumulator import Accumulator
from unilog.journal.curves.spikes import Detector, losses_among
from unilog.journal.entries import Reducer
from unilog.journal.incidents import Evidence, Incident
from unilog.journal.names import fit, split_key
from unilog.recording.spikes.settings import SpikeSettings
from unilog.recording.spikes.witness import Ring
from unilog.util.notices import Notices

GRADIENTS = "gradients/global_norm"
_QUIET = 3.0  # seconds, after which a step is judged although no later one has come
_HEARING = 10.0  # seconds that the other ranks have for their details
_APART = 10  # steps, within which events of several series are one
_AT_ONCE = 20  # incidents; each further one takes
_STEPS_EACH = 200
_REMEMBERED_BYTES = 2**21  # in one incident; the ranks that stand out come first


@dataclass
class _Step:
    """The watched values of a step that has not been judged: merged, under None, and by rank."""

    call: Call
    heard: float
    values: dict[int | None, Accumulator] = field(default_factory=lambda: defaultdict(Accumulator))


@dataclass
class _Case:
    """An incident whose evidence is being gathered."""

    note: IncidentNote
    own: Evidence
    opened: float


class Judge:
    """It runs on the collector's thread, in the order of the stream, so the ring holds each step that it judges."""

    def __init__(self, settings: SpikeSettings, reducer_of: Callable[[Scope, str], Reducer], notices: Notices) -> None:
        self._settings = settings
        self._reducer_of = reducer_of
        self._notices = notices
        self._ring = Ring(settings.keep)
        self._watched = functools.lru_cache(maxsize=256)(self._choose)
        self._reducers: dict[str, str] = {}
        self._detectors: dict[str, Detector] = {}
        self._step: _Step | None = None
        self._before: deque[tuple[int, dict[str, float]]] = deque(maxlen=settings.keep)
        self._checkpoints: deque[int] = deque(maxlen=2)
        self._last: Incident | None = None
        self._allowance = float(_AT_ONCE)
        self._cases: list[_Case] = []
        self._testimonies: dict[int, dict[int, Evidence]] = defaultdict(dict)  # by step, then by rank

    def pass_on(self, items: Sequence[Item], summon: Callable[[int], None] | None) -> list[Item]:
        """The items without details, and with incidents. `summon` asks the other ranks for a step, if there are any."""
        passed: list[Item] = []
        for item in items:
            with self._notices.guard("Watching for spikes"):
                self._take(item, summon)
                if isinstance(item, End | Seek) or (self._cases and summon is None):
                    passed += self._close_cases(lambda case: True)
            if not isinstance(item, Details | Testimony):
                passed.append(item)
        with self._notices.guard("Watching for spikes"):
            if self._ring.fetch() and self._step is not None and time.monotonic() - self._step.heard > _QUIET:
                self._judge(summon)
            passed += self._close_cases(self._is_heard)
        return passed

    def _take(self, item: Item, summon: Callable[[int], None] | None) -> None:
        if isinstance(item, Call):
            self._add_call(item, summon)
        elif isinstance(item, Details):
            self._ring.add(item)
            while len(self._ring.steps) > self._settings.keep + 2:
                self._ring.drop_oldest()
        elif isinstance(item, Testimony):
            for evidence in item.steps:
                self._testimonies[evidence["step"]][item.rank] = evidence
        elif isinstance(item, Barrier):
            if item.durable and (self._step is not None or self._before):
                self._checkpoints.append(self._step.call.step if self._step else self._before[-1][0])
        elif isinstance(item, Flush | End | Seek):
            self._judge(summon)
            if isinstance(item, Seek):
                self._go_back(item)
            elif isinstance(item, End) and item.step and not self._detectors:
                wanted = ", ".join(map(repr, self._settings.series)) or "a loss"
                advice = "Name one with spikes={'series': ...}."
                self._notices.warn(
                    "spikes", f"spikes= found no training series to watch: it looked for {wanted}. {advice}"
                )

    def _go_back(self, seek: Seek) -> None:
        self._ring.clear()
        self._before.clear()
        self._last = None
        self._detectors = {name: Detector.of(name) for name in self._detectors}
        self._checkpoints.clear()
        self._checkpoints.extend([] if seek.inferred else [seek.step])

    def _add_call(self, call: Call, summon: Callable[[int], None] | None) -> None:
        if not call.numbers or call.scope.role not in ("train", "step"):
            return
        if not (watched := self._watched(call.scope._replace(rank=None), tuple(call.numbers))):
            return
        if self._step is not None and call.step > self._step.call.step:
            self._judge(summon)
        if self._step is None and (not self._before or call.step > self._before[-1][0]):
            self._step = _Step(call, time.monotonic())
        if self._step is not None and call.step == self._step.call.step:
            self._step.heard = time.monotonic()
            self._step.values[call.scope.rank].add(
                {name: call.numbers[key] for key, name in watched.items()}, call.weight
            )

    def _choose(self, scope: Scope, keys: tuple[str, ...]) -> dict[str, str]:
        """The series to watch among a call's, by their keys."""
        split = {key: split_key(scope.phase, key) for key in keys}
        names = {key: str(name) for key, name in split.items() if name.phase == scope.phase}
        if words := self._settings.series:
            chosen = {key: name for key, name in names.items() if any(fit(word, name, key) for word in words)}
        else:
            chosen = {key: name for key, name in names.items() if "loss" in name.lower()}
        self._reducers.update({name: self._reducer_of(scope, key) for key, name in chosen.items()})
        return chosen

    # Judging

    def _judge(self, summon: Callable[[int], None] | None) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        number = step.call.step
        by_rank = {rank: self._merged(values) for rank, values in step.values.items()}
        values = by_rank.pop(None, {})
        values = {name: values[name] for name in (values if self._settings.series else losses_among(values))}
        details = self._ring.steps.get(number)
        if (norm := self._ring.gradient_norm(number)) is not None and details and not details.may_be_skipped:
            values.setdefault(GRADIENTS, 1.0 if math.isfinite(norm) else norm)  # clipping takes care of finite ones
        self._allowance = min(self._allowance + 1 / _STEPS_EACH, _AT_ONCE)
        for name, value in values.items():
            detector = self._detectors.get(name) or self._detectors.setdefault(name, Detector.of(name))
            if (usual := detector.add(value)) is not None and self._is_news(number, value):
                ranks = {rank: own[name] for rank, own in by_rank.items() if rank is not None and name in own}
                usual = math.nan if name == GRADIENTS else usual
                self._open_case(step.call, Incident(number, name, value, usual, ranks or {0: value}), summon)
        self._before.append((number, values))

    def _merged(self, values: Accumulator) -> dict[str, float]:
        """A value that is not finite is not left out here, as it is from a curve."""
        merged = values.result(self._reducers)
        return {**merged, **{name: total.bad_sum for name, total in values.totals.items() if total.bad}}

    def _is_news(self, step: int, value: float) -> bool:
        last = self._last
        turns_nonfinite = not math.isfinite(value) and (last is None or math.isfinite(last.value))
        if last is not None and (step == last.step or (step - last.step <= _APART and not turns_nonfinite)):
            return False
        if self._allowance < 1 and not turns_nonfinite:
            message = f"spikes= has found so many incidents that it now records one in {_STEPS_EACH} steps at most."
            self._notices.warn("incidents", message)
        return self._allowance >= 1 or turns_nonfinite

    def _open_case(self, call: Call, incident: Incident, summon: Callable[[int], None] | None) -> None:
        self._allowance -= 1
        self._last = incident
        earlier = [(step, values[incident.series]) for step, values in self._before if incident.series in values]
        before = [(step, value, self._ring.gradient_norm(step)) for step, value in earlier]
        if incident.series == GRADIENTS:
            before = [(step, norm, norm) for step, _, norm in before if norm is not None]
        checkpoint = max((step for step in self._checkpoints if step < incident.step), default=None)
        note = IncidentNote(call.step, call.epoch, call.time, replace(incident, before=before, checkpoint=checkpoint))
        self._cases.append(_Case(note, self._ring.evidence(incident.step), time.monotonic()))
        if summon is not None:
            summon(incident.step)

    def _is_heard(self, case: _Case) -> bool:
        others = case.note.incident.ranks.keys() - {0}
        waited = time.monotonic() - case.opened
        return waited > _HEARING or (
            others <= self._testimonies[case.note.step].keys() and (bool(others) or waited > 1)
        )

    def _close_cases(self, is_due: Callable[[_Case], bool]) -> list[Item]:
        closed: list[Item] = []
        while self._cases and is_due(self._cases[0]):
            case = self._cases.pop(0)
            evidence = {0: case.own, **self._testimonies.pop(case.note.step, {})}
            closed.append(replace(case.note, incident=explained(case.note.incident, evidence)))
        return closed


def explained(incident: Incident, evidence: Mapping[int, Evidence]) -> Incident:
    """The incident with what the ranks have kept of its step."""
    rank = _odd_rank(incident, evidence)
    ranks = sorted(evidence, key=lambda one: (one != rank, one))
    witnesses = [evidence[one] for one in ranks if evidence[one]["norms"]] or [evidence[ranks[0]]]
    norms, usual = witnesses[0]["norms"], witnesses[0]["usual"]
    kind: Any = (
        "reduced" if len(witnesses) > 1 and all(repr(one["norms"]) == repr(norms) for one in witnesses) else "own"
    )
    if witnesses[0]["is_sharded"]:
        kind = "sharded"
        norms = {layer: math.hypot(*(one["norms"].get(layer, 0) for one in witnesses)) for layer in norms}
        usual = {layer: math.hypot(*(one["usual"].get(layer, 0) for one in witnesses)) for layer in usual}
    origins = [evidence[one]["nonfinite_output"] for one in ranks]
    origins += [layer for layer in reversed(norms) if not math.isfinite(norms[layer])]
    first = next(filter(None, origins), None)

    def oddness(layer: str) -> tuple[bool, float]:
        ratio = norms[layer] / (usual.get(layer) or statistics.median(usual.values() or [1]) or 1)
        return layer == first, ratio if math.isfinite(ratio) else math.inf

    layers = {layer: norms[layer] for layer in sorted(norms, key=oddness, reverse=True)}
    remembered = _within_limit({one: evidence[one]["remembered"] for one in ranks})
    return replace(
        incident, rank=rank, layers=layers, usual_layers=usual, norms=kind, first_nonfinite=first, remembered=remembered
    )


def _odd_rank(incident: Incident, evidence: Mapping[int, Evidence]) -> int | None:
    """The one in which a layer overflowed, or else the one whose value stands out."""
    if overflowed := [rank for rank, one in evidence.items() if one["nonfinite_output"]]:
        return overflowed[0] if len(overflowed) < len(evidence) else None
    return incident.with_odd_rank().rank


def _within_limit(remembered: Mapping[int, dict[str, Any]]) -> dict[int, dict[str, Any]]:
    kept = {}
    size = 0
    for rank, values in remembered.items():
        if values and size < _REMEMBERED_BYTES:
            kept[rank] = values
            size += len(json.dumps(values))
    return dict(sorted(kept.items()))
