"""Journals made up line by line, with more kinds of events close together than a real run would have."""

import math

from hypothesis import strategies as st

from unilog.journal.entries import encode
from unilog.journal.lines import BESIDE

SERIES = [
    {"name": "train/loss", "role": "train", "reduce": "mean", "epoch_name": "train_epoch/loss"},
    {"name": "train/tokens", "role": "train", "reduce": "sum", "reducers": ["total"]},
    {"name": "train/a", "role": "train", "reduce": "max"},
    {"name": "train/b", "role": "train", "reduce": "sum"},
    {"name": "lr", "role": "step", "reduce": "last"},
    {"name": "val/acc", "role": "point", "reduce": "mean"},
    {"name": "best/val/acc", "role": "point", "reduce": "max", "best_of": "val/acc"},
    {"name": "kept", "role": "step", "reduce": "mean", "repeats": "kept"},
    {"name": "replaced", "role": "step", "reduce": "mean", "repeats": "replaced"},
    {"name": "note", "role": "step", "reduce": "last"},
    {"name": "notes", "role": "step", "reduce": "mean"},
]
NAMES = ["train/loss", "train/tokens", "lr", "val/acc", "kept", "replaced"]
KINDS = [
    *["step"] * 8,
    *("more", "val", "late", "guest", "done", "system", "media", "hparams", "epoch", "flush", "quiet"),
    *("rewind", "rewind", "again", "end", "resume", "torn", "damaged"),
]
numbers = st.sampled_from([0.1, 0.7, 1.0, 2.5, -3.0, 1e300, math.nan, math.inf])
events = st.tuples(
    st.sampled_from(KINDS), st.dictionaries(st.sampled_from(NAMES), numbers, min_size=1, max_size=3), st.integers(0, 4)
)


class Journal:
    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.path = folder / "journal.jsonl"
        self.path.touch()
        self.step = 0
        self.epoch = 0
        self.time = 0.0
        self._whole = 0
        self._start()
        for series in SERIES:
            self._append(encode({"t": "series", "key": series["name"], **series}))

    def add(self, kind, values, count):
        """`count` is how far back an event reaches, or whatever other small number it needs."""
        earlier = max(self.step - count, 0)
        if kind == "step":
            for _ in range(count + 1):
                self.step += 1
                self._line("scalars", values=values)
        elif kind == "more":
            self._line("scalars", values=values, weight=count + 0.5)
        elif kind == "val":
            self._line("scalars", values={"val/acc": next(iter(values.values()))}, evaluation=count % 2)
        elif kind == "late":
            self._line("scalars", values=values, step=earlier, at=self.step)
        elif kind == "guest":
            self._line("scalars", values=values, step=earlier, at=earlier, writer="guest", offset=self._whole)
        elif kind == "done":
            self._line("scalars", values={}, at=self.step, writer="guest", offset=self._whole, done=True)
        elif kind == "system":
            self._line("scalars", values={"system/cpu": self.time}, at=self.step, writer=BESIDE)
        elif kind == "media":
            for number in range(count):
                self._line("media", name=("note", "notes")[count % 2], value={"kind": "text", "text": f"{number}é"})
        elif kind == "hparams":
            self._line("hparams", values={**values, "count": count})
        elif kind == "epoch":
            self._line("epoch")
            self.epoch += 1
        elif kind in ("flush", "quiet"):
            self._line("flush", quiet=kind == "quiet")
        elif kind == "rewind":
            self.step = earlier
            self._line("rewind", names=list(values)[1:])
        elif kind == "again":
            self._line("seek", again=dict.fromkeys(values, earlier))
        elif kind == "end":
            self._line("end", status="finished")
        elif kind == "resume":
            self._start()
        elif kind == "damaged":
            self._append(b'{"t":"scalars","st\0\0\n')
        else:
            self._append(b'{"t":"scalars","step":')

    def cut(self, count):
        """Lose the last lines, as in a power cut."""
        data = self.path.read_bytes()
        self._whole = max(data.rfind(b"\n", 0, len(data) - count), data.index(b"\n", data.rfind(b'"series"'))) + 1
        self.path.write_bytes(data[: self._whole])

    def _start(self):
        self._line("start", format=1, id="a", project="p", name="a", tags={}, host="", backends=[])

    def _line(self, kind, **fields):
        self.time += 0.3
        self._append(encode({"t": kind, "step": self.step, "epoch": self.epoch, "time": self.time, **fields}))

    def _append(self, data):
        with self.path.open("ab") as file:
            if file.tell() > self._whole:
                file.truncate(self._whole)
            file.write(data)
        self._whole += len(data) if data.endswith(b"\n") else 0
