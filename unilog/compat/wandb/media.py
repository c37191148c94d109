"""W&B's media classes, and what else ``wandb.log`` takes, as unilog's values."""

from __future__ import annotations

import datetime
import io
import json
import math
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from unilog import loggables
from unilog.compat import torch_media
from unilog.compat.sdks import real
from unilog.compat.wandb.overlays import Overlaid, unwrapped
from unilog.loggables import Value, device
from unilog.loggables.device import Array
from unilog.loggables.histograms import binning
from unilog.loggables.histograms.kind import counted
from unilog.loggables.media import derived
from unilog.util import limits
from unilog.util.notices import Notices

_OVERLAYS = ("_masks", "_boxes")


class Media:
    """What the media classes share. A caption that `value` cannot hold becomes the text series ``<name>/caption``."""

    def __init__(self, value: Value, caption: str | None = None, **unkept: object) -> None:
        self.value = value
        self.caption = caption
        self.unkept = [name for name, given in unkept.items() if given is not None]


class Classes:
    """The names of class numbers, as a list of dicts with an ``id`` and a ``name``."""

    def __init__(self, class_set: Iterable[Mapping[str, Any]]) -> None:
        self.names = {one["id"]: one["name"] for one in class_set}


class Image(Media):
    """A picture from an array, a tensor, a PIL image, a figure or a file, with masks and boxes in W&B's form."""

    def __init__(
        self, data_or_path: object, mode: str | None = None, caption: str | None = None, grouping: object = None,
        classes: Any = None, boxes: Any = None, masks: Any = None, file_type: str | None = None,
        normalize: bool = True,
    ) -> None:  # fmt: skip
        picture = _picture(data_or_path)
        if boxes or masks or caption:
            overlays = Overlaid.of(masks, boxes, classes.names if isinstance(classes, Classes) else classes)
            picture = overlays.over(picture, caption)
        super().__init__(picture)


def _picture(source: Any) -> loggables.Image:
    if isinstance(source, Media) and isinstance(source.value, loggables.Image):
        return source.value
    if not hasattr(source, "shape"):
        return loggables.Image(source.figure if hasattr(source, "get_figure") else source)
    layout = {3: "CHW", 4: "NCHW"}.get(len(source.shape)) if device.is_torch(source) else None
    return derived(loggables.Image, source, lambda array: loggables.Image(layout=layout, **_pixels(array, "image")))


def _pixels(array: Array, keyword: str) -> dict[str, Any]:
    """W&B casts to bytes. Where that would give black or noise, as for 0..1, unilog chooses the range."""
    if array.size and array.min() >= 0 and array.max() < 256 and (array.dtype == np.uint8 or array.max() >= 2):
        return {keyword: array.astype(np.uint8), "value_range": (0, 255)}
    return {keyword: array}


class Video(Media):
    """A file, or frames in the layout TCHW or NTCHW."""

    def __init__(
        self, data_or_path: object, caption: str | None = None, fps: float | None = None, format: str | None = None,
        audio: object = None,
    ) -> None:  # fmt: skip
        def build(array: Array) -> loggables.Video:
            frames = torch_media.side_by_side(array.reshape(-1, *array.shape[-4:]))
            return loggables.Video(fps=fps or 4, layout="THWC", **_pixels(frames, "frames"))

        value: Value
        if isinstance(data_or_path, io.BytesIO):
            value = loggables.Video(data=data_or_path.getvalue(), suffix=f".{format or 'gif'}")
        elif isinstance(data_or_path, str | os.PathLike):
            value = loggables.Video(data_or_path)
        else:
            value = derived(loggables.Video, data_or_path, build)
        super().__init__(value, caption, audio=audio)


class Audio(Media):
    """Samples with their rate, or a file. One that is no WAV file is kept as a plain file."""

    def __init__(self, data_or_path: object, sample_rate: int | None = None, caption: str | None = None) -> None:
        is_other_file = isinstance(data_or_path, str | os.PathLike) and Path(data_or_path).suffix.lower() != ".wav"
        value = loggables.File(data_or_path) if is_other_file else loggables.Audio(data_or_path, sample_rate)
        super().__init__(value, caption)


class Histogram(Media):
    """The distribution of `sequence`, or what ``numpy.histogram`` has returned."""

    def __init__(
        self, sequence: object = None, np_histogram: Sequence[object] | None = None, num_bins: int = 64
    ) -> None:
        if np_histogram is None:
            super().__init__(loggables.Histogram(sequence, bins=min(num_bins, binning.MAX_BINS)))
        else:
            counts, edges = np_histogram
            super().__init__(counted(edges, counts))


