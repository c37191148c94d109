"""What is on its way to the journal: `log` calls, and the events between them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from unilog.journal.entries import Carried, Mode, Reduction, Repeats, Status, StoredBackend
from unilog.journal.identity import Parent
from unilog.journal.incidents import Evidence, Incident
from unilog.loggables import Counted, Value
from unilog.loggables.base import pending
from unilog.loggables.device import Array, OnDevice
from unilog.loggables.hparams import Leaf
from unilog.loggables.shares import Share

ScopeRole = Literal["train", "step", "point", "epoch"]
"""As in the journal. ``epoch`` gives a training series' value for the epoch."""

WEIGHT = ""
"""The key of a weight that lies on a device. No value has it."""


class Scope(NamedTuple):
    """How a call's keys become series."""

    phase: str | None
    role: ScopeRole
    reduce: Reduction | None = None  # what the source suggests; the user's `reduce=` wins
    shared: bool = False  # the same on all ranks, so only rank 0's counts
    explicit: bool = False  # the caller gave the step
    rank: int | None = None  # for the curves of one rank
    unasked: bool = False  # a stand-in, whose series any key of the user's that gives the same name continues
    evaluation: str | None = None  # the name of the evaluation, which goes between the phase and the key
    on_axis: bool = False  # the step that was given is one of the run's own, and no count of something else
    repeats: Repeats | None = None  # for series whose steps are taken as given
    joined: bool = False  # a guest's


TRAIN = Scope("train", "train")


class Stack(NamedTuple):
    """Numbers on a device, with their keys."""

    keys: list[str]
    array: OnDevice


class Group(NamedTuple):
    """The numbers of one call."""

    numbers: dict[str, float]
    scope: Scope
    weight: float = 1


class Derived(NamedTuple):
    """What a batch turns out to have logged, and how many samples it had."""

    groups: list[Group]
    samples: float


Derive = Callable[[dict[str, float]], Derived]
"""The collector calls it with a call's numbers, which are not logged themselves."""


@dataclass(slots=True)
class Columns:
    """The numbers of `length` calls by key, and their weights. The call that holds them stands for the first."""

    arrays: dict[str, OnDevice | Array]
    length: int
    stride: int = 0  # 1 if each is on the step after the one before
    done: int = 0  # how many have been unrolled


@dataclass(slots=True)
class PendingValues:
    """The part of a call that is not host numbers."""

    objects: dict[str, Value] = field(default_factory=dict)
    stacks: list[Stack] = field(default_factory=list)
    nbytes: int = 0
    shares: dict[str, Share] = field(default_factory=dict)  # of the numbers that other ranks hold too
    columns: Columns | None = None
    derive: Derive | None = None
    busy_until: float = 0.0  # when the device was last seen still computing them

    def on_device(self) -> Iterator[OnDevice]:
        if self.columns is not None:
            yield from (array for array in self.columns.arrays.values() if isinstance(array, OnDevice))
        for stack in self.stacks:
            yield stack.array
        for value in self.objects.values():
            later = pending(value)
            if later is not None and later.waits_for is not None:
                yield later.waits_for

    def number_keys(self) -> list[str]:
        if self.columns is not None:
            return [key for key in self.columns.arrays if key != WEIGHT]
        return [key for stack in self.stacks for key in stack.keys if key != WEIGHT]


@dataclass(slots=True)
class Call:
    """One `log` call's snapshot."""

    step: int  # that the values belong to
    at: int  # the run's own step when they were logged
    epoch: int
    time: float
    scope: Scope
    weight: float
    numbers: dict[str, float]
    pending: PendingValues | None = None
    samples: float | None = None  # None unless the call completes a training step
    pass_number: int = 0  # tells the evaluations of one step apart

    @property
    def size(self) -> int:
        """How many values it holds."""
        if self.pending is None:
            return len(self.numbers)
        if (columns := self.pending.columns) is not None:
            return len(self.pending.number_keys()) * (columns.length - columns.done)
        return len(self.numbers) + len(self.pending.objects) + len(self.pending.number_keys())


