"""Asks git about the folder that the program was started in."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from unilog.util.masking import mask_text
from unilog.util.threads import no_fork

DIFF_BYTES = 500_000
_PATIENCE = 60.0


def state(folder: Path) -> dict[str, object] | None:
    """The commit and branch, and whether tracked files have changed. None outside a repository."""
    status = _ask(folder, ["status", "--porcelain=v2", "--branch", "--no-ahead-behind", "--untracked-files=no"], 10_000)
    if status is None:
        return None
    lines = status.decode(errors="replace").splitlines()
    headers = {line.split()[1]: line.split()[2] for line in lines if line.startswith("# ")}
    commit = headers["branch.oid"]
    branch = headers["branch.head"]
    return {
        "commit": None if commit == "(initial)" else commit,
        "branch": None if branch == "(detached)" else branch,
        "dirty": len(lines) > len(headers),
    }


def diff(folder: Path) -> str | None:
    """The staged and unstaged changes to tracked files, masked. None where there is no commit to compare with."""
    options = ["--no-color", "--no-ext-diff", "--no-textconv", "--src-prefix=a/", "--dst-prefix=b/"]
    data = _ask(folder, ["diff", *options, "HEAD", "--"], DIFF_BYTES + 1)
    if data is None:
        return None
    if len(data) > DIFF_BYTES:  # half a line could hold half a secret, which nothing would recognise
        data = (
            data[: data.rfind(b"\n") + 1] + f"[The diff is cut here, at its limit of {DIFF_BYTES:,} bytes.]\n".encode()
        )
    return "\ndiff --git ".join(map(mask_text, data.decode(errors="replace").split("\ndiff --git ")))


def _ask(folder: Path, arguments: Sequence[str], most: int) -> bytes | None:
    """The first bytes of the answer. It goes through a file, since a pipe stays open in any worker forked meanwhile."""
    environment = {**os.environ, "GIT_OPTIONAL_LOCKS": "0"}  # so that the user's own git commands never meet our lock
    with tempfile.TemporaryFile() as answer:
        try:
            with no_fork():
                process = subprocess.Popen(
                    ["git", *arguments], cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=answer,
                    stderr=subprocess.DEVNULL,
                )  # fmt: skip
        except OSError:
            return None
        try:
            process.wait(_PATIENCE)
        except subprocess.TimeoutExpired:
            process.kill()
        answer.seek(0)
        return answer.read(most) if process.wait() == 0 else None
