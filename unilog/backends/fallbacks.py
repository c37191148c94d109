"""Stand-ins for kinds that a tracker has no type for. Each backend's choice of kind ends in `as_text`."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable

from unilog.loggables import Artifact, Blob, File, HParams, Table, Text, Value
from unilog.loggables.artifact import location, pointer


def as_text(value: Value) -> str:
    """Any value as text: a table as Markdown, a file as the place where it lies, and the rest as JSON."""
    if isinstance(value, Text):
        return value.text
    if isinstance(value, Table):
        return _as_markdown(value)
    if isinstance(value, Artifact):
        return pointer(value.name, location(value), value.replaceable)
    if isinstance(value, Blob):
        return pointer(value.name if isinstance(value, File) else type(value).__name__, value.path, replaceable=False)
    return json.dumps(value.values if isinstance(value, HParams) else value.model_dump(), indent=2, ensure_ascii=False)


def as_code(text: str) -> str:
    """Markdown that shows `text` as it is."""
    if not re.search(r"[^\w .,:;?'\"()/%]|\b_|^\d+\.|  ", text):
        return text
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _as_markdown(table: Table) -> str:
    def row(cells: Iterable[object]) -> str:
        texts = (" ".join(str("" if cell is None else cell).split()) for cell in cells)
        return "| " + " | ".join(re.sub(r"[<>&|*`\[\]\\]", lambda m: f"&#{ord(m[0])};", t) for t in texts) + " |"

    return "\n".join([row(table.columns), "|" + " --- |" * len(table.columns), *map(row, table.rows)])