class Html(Media):
    """A page from text, an open file or the path of an ``.html`` file."""

    def __init__(self, data: Any, inject: bool = True, data_is_not_path: bool = False) -> None:
        text = data.read() if hasattr(data, "read") else str(data)
        is_path = not data_is_not_path and text.endswith(".html") and os.path.isfile(text)
        super().__init__(loggables.Html(Path(text) if is_path else text))


class Plotly(Media):
    """A Plotly or matplotlib figure."""

    def __init__(self, val: Any) -> None:
        super().__init__(loggables.Html(val) if hasattr(val, "to_plotly_json") else _picture(val))


class Object3D(Media):
    """A model in a file, or an array of points. It is kept as a file."""

    def __init__(self, data_or_path: Any, caption: str | None = None, file_type: str = "obj", **_: object) -> None:
        if hasattr(data_or_path, "read"):
            content = data_or_path.read()
            value = loggables.File(content.encode() if isinstance(content, str) else content, f"object.{file_type}")
        elif isinstance(data_or_path, str | os.PathLike):
            value = loggables.File(data_or_path)
        else:
            text = json.dumps(data_or_path, default=lambda array: array.tolist())
            value = loggables.File(text.encode(), "object.pts.json")
        super().__init__(value, caption)

    @classmethod
    def from_file(cls, data_or_path: object, file_type: str | None = None) -> Object3D:
        """From a path or an open file."""
        return cls(data_or_path, file_type=file_type or "obj")

    @classmethod
    def from_numpy(cls, data: object) -> Object3D:
        """From an array of points."""
        return cls(data)

    @classmethod
    def from_point_cloud(
        cls, points: object, boxes: object, vectors: object = (), point_cloud_type: str = "lidar/beta"
    ) -> Object3D:
        """A scene of points, boxes and vectors."""
        return cls({"type": point_cloud_type, "points": points, "boxes": boxes, "vectors": vectors})


class Molecule(Object3D):
    """A molecule in a file. To lay one out takes the real SDK."""

    @staticmethod
    def from_rdkit(*args: object, **kwargs: object) -> object:
        """From one of RDKit's molecules."""
        return real("wandb", "Molecule.from_rdkit").Molecule.from_rdkit(*args, **kwargs)

    @staticmethod
    def from_smiles(*args: object, **kwargs: object) -> object:
        """From a SMILES string."""
        return real("wandb", "Molecule.from_smiles").Molecule.from_smiles(*args, **kwargs)


class Chart:
    """What ``wandb.plot`` gives: values, by what each adds to the key."""

    def __init__(self, parts: Mapping[str, object]) -> None:
        self.parts = parts


class Table:
    """Rows with named columns. It is logged as it stands at each ``log`` call."""

    MAX_ROWS = 10_000  # scripts read and set these two
    MAX_ARTIFACT_ROWS = 200_000

    def __init__(
        self, columns: Sequence[object] | None = None, data: Any = None, rows: Any = None, dataframe: Any = None,
        dtype: object = None, optional: object = True, allow_mixed_types: bool = False, log_mode: str | None = None,
    ) -> None:  # fmt: skip
        given: Any = next((one for one in (dataframe, data, rows) if one is not None), ())
        if hasattr(given, "itertuples"):
            columns = list(given.columns)
            given = given.itertuples(index=False)
        self.columns = ["Input", "Output", "Expected"] if columns is None else list(columns)
        self.data = [list(row) for row in given]

    def add_data(self, *cells: object) -> None:
        """Add a row."""
        self.data.append(list(cells))

    def add_column(self, name: str, data: Iterable[object], optional: bool = False) -> None:
        """Add a column."""
        cells = list(data)
        rows = self.data if self.columns else [[] for _ in cells]
        self.data = [[*row, cell] for row, cell in zip(rows, cells, strict=True)]
        self.columns.append(name)

    def add_computed_columns(self, fn: Callable[[int, dict[object, object]], Mapping[str, object]]) -> None:
        """Add the columns that `fn` gives for each row's number and cells."""
        computed = [fn(number, dict(zip(self.columns, row, strict=True))) for number, row in self.iterrows()]
        for name in dict.fromkeys(name for row in computed for name in row):
            self.add_column(name, [row.get(name) for row in computed])

    add_row = add_data

    def get_column(self, name: str, convert_to: str | None = None) -> Any:
        """A column's cells, as a list or with ``"numpy"`` as an array."""
        cells = [row[self.columns.index(name)] for row in self.data]
        return np.array(cells) if convert_to == "numpy" else cells

    def iterrows(self) -> Iterator[tuple[int, list[object]]]:
        """Each row, with its number."""
        return enumerate(self.data)

    def get_dataframe(self) -> Any:
        """The table in pandas."""
        import pandas as pd

        return pd.DataFrame(self.data, columns=self.columns)


