"""All that a framework's adapter may touch: the `Driver`, the scopes that it records under, and some helpers."""

from unilog.driver.as_given import AsGiven
from unilog.driver.callers import callers_in, calling_modules
from unilog.driver.checkpoints import Location, Verdict, score_of
from unilog.driver.driver import Driver, State
from unilog.driver.fits import Fits
from unilog.driver.folds import Folds
from unilog.driver.hooks import batch_size, guarded
from unilog.driver.setup import Setup
from unilog.driver.torch_facts import as_optimizers
from unilog.journal.calls import TRAIN, Derived, Group, Scope, ScopeRole
from unilog.loggables.device import on_device
from unilog.probes.rates import RATES
from unilog.probes.subjects import make_readable
from unilog.probes.updates import hook_forwards, unless_compiling
from unilog.run.snapshot import Snapshot

EPOCH = Scope("train", "epoch", shared=True)
"""An epoch's value that the framework has computed over all ranks."""

__all__ = [
    "EPOCH", "RATES", "TRAIN", "AsGiven", "Derived", "Driver", "Fits", "Folds", "Group", "Location", "Scope",
    "ScopeRole", "Setup", "Snapshot", "State", "Verdict", "as_optimizers", "batch_size", "callers_in",
    "calling_modules", "guarded", "hook_forwards", "make_readable", "on_device", "score_of", "unless_compiling",
]  # fmt: skip
