"""Makes the SDK's own types of pictures with overlays, tables, matrices and curves."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np

from unilog.backends.fallbacks import distinct
from unilog.loggables import Audio, Blob, ConfusionMatrix, Counted, Image, Table
from unilog.loggables.counts.curves import Curve
from unilog.loggables.overlays import Boxes

MATRIX_COLUMNS = ["Actual", "Predicted", "nPredictions"]
_CHART_ROWS = 10_000  # a chart reads no more of its table
_NO_CLASS = 255  # the highest number in a mask


def fits_chart(value: Counted) -> bool:
    """Whether W&B's own chart can show all of it."""
    if isinstance(value, Curve):
        return 0 < sum(len(points.x) for points in value.points().values()) <= _CHART_ROWS
    return len(value.classes) ** 2 <= _CHART_ROWS


def chart(value: Counted, title: str) -> object:
    """As the functions in ``wandb.plot`` give it, which would need every sample."""
    import wandb

    if isinstance(value, ConfusionMatrix):
        counts = wandb.Table(MATRIX_COLUMNS, [list(pair) for pair in value.pairs(with_zeros=True)])
        return wandb.plot_table(
            "wandb/confusion_matrix/v1", counts, {one: one for one in MATRIX_COLUMNS}, {"title": title}
        )
    assert isinstance(value, Curve)
    x, y = value.axes
    labels = {"title": title, "x-axis-title": x, "y-axis-title": y}
    return wandb.plot_table(
        "wandb/area-under-curve/v0", table(value.table()), {"x": x, "y": y, "class": "class"}, labels
    )


def table(value: Table, scratch: Path | None = None) -> object:
    """Sounds and videos in its cells are written to `scratch`, since the SDK takes them only as files."""
    import wandb

    rows = [[_cell(cell, scratch) if isinstance(cell, Blob) else cell for cell in row] for row in value.rows]
    return wandb.Table(distinct(value.columns), rows, allow_mixed_types=True)


def _cell(value: Blob, scratch: Path | None) -> object:
    import wandb

    if isinstance(value, Image):
        return picture(value)
    assert scratch is not None
    path = scratch / Path(value.path).name
    scratch.mkdir(exist_ok=True)
    path.write_bytes(value.data)
    if isinstance(value, Audio):
        return wandb.Audio(str(path), sample_rate=value.sample_rate)
    return wandb.Video(str(path), format=value.suffix[1:])


def picture(image: Image) -> object:
    """With W&B's own overlays, unless a mask has class numbers that those cannot hold."""
    import wandb

    masks = {name: mask.to_numpy() for name, mask in image.masks.items()}
    if any(numbers.max() > _NO_CLASS - (numbers.min() < 0) for numbers in masks.values()):
        return picture(image.drawn())
    met = {number for numbers in masks.values() for number in np.unique(numbers).tolist() if number >= 0}
    met |= {label for boxes in image.boxes.values() for label in boxes.labels or (0,)}
    names = {number: str(number) for number in met} | image.classes
    if any(numbers.min() < 0 for numbers in masks.values()):
        names.setdefault(_NO_CLASS, "no class")
    overlays: dict[str, Any] = {
        "masks": {name: {"mask_data": one.astype(np.uint8), "class_labels": names} for name, one in masks.items()},
        "boxes": {name: {"box_data": _boxes(one, names), "class_labels": names} for name, one in image.boxes.items()},
    }
    return wandb.Image(image.to_pil(), caption=image.caption, **{kind: one for kind, one in overlays.items() if one})


def _boxes(boxes: Boxes, names: dict[int, str]) -> list[dict[str, object]]:
    described = []
    for index, corners in enumerate(boxes.boxes):
        label = boxes.labels[index] if boxes.labels else 0
        position = dict(zip(("minX", "minY", "maxX", "maxY"), corners, strict=True))
        box: dict[str, object] = {"position": position, "domain": "pixel", "class_id": label}
        if boxes.scores:
            box |= {
                "scores": {"score": boxes.scores[index]},
                "box_caption": f"{names[label]} {boxes.scores[index]:.2f}",
            }
        described.append(box)
    return described
