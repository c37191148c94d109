"""Hands a run to the worker processes that a framework launches, and takes it back when they are done."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import TypeAdapter

from unilog.run.ending.outcome import Ending
from unilog.run.lifecycle import Receipt
from unilog.run.parts import Parts


class Handover:
    """Travels to each worker with the driver. Rank 0 writes the run there, and leaves a receipt in a file."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._parent = os.getpid()
        self._file: Path | None = None

    @property
    def in_worker(self) -> bool:
        return os.getpid() != self._parent

    @contextmanager
    def launching(self) -> Iterator[None]:
        """Around the call that starts the workers and waits for them."""
        life = self._parts.life
        life.hand_over()
        with tempfile.TemporaryDirectory() as folder:
            self._file = Path(folder, "receipt.json")
            try:
                yield
            finally:
                with suppress(FileNotFoundError):
                    life.take_back(_receipts().validate_json(self._file.read_bytes()))

    def arrive(self) -> None:
        """First thing in a process that may be a worker."""
        if self.in_worker:
            self._parts.life.reclaim()

    def depart(self, ending: Ending) -> None:
        """In a worker, close its part of the run."""
        life = self._parts.life
        life.rest(ending)
        receipt = life.receipt()
        life.close(ending, deliberate=False)
        if receipt is not None and self._file is not None:
            self._file.write_bytes(_receipts().dump_json(receipt))


@functools.cache
def _receipts() -> TypeAdapter[Receipt]:
    return TypeAdapter(Receipt)
