"""The YAML files that trainers write beside their logs, read as plain data. Nothing in them is imported or called."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any

import numpy as np

from unilog.importers.items import Config, Remarks
from unilog.util import limits
from unilog.util.notices import describe

if TYPE_CHECKING:
    import yaml

_MAX_BYTES = 2**22
_MAX_VALUES = 5 * limits.HPARAMS
_MERGE = "tag:yaml.org,2002:merge"


def beside(folder: Path) -> list[Path]:
    """Where the hyperparameters of a log in `folder` may lie: Lightning's, Ultralytics' and YOLOv5's."""
    return [folder / name for name in ("hparams.yaml", "args.yaml", "opt.yaml")]


def configs(paths: list[Path], remarks: Remarks) -> Iterator[Config]:
    """The hyperparameters in those of the files that exist."""
    for path in filter(Path.is_file, paths):
        try:
            yield Config(load(path))
        except (ImportError, ValueError) as error:
            remarks.leave_out("sets of hyperparameters", str(error))


def load(path: Path) -> dict[str, Any]:
    try:
        import yaml
    except ImportError:
        raise ImportError(f"Reading {path} needs PyYAML. Run: pip install pyyaml") from None
    try:
        limits.check(path.stat().st_size, _MAX_BYTES, "bytes")
        loader = yaml.SafeLoader(path.read_bytes())
        node = loader.get_single_node()
        values = node and _Document(loader).data(node, ())
        if not isinstance(values, dict | None):
            raise ValueError("it holds no names with values")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        cause = getattr(error, "problem", None) or describe(error)  # YAML's own message quotes the file and its secrets
        raise ValueError(f"{path} could not be read ({cause}).") from None
    return values or {}


class _Document:
    """Spells out a document's nodes, up to the limits. A few aliases of aliases can stand for billions of values."""

    def __init__(self, loader: yaml.SafeLoader) -> None:
        self._loader = loader
        self._values = 0
        self._characters = 0

    def data(self, node: yaml.Node, parents: tuple[yaml.Node, ...]) -> Any:
        self._values += 1
        limits.check(self._values, _MAX_VALUES, "or more values with its aliases spelled out")
        if node in parents:
            return "<cycle>"
        if node.id == "scalar":
            self._characters += len(node.value)
            limits.check(self._characters, _MAX_BYTES, "or more characters with its aliases spelled out")
            is_plain = node.tag in self._loader.yaml_constructors
            return self._loader.construct_object(node) if is_plain else node.tag.partition("name:")[2] or node.value
        if node.id == "mapping":
            return self._mapping(node, (*parents, node))
        if "torch._utils" in node.tag:
            return "<tensor>"
        items = [self.data(item, (*parents, node)) for item in node.value]
        if "pathlib" in node.tag:
            return str(PurePosixPath(*map(str, items)))
        if node.tag.endswith("multiarray.scalar") and (number := _numpy_number(items)) is not None:
            return number
        return items[0] if "python/object/apply" in node.tag and len(items) == 1 else items  # an enum or a device

    def _mapping(self, node: yaml.Node, parents: tuple[yaml.Node, ...]) -> Any:
        """An object, such as ``!!python/object:argparse.Namespace``, gives its public fields, or else its class."""
        is_object = "python/object" in node.tag
        fields: dict[object, Any] = {}
        for key, value in node.value:
            if key.tag == _MERGE:
                for other in value.value if value.id == "sequence" else [value]:
                    if isinstance(merged := self.data(other, parents), dict):
                        fields = merged | fields
                continue
            name = self.data(key, parents)
            if is_object and name in ("dictitems", "_content", "_val"):  # a kind of dict, and OmegaConf's nodes
                return self.data(value, parents)
            if not (is_object and str(name).startswith("_")):
                fields[str(name) if isinstance(name, list | dict) else name] = self.data(value, parents)
        return node.tag.rpartition(":")[2] if is_object and node.value and not fields else fields


def _numpy_number(arguments: list[Any]) -> object:
    """NumPy dumps a number as its type and its bytes."""
    match arguments:
        case [{"args": ["f2" | "f4" | "f8" | "i4" | "i8" | "b1" as kind, *_]}, bytes(data)] if data:
            return np.frombuffer(data, kind)[0].item()
    return None
