"""What ``classes=`` says: the label that stands for each class in the data, and its name."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from unilog.loggables import device
from unilog.loggables.device import Array, OnDevice
from unilog.util import limits
from unilog.util.text import encodable

Classes = dict[int, str]
"""Each class's name by its number, in the order of the classes."""


def parse(given: Any) -> Classes | None:
    """From a count, a list of names, a list of the numbers that are in use, or a dict of names by number."""
    if given is None:
        return None
    if isinstance(given, str):
        raise ValueError(f"classes= is a list of names, not the text {given[:40]!r}")
    is_count = isinstance(given, numbers.Integral)
    limits.check(int(given) if is_count else len(given), limits.CLASSES, "classes")
    if is_count:
        given = range(given)
    if not isinstance(given, Mapping):
        listed = list(given.tolist() if hasattr(given, "tolist") else given)
        are_numbers = all(isinstance(one, numbers.Real) and one == int(float(one)) for one in listed)
        given = {int(one): int(one) for one in listed} if are_numbers else dict(enumerate(listed))
    elif not all(str(key).lstrip("-").isdigit() for key in given):  # such as torchvision's class_to_idx
        given = {number: name for name, number in given.items()}
    if not given:
        raise ValueError("classes= is empty")
    return {int(number): encodable(str(given[number])) for number in given}


def copy_labels(labels: Any) -> OnDevice | Array:
    """A snapshot of labels, which may be names."""
    if isinstance(labels, list | tuple) and labels and device.is_torch(labels[0]):
        return device.copy(device.joined(labels))
    if isinstance(labels, list | tuple) or type(labels).__module__.startswith(("numpy", "pandas")):
        array = np.array(labels)
        if array.dtype.kind == "O":
            array = np.array(array.tolist())
        return array.astype(str) if array.dtype.kind in "OSU" else array
    return device.copy(labels)


def are_names(labels: Array) -> bool:
    return labels.dtype.kind == "U"


def whole(labels: Array, what: str) -> Array:
    """Labels as integers."""
    if labels.dtype.kind == "f" and not (np.isfinite(labels) & (labels == np.rint(labels))).all():
        odd = labels[~np.isfinite(labels) | (labels != np.rint(labels))].flat[0]
        raise ValueError(f"{what} holds {odd:g}, which is no class number")
    return labels.astype(np.int64, copy=False)


def places(labels: Array, classes: Classes, what: str) -> Array:
    """Each label's place among the classes. A label is a class's number or its name."""
    known = np.array(list(classes.values() if are_names(labels) else classes))
    labels = labels if are_names(labels) else whole(labels, what)
    order = np.argsort(known, kind="stable")
    found: Array = order[np.searchsorted(known[order], labels).clip(max=len(known) - 1)]
    if (strays := labels[known[found] != labels]).size:
        raise ValueError(
            f"{what} holds the label {strays.flat[0].item()!r:.60}, which is not among its {len(known):,} classes"
        )
    return found
