"""The values that can be logged, and their conversion from tensors, arrays, pictures and configs."""

from unilog.loggables.artifact import Artifact
from unilog.loggables.base import Blob, Value
from unilog.loggables.counts.base import Counted
from unilog.loggables.counts.curves import PRCurve, ROCCurve
from unilog.loggables.counts.matrix import ConfusionMatrix
from unilog.loggables.dataset import Dataset
from unilog.loggables.histograms.kind import Histogram
from unilog.loggables.hparams import HParams
from unilog.loggables.html import Html
from unilog.loggables.kinds import KINDS, Loggable
from unilog.loggables.media import Audio, File, Image, Video
from unilog.loggables.model import Model
from unilog.loggables.overlays import Overlay
from unilog.loggables.record import Record
from unilog.loggables.simple import Scalar, Text
from unilog.loggables.table import MediaCell, Table

__all__ = [
    "KINDS",
    "Artifact",
    "Audio",
    "Blob",
    "ConfusionMatrix",
    "Counted",
    "Dataset",
    "File",
    "HParams",
    "Histogram",
    "Html",
    "Image",
    "Loggable",
    "MediaCell",
    "Model",
    "Overlay",
    "PRCurve",
    "ROCCurve",
    "Record",
    "Scalar",
    "Table",
    "Text",
    "Value",
    "Video",
]
