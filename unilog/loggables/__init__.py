"""The values that can be logged, and their conversion from tensors, arrays, pictures and configs."""

from unilog.loggables.artifact import Artifact
from unilog.loggables.base import Blob, Value
from unilog.loggables.histograms.kind import Histogram
from unilog.loggables.hparams import HParams
from unilog.loggables.kinds import KINDS, Loggable
from unilog.loggables.media import Audio, File, Image, Video
from unilog.loggables.record import Record
from unilog.loggables.simple import Scalar, Text
from unilog.loggables.table import Table

__all__ = [
    "KINDS",
    "Artifact",
    "Audio",
    "Blob",
    "File",
    "HParams",
    "Histogram",
    "Image",
    "Loggable",
    "Record",
    "Scalar",
    "Table",
    "Text",
    "Value",
    "Video",
]
