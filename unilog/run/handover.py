"""What passes between a process and the workers that it hands its run to."""

from __future__ import annotations

from dataclasses import dataclass

from unilog.run.ending.outcome import Ending
from unilog.run.hparams import KeptHParams
from unilog.run.options import Options
from unilog.run.resume import Checkpoint
from unilog.run.sinks.base import Opening


@dataclass(frozen=True)
class Ticket:
    """What a worker needs in order to take the run over."""

    options: Options
    opening: Opening
    hparams: KeptHParams
    driven: bool


@dataclass(frozen=True)
class Receipt:
    """What the worker that wrote the run gives back."""

    checkpoint: Checkpoint
    borrowed: bool
    ending: Ending
