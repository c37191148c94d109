"""The Html kind."""

from __future__ import annotations

import os
from typing import Any, Literal

from unilog.loggables.base import NO_DATA, Blob, Later, Value
from unilog.loggables.media import begin_file
from unilog.util.text import encodable


class Html(Blob):
    """A web page, as in ``run.log({"attention": Html(page)})``.

    Args:
        text: The page's HTML, a `pathlib.Path`, or something with ``to_html``, such as a Plotly figure.
    """

    kind: Literal["html"] = "html"
    suffix: Literal[".html"] = ".html"

    def __init__(self, text: object = NO_DATA, **fields: object) -> None:
        if text is NO_DATA:
            Value.__init__(self, **fields)
        else:
            self._begin(lambda: _begin(text), fields)

    @property
    def text(self) -> str:
        """The page's HTML."""
        return self.data.decode(errors="replace")


def _begin(source: Any) -> Later:
    if hasattr(source, "to_plotly_json"):  # the library would add 4 MB to each figure
        source = source.to_html(include_plotlyjs="cdn", div_id="figure")
    elif hasattr(source, "to_html"):
        source = source.to_html()
    if not isinstance(source, str | bytes | os.PathLike):
        raise ValueError(f"Html takes text, a path or a Plotly figure, not a {type(source).__name__}")
    return begin_file(encodable(source).encode() if isinstance(source, str) else source, lambda data: {"data": data})
