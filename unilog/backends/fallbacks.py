"""Stand-ins for kinds that a tracker has no type for."""

from __future__ import annotations

import re
from collections.abc import Iterable

from unilog.loggables import Artifact, Blob, File, Table
from unilog.loggables.artifact import location, pointer


def as_code(text: str) -> str:
    """Markdown that shows `text` as it is."""
    if not re.search(r"[^\w .,:;?'\"()/%]|\b_|^\d+\.|  ", text):
        return text
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def as_markdown(table: Table) -> str:
    def row(cells: Iterable[object]) -> str:
        texts = (" ".join(str("" if cell is None else cell).split()) for cell in cells)
        return "| " + " | ".join(re.sub(r"[<>&|*`\[\]\\]", lambda m: f"&#{ord(m[0])};", t) for t in texts) + " |"

    return "\n".join([row(table.columns), "|" + " --- |" * len(table.columns), *map(row, table.rows)])


def as_pointer(value: Blob | Artifact) -> str:
    if isinstance(value, Artifact):
        return pointer(value.name, location(value), value.replaceable)
    return pointer(value.name if isinstance(value, File) else type(value).__name__, value.path, replaceable=False)
