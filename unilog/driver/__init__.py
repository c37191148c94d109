"""All that a framework's adapter may touch: the `Driver`, the scopes that it records under, and some helpers."""

from unilog.driver.checkpoints import Location, Verdict, score_of
from unilog.driver.company import Member
from unilog.driver.driver import Driver, State, without
from unilog.driver.fits import RunPerFit
from unilog.driver.folds import RunPerFold
from unilog.driver.hooks import StandIn, batch_size, callers_in, calling_modules, guarded
from unilog.driver.setup import Setup
from unilog.driver.stand_in import StandInDriver
from unilog.driver.torch_facts import as_optimizers
from unilog.driver.updates import UpdateSteps
from unilog.journal.calls import TRAIN, Derived, Group, Scope, ScopeRole
from unilog.loggables.device import on_device
from unilog.recording.probes.rates import RATES
from unilog.recording.probes.subjects import make_readable
from unilog.recording.probes.updates import hook_forwards, unless_compiling
from unilog.recording.snapshot import Snapshot

EPOCH = Scope("train", "epoch", shared=True)
"""An epoch's value that the framework has computed over all ranks."""

__all__ = [
    "EPOCH",
    "RATES",
    "TRAIN",
    "Derived",
    "Driver",
    "Group",
    "Location",
    "Member",
    "RunPerFit",
    "RunPerFold",
    "Scope",
    "ScopeRole",
    "Setup",
    "Snapshot",
    "StandIn",
    "StandInDriver",
    "State",
    "UpdateSteps",
    "Verdict",
    "as_optimizers",
    "batch_size",
    "callers_in",
    "calling_modules",
    "guarded",
    "hook_forwards",
    "make_readable",
    "on_device",
    "score_of",
    "unless_compiling",
    "without",
]  # fmt: skip