def counted_of(call: Call) -> dict[str, Counted]:
    """A call's matrices and curves, which merge like its numbers."""
    objects = call.pending.objects if call.pending is not None else {}
    return {key: value for key, value in objects.items() if isinstance(value, Counted)}


@dataclass(slots=True)
class Event:
    """Something that happened to the run, other than values."""

    step: int
    epoch: int
    time: float


@dataclass(slots=True)
class EpochEnd(Event):
    """The epoch `epoch`, counted from 0, ended with `step`."""


@dataclass(slots=True)
class PassEnd(Event):
    """An evaluation of a named step is over, so its points can be sent."""


@dataclass(slots=True)
class Seek(Event):
    """The run goes on from here. It is `inferred` if no checkpoint asked for that."""

    inferred: bool = False
    parent: Parent | None = None
    carried: Carried | None = None
    """The checkpoint's totals and best values. They count where the journal lacks the steps before it."""


@dataclass(slots=True)
class Flush(Event):
    """Partial windows are due."""

    status: Status | None = None


@dataclass(slots=True)
class End(Event):
    """This process is done with the run."""

    status: Status = "finished"
    tags: dict[str, str] = field(default_factory=dict)


@dataclass(slots=True)
class HParamsChange(Event):
    """They are `auto` if they were collected unasked, and then give way to the user's."""

    values: dict[str, Leaf]
    auto: bool


@dataclass(slots=True)
class TagsChange(Event):
    """Tags are added or changed."""

    tags: dict[str, str]


@dataclass(slots=True)
class BackendsChange(Event):
    """The run has got further backends since it was opened."""

    added: list[StoredBackend]


@dataclass(slots=True)
class Plan(Event):
    """Training is to end on `last_step`."""

    last_step: int


@dataclass(slots=True)
class Monitor(Event):
    """A framework picks checkpoints or stops by the series that `name` means. It gives way to the user's `best=`."""

    name: str
    mode: Mode


@dataclass(slots=True)
class AxesChange(Event):
    """The series that each name or glob means get an x axis of their own."""

    axes: dict[str, str]


@dataclass(slots=True)
class Note(Event):
    """Something that is recorded beside the training, and is no part of it."""


@dataclass(slots=True)
class Sample(Note):
    """The system, as one rank sees it every `period` seconds."""

    values: dict[str, float]
    host: str
    period: float
    rank: int = 0


@dataclass(slots=True)
class Alert(Note):
    """Both texts are masked, and either may be empty."""

    text: str
    stacks: str = ""
    rank: int = 0


@dataclass(slots=True)
class Document(Note):
    """A file that describes the whole attempt, for the series `name`."""

    name: str
    file_name: str
    text: str


class LayerNorms(NamedTuple):
    """A norm for each of a model's tensors, by the layer that it belongs to. A layer may come several times."""

    layers: tuple[str, ...]
    norms: OnDevice | Array


@dataclass(slots=True)
class Details(Note):
    """Some of what ``spikes=`` keeps of one step of this process. It never reaches the journal as it is."""

    remembered: list[dict[str, object]] = field(default_factory=list)
    outputs: list[LayerNorms] = field(default_factory=list)
    """Of the forward pass, in its order."""
    gradients: LayerNorms | None = None
    may_be_skipped: bool = False
    """Whether a gradient that is not finite may only make mixed precision skip the update."""
    is_sharded: bool = False


@dataclass(slots=True)
class Testimony(Note):
    """What a rank has kept of some steps, for rank 0."""

    steps: list[Evidence] = field(default_factory=list)
    rank: int = 0


@dataclass(slots=True)
class IncidentNote(Note):
    incident: Incident


@dataclass(slots=True)
class Barrier:
    """`reached` is called once all before it is in the journal."""

    reached: Callable[[], None]
    media: bool = True  # whether that includes media, which can take long to encode
    durable: bool = False  # whether the journal must have reached the storage device


Item = Call | Event | Barrier
"""What the collector takes, in order."""