def translate(data: Mapping[Any, object], notices: Notices, prefix: str = "", depth: int = 0) -> dict[str, object]:
    """Flat values for `Run.log`. As in W&B, a dot joins the keys of nested dicts."""
    values: dict[str, object] = {}
    for key, given in data.items():
        name = f"{prefix}{key}"
        if type(given) in (float, int):
            values[name] = given
        elif isinstance(value := stand_in_for(given), Chart):
            values |= translate({name + ending: part for ending, part in value.parts.items()}, notices)
        elif isinstance(value, Mapping) and depth < limits.NESTING:
            values |= translate(value, notices, f"{name}.", depth + 1)
        elif isinstance(value, Table):
            values[name] = _table(value, notices)
        elif isinstance(value, Media):
            values |= {name: _kept(value, notices), f"{name}/caption": value.caption}
        elif isinstance(value, list | tuple) and value and all(isinstance(one, Media) for one in value):
            captions = [f"{number}: {one.caption}" for number, one in enumerate(value) if one.caption]
            values |= {name: [_kept(one, notices) for one in value], f"{name}/caption": "\n".join(captions) or None}
        elif isinstance(value, list | tuple) and len(value) <= limits.LIST_ITEMS and all(map(_is_number, value)):
            values |= {name if len(value) == 1 else f"{name}/{number}": one for number, one in enumerate(value)}
        else:
            values[name] = _bare(value)
    return values


def _kept(media: Media, notices: Notices) -> Value:
    for option in media.unkept:
        kind = type(media).__name__
        notices.problem(("unkept", option), f"A wandb.{kind} is logged without its {option}=, which is not kept.")
    return media.value


def _table(table: Table, notices: Notices) -> loggables.Table:
    rows = [[_cell(stand_in_for(cell), notices) for cell in row] for row in table.data]
    return loggables.Table(rows, list(map(str, table.columns)))


def _cell(cell: object, notices: Notices) -> object:
    """A cell shows one picture, sound or video. A page is its text."""
    if isinstance(cell, list | tuple) and (not cell or isinstance(cell[0], Media)):
        if len(cell) > 1:
            notices.problem("cell", "A table's cell holds a list of media, of which only the first is kept.")
        return _cell(cell[0], notices) if cell else cell
    if not isinstance(cell, Media):
        return cell
    value = _kept(cell, notices)
    if isinstance(value, loggables.Image | loggables.Audio | loggables.Video):
        return value
    if isinstance(value, loggables.Html):
        return value.text
    notices.problem(
        ("cell", type(cell).__name__), f"A wandb.{type(cell).__name__} in a table is not kept. Log it by itself."
    )
    return None


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) or getattr(value, "shape", None) in ((), (1,))


def _bare(value: Any) -> object:
    """What W&B stores as JSON, and draws no chart of, becomes text."""
    if isinstance(value, datetime.date | datetime.timedelta | Path):
        return str(value)
    if isinstance(value, list | tuple | set):
        with suppress(TypeError, ValueError, AttributeError):  # it holds media, or what W&B refuses too
            return json.dumps(list(value), ensure_ascii=False, default=lambda array: array.tolist())
    if isinstance(value, ModuleType) and hasattr(value, "gcf"):  # as in {"chart": plt}
        return loggables.Image(value.gcf())
    if hasattr(value, "savefig"):
        return loggables.Image(value)
    if hasattr(value, "itertuples"):
        return loggables.Table(value)
    if math.prod(getattr(value, "shape", ())) > 1:
        return loggables.Histogram(value)
    return value


def stand_in_for(value: Any) -> object:
    """Ours in place of the real W&B package's media, or of each in a list. Any other value is unchanged."""
    if isinstance(value, list):
        return [stand_in_for(item) for item in value]
    if not type(value).__module__.startswith("wandb."):
        return value
    kind = type(value).__name__
    if kind == "Table":
        return Table(value.columns, value.data)
    if kind == "CustomChart":
        return Chart({"_table": value.table})
    if kind == "Histogram":
        return Histogram(np_histogram=(value.histogram, value.bins))
    fields = vars(value)  # W&B has written each to a file, which has no public name
    if not (path := fields.get("_path")):
        return value
    caption = fields.get("_caption")
    if kind == "Image":
        masks, boxes = ({name: unwrapped(one) for name, one in (fields.get(key) or {}).items()} for key in _OVERLAYS)
        return Image(path, caption=caption, boxes=boxes, masks=masks)
    if kind == "Html":
        return Html(path)
    if kind == "Video":
        return Video(path, caption=caption)
    if kind == "Audio":
        return Audio(path, caption=caption)
    return loggables.File(path)
