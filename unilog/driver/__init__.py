"""All that a framework's adapter may touch: the `Driver`, the scopes that it records under, and some helpers."""

from unilog.driver.as_given import AsGiven
from unilog.driver.driver import Driver
from unilog.driver.hooks import batch_size, guarded
from unilog.driver.setup import Setup
from unilog.driver.torch_facts import as_optimizers
from unilog.journal.calls import TRAIN, Scope, ScopeRole
from unilog.probes.subjects import make_readable
from unilog.probes.updates import unless_compiling

EPOCH = Scope("train", "epoch", shared=True)
"""An epoch's value that the framework has computed over all ranks."""

__all__ = [
    "EPOCH", "TRAIN", "AsGiven", "Driver", "Scope", "ScopeRole", "Setup", "as_optimizers", "batch_size", "guarded",
    "make_readable", "unless_compiling",
]  # fmt: skip
