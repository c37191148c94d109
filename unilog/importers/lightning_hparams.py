"""The ``hparams.yaml`` that Lightning writes beside its logs, read as plain data."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING

from unilog.importers.items import Config, Remarks
from unilog.util import limits
from unilog.util.notices import describe

if TYPE_CHECKING:
    import yaml

FILE = "hparams.yaml"
_MAX_BYTES = 2**22


def read(folder: Path, remarks: Remarks) -> Iterator[Config]:
    path = folder / FILE
    if not path.is_file():
        return
    try:
        import yaml
    except ImportError:
        remarks.leave_out("sets of hyperparameters", f"Reading {path} needs PyYAML. Run: pip install pyyaml")
        return
    loader = type("PlainLoader", (yaml.SafeLoader,), {})
    yaml.add_multi_constructor("", _as_data, loader)
    try:
        limits.check(path.stat().st_size, _MAX_BYTES, "bytes")
        values = yaml.load(path.read_bytes(), loader) or {}
        if not isinstance(values, dict):
            raise ValueError("it holds no names with values")
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        # YAML's own message quotes the file, which may hold a secret.
        cause = getattr(error, "problem", None) or describe(error)
        remarks.leave_out("sets of hyperparameters", f"{path} could not be read ({cause}).")
        return
    yield Config(values)


def _as_data(loader: yaml.SafeLoader, tag: str, node: yaml.Node) -> object:
    """What stands under a tag such as ``!!python/object:argparse.Namespace``. Nothing is imported or called."""
    if node.id == "mapping":
        fields = loader.construct_mapping(node, deep=True)
        return fields.get("dictitems", fields) if "python/object/new" in tag else fields
    if node.id == "scalar":
        return tag.partition("python/name:")[2] or loader.construct_scalar(node)
    items = loader.construct_sequence(node, deep=True)
    if "pathlib" in tag:
        return str(PurePosixPath(*map(str, items)))
    return items[0] if "python/object/apply" in tag and len(items) == 1 else items  # an enum or a device
