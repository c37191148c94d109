"""Writes a report with the command, and reads its data back as the page does."""

import base64
import json
import re
import zlib
from pathlib import Path

import numpy as np

from unilog.cli import app


def write_report(*arguments, output="report.html"):
    app(["report", *map(str, arguments), "-o", str(output)], standalone_mode=False)
    return Written(Path(output))


class Written:
    def __init__(self, path):
        self.path = path
        self.html = path.read_text("utf-8")
        self.data = json.loads(self._block("report"))
        self.notes = " ".join(self.data["notes"])
        self.panels = {panel["title"]: panel for section in self.data["sections"] for panel in section["panels"]}
        self.files = base64.b64decode(self._block("pool-files"))
        self._x = self._numbers("x")
        self._y = self._numbers("y")

    def _block(self, name):
        return re.search(f'<script type="[^"]+" id="{name}">([^<]*)</script>', self.html)[1]

    def _numbers(self, pool):
        planes = np.frombuffer(zlib.decompress(base64.b64decode(self._block(f"pool-{pool}"))), np.uint8)
        return planes.reshape(8, -1).T.copy().view("<f8").ravel()

    def curve(self, title, run=0, phase="train", part="points"):
        (line,) = (line for line in self.panels[title]["items"] if (line["run"], line["phase"]) == (run, phase))
        x, y, count = (line[part][field] for field in ("x", "y", "count"))
        return self._x[x : x + count], self._y[y : y + count]

    def histogram_steps(self, title):
        item = self.panels[title]["items"][0]
        return self._x[item["x"] : item["x"] + item["count"]].tolist()

    def columns(self, group):
        return {column["name"]: column["cells"] for column in self.data["columns"] if column["group"] == group}
