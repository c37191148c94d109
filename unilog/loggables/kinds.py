"""The closed set of kinds."""

from typing import Annotated, get_args

from pydantic import Field

from unilog.loggables.artifact import Artifact
from unilog.loggables.base import Value, pending
from unilog.loggables.counts.curves import PRCurve, ROCCurve
from unilog.loggables.counts.matrix import ConfusionMatrix
from unilog.loggables.dataset import Dataset
from unilog.loggables.histograms.kind import Histogram
from unilog.loggables.hparams import HParams
from unilog.loggables.html import Html
from unilog.loggables.media import Audio, File, Image, Video
from unilog.loggables.model import Model
from unilog.loggables.simple import Scalar, Text
from unilog.loggables.table import Table

_AnyKind = (
    Scalar | Text | Histogram | Image | HParams | Audio | Video | Table | File | Artifact
    | ConfusionMatrix | PRCurve | ROCCurve | Html | Model | Dataset
)  # fmt: skip
Loggable = Annotated[_AnyKind, Field(discriminator="kind")]
"""A value of any kind, for type hints. It is what a `Record` holds, and what `History.media` returns."""

KINDS: dict[str, type[Value]] = {kind.__name__.lower(): kind for kind in get_args(_AnyKind)}


def size_of(value: Value) -> int:
    """Roughly how many bytes a value holds on to."""
    if (later := pending(value)) is not None:
        return later.nbytes
    return len(value.text) if isinstance(value, Text) else len(getattr(value, "data", b""))


def name_of(kind: type[Value]) -> str:
    """What the journal calls a kind. A subclass of the user's counts as the kind that it builds on."""
    return str(kind.model_fields["kind"].default)
