"""The real W&B package's media, for code that has changed only its logger and still builds those."""

from __future__ import annotations

from typing import Any

from unilog import loggables
from unilog.compat.wandb import media


def stand_in_for(value: Any) -> object:
    """What `media.translate` takes in place of `value`, or of each in a list. Any other is unchanged."""
    if isinstance(value, list):
        return [stand_in_for(item) for item in value]
    if not type(value).__module__.startswith("wandb."):
        return value
    kind = type(value).__name__
    if kind == "Table":
        return media.Table(value.columns, stand_in_for(value.data))
    if kind == "Histogram":
        return media.Histogram(np_histogram=(value.histogram, value.bins))
    fields = vars(value)  # W&B has written each to a file, which has no public name
    if not (path := fields.get("_path")):
        return value
    caption = fields.get("_caption")
    if kind == "Image":
        return media.Image(path, caption=caption, boxes=fields.get("_boxes"), masks=fields.get("_masks"))
    if kind == "Video":
        return media.Video(path, caption=caption)
    if kind == "Audio":
        return media.Audio(path, caption=caption)
    return loggables.File(path)
