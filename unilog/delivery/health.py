"""How far a delivery has got, and what holds it up. Plain data, so that it can come from the helper process."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Trouble:
    """Why calls fail. False while they succeed."""

    text: str = ""
    lasting: bool = False
    """Waiting will not help."""

    def __bool__(self) -> bool:
        return bool(self.text)


@dataclass(eq=False)
class Health:
    """Written by the delivery loop, and read by whoever waits for it."""

    offset: int = 0
    """Up to which `write` has had the journal."""
    uploading: bool = False
    """`upload` has yet to get some of that."""
    done: bool = False
    """The loop has ended."""
    progress: int = 0
    """Rises whenever something was achieved."""
    repeating: bool = False
    """The same records keep being sent in vain, which is no progress."""
    set_aside: int = 0
    link: str | None = None
    writes: Trouble = field(default_factory=Trouble)
    uploads: Trouble = field(default_factory=Trouble)

    def progressed(self) -> None:
        if not self.repeating:
            self.progress += 1

    def hope(self) -> None:
        """Something has changed, so what was a lasting trouble may now pass."""
        self.writes.lasting = False
        self.uploads.lasting = False

    def has(self, size: int) -> bool:
        """Whether the backend has all of a journal of `size` bytes."""
        return self.offset >= size and not self.uploading

    def is_finished(self) -> bool:
        """Whether the backend has all that it was to get, and was closed."""
        return self.done and not self.uploading

    def obstacle(self, size: int) -> Trouble:
        """What stands between the backend and `has`."""
        return self.uploads if self.offset >= size and not self.writes else self.writes
