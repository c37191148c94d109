"""``unilog run``."""

import ctypes
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Annotated

import typer

from unilog.backends.configured import chosen_backends
from unilog.cli.arguments import Root
from unilog.delivery import sync
from unilog.delivery.destinations import check_sdk
from unilog.delivery.mirror import visiting
from unilog.journal import lines
from unilog.journal.entries import Status
from unilog.journal.folder import AlreadyOpenError, is_run
from unilog.journal.locate import root_folder
from unilog.journal.summary import Summary
from unilog.journal.writer import Writer
from unilog.run.ending.launcher import Left, left_in
from unilog.util import config
from unilog.util.addresses import shown
from unilog.util.notices import Notices, show
from unilog.util.processes import LAUNCHER

_STARTUP = Path(__file__).parents[1] / "compat" / "startup"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_TIMEOUT = 30.0
_SET_DEATH_SIGNAL = 1  # Linux's PR_SET_PDEATHSIG


def run(
    command: Annotated[list[str], typer.Argument(help="Any command, such as: python train.py", show_default=False)],
    to: Annotated[
        list[str] | None, typer.Option(help="A backend; may be repeated. Default: the trackers that the script uses.")
    ] = None,
    root: Root = None,
) -> None:
    """Run a script that was written for W&B, MLflow or TensorBoard, and log through unilog."""
    for backend in chosen_backends(",".join(to) if to else None, default="csv"):
        check_sdk(backend)
    with tempfile.TemporaryDirectory(prefix="unilog-run-") as notes:
        environment = {
            **os.environ,
            LAUNCHER: notes,
            "PYTHONPATH": os.pathsep.join(filter(None, (str(_STARTUP), os.environ.get("PYTHONPATH")))),
            "UNILOG_DIR": shown(root_folder(root).absolute()),
            **({"UNILOG_CONFIG": str(path)} if (path := config.load().path) else {}),  # the script may change folder
            **({"UNILOG_BACKENDS": ",".join(to)} if to else {}),
        }
        process = _start(command, environment)
        with _passing_signals(process):
            code = process.wait()
        _put_right(left_in(Path(notes)), process.pid, code)
    if code < 0:
        with suppress(OSError):  # SIGKILL has no handler
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    raise typer.Exit(code)


def _start(command: Sequence[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """On Linux, the command does not outlive a launcher that is killed."""
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    try:
        return subprocess.Popen(
            command, env=environment, close_fds=False,
            preexec_fn=None if prctl is None else lambda: prctl(_SET_DEATH_SIGNAL, signal.SIGKILL),
        )  # fmt: skip
    except OSError as error:
        advice = f" Put Python before it: unilog run -- python {command[0]}" * command[0].endswith(".py")
        show(f"Cannot run {command[0]!r}: {error.strerror}.{advice}")
        raise typer.Exit(127 if isinstance(error, FileNotFoundError) else 126) from None


@contextmanager
def _passing_signals(process: subprocess.Popen[bytes]) -> Iterator[None]:
    def pass_on(number: int, frame: object) -> None:
        if signal.Signals(number).name not in ("SIGINT", "SIGQUIT") or not _has_terminal():
            process.send_signal(number)

    numbers = [getattr(signal, name) for name in _PASSED_ON if hasattr(signal, name)]
    earlier = {one: signal.signal(one, pass_on) for one in numbers if signal.getsignal(one) != signal.SIG_IGN}
    try:
        yield
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _has_terminal() -> bool:
    """Whether a key such as Ctrl-C signals the command too, which must not hear it twice."""
    if sys.platform == "win32":
        return True
    with suppress(OSError), open("/dev/tty", "rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False


def _put_right(left: list[Left], command: int, code: int) -> None:
    """End the runs that their process could not, and mark those as failed whose process did not know that it had."""
    status: Status = "finished" if code == 0 else "killed" if code < 0 or code in (130, 137, 143) else "failed"
    summaries = {one: Summary.load(one.folder) for one in left if is_run(one.folder)}
    own = [one for one in summaries if one.process == command] or list(summaries)
    for one, summary in summaries.items():
        is_last = one is [other for other in summaries if other.process == one.process][-1]
        is_final = one in own and is_last and summary.updated >= own[-1].opened - 1
        if not summary.ended:
            _end(one.folder, status if is_final else summary.marked or "killed")
        elif is_final and summary.marked == "finished" != status:
            _end(one.folder, status)


def _end(folder: Path, status: Status) -> None:
    """A process that the command has left running keeps its run."""
    with suppress(AlreadyOpenError), visiting(folder, _TIMEOUT):
        with closing(Writer(folder, Notices())) as writer:
            writer.append([lines.end(lines.Moment(writer.summary.step, writer.summary.epoch, time.time()), status)])
        sync.deliver(folder, _TIMEOUT)
