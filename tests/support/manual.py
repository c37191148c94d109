"""Follows a page of the manual as its reader would. It needs only the standard library.

| A block marked | Is |
|---|---|
| `python`, whose first line is ``# name.py`` | Saved under that name |
| `python` | Run |
| `console` | Run line by line. A line that ends in ``# is killed`` must be |
| `text` | What the block before it has printed, where ``…`` stands for anything |
"""

import os
import re
import signal
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parents[2]
TUTORIAL = ROOT / "docs" / "tutorial.md"
VIEWERS = ("mlflow ui", "tensorboard ")
"""Commands that serve until Ctrl-C."""


@dataclass(frozen=True)
class Block:
    heading: str
    language: str
    text: str


def blocks(page: Path) -> Iterator[Block]:
    heading = ""
    for title, language, text in re.findall(r"^#+ ([^\n]+)|^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S):
        heading = title or heading
        if text:
            yield Block(heading, language, text)


def follow(page: Path, command: Callable[[str], str], example: Callable[[Block], str] | None = None) -> None:
    """`command` and `example` run a line of the shell and a block of Python, and return what that has printed."""
    printed = ""
    for block in blocks(page):
        if block.language == "console":
            printed = "".join(map(command, block.text.splitlines()))
        elif block.language == "text":
            check_shown(block.text, printed)
        elif block.language == "python" and (named := re.match(r"# (\w+\.py)\n", block.text)):
            Path(named[1]).write_text(block.text)
        elif block.language == "python":
            assert example is not None, f"this script has no name:\n{block.text}"
            printed = example(block)


def check_shown(shown: str, printed: str) -> None:
    """Spaces do not count, since a table's columns are as wide as their contents."""
    rest = " ".join(printed.split())
    for part in shown.split("…"):
        _, found, rest = (" " + rest).partition(" ".join(part.split()) or " ")
        assert found, f"The page shows:\n{part}\nbut what was printed is:\n{printed}"


def shell(line: str, scripts: Path) -> str:
    """Run `line` with the programs of the environment whose ``bin`` is `scripts`."""
    path = f"{scripts}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", "COLUMNS": "120"}
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(["bash", "-c", line], env=environment, text=True, start_new_session=True, **pipes) as process:
        if line.startswith(VIEWERS):
            return _until_it_serves(process)
        printed = process.stdout.read()
    codes = (-signal.SIGKILL, 128 + signal.SIGKILL) if line.endswith("# is killed") else (0,)
    assert process.returncode in codes, f"`{line}` ended with {process.returncode}:\n{printed}"
    return printed


def _until_it_serves(process: subprocess.Popen) -> str:
    printed = ""
    for line in process.stdout:
        printed += line
        if re.search(r"http://(127\.0\.0\.1|localhost):\d+", line):
            os.killpg(process.pid, signal.SIGKILL)  # its own group, with the workers that it has started
            return printed
    raise AssertionError(f"`{process.args[-1]}` gave no address:\n{printed}")
