"""The closed set of kinds."""

from typing import Annotated

from pydantic import Field

from unilog.loggables.artifact import Artifact
from unilog.loggables.base import Value, pending
from unilog.loggables.histograms.kind import Histogram
from unilog.loggables.hparams import HParams
from unilog.loggables.media import Audio, File, Image, Video
from unilog.loggables.simple import Scalar, Text
from unilog.loggables.table import Table

Loggable = Annotated[
    Scalar | Text | Histogram | Image | HParams | Audio | Video | Table | File | Artifact, Field(discriminator="kind")
]
"""A value of any kind, for type hints. It is what a `Record` holds, and what `History.media` returns."""

KINDS: dict[str, type[Value]] = {
    kind.__name__.lower(): kind
    for kind in (Scalar, Text, Histogram, Image, HParams, Audio, Video, Table, File, Artifact)
}


def size_of(value: Value) -> int:
    """Roughly how many bytes a value holds on to."""
    if (later := pending(value)) is not None:
        return later.nbytes
    return len(value.text) if isinstance(value, Text) else len(getattr(value, "data", b""))
