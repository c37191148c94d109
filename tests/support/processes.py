"""Runs scripts and commands as real child processes."""

import functools
import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

TESTS = Path(__file__).parents[1]
ROOT = TESTS.parent


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return result


def write_script(code, name="train.py"):
    Path(name).write_text(textwrap.dedent(code))
    return str(Path(name).absolute())


def _options(env, cwd):
    environment = {**os.environ, "PYTHONPATH": str(TESTS), "PYTHONUNBUFFERED": "1", **(env or {})}
    environment.pop("WANDB_SERVICE", None)  # or the child would share this process's W&B service
    return {"env": environment, "cwd": cwd, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}


def python(*arguments, env=None, cwd=None, code=0):
    done = subprocess.run([sys.executable, *map(str, arguments)], **_options(env, cwd), stdin=subprocess.DEVNULL)
    assert done.returncode == code, done.stdout + done.stderr
    return done


def script(text, *arguments, **options):
    return python(write_script(text), *arguments, **options)


def cli(*arguments, **options):
    return python("-m", "unilog", *arguments, **options)


@contextmanager
def started(*arguments, env=None, cwd=None):
    interruptible = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # background jobs ignore it
    command = [sys.executable, *map(str, arguments)]
    process = subprocess.Popen(command, **_options(env, cwd), stdin=subprocess.PIPE, preexec_fn=interruptible)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
        for pipe in (process.stdin, process.stdout, process.stderr):
            pipe.close()


def expect(process, text):
    """Read the child's output up to a line with `text`."""
    for line in process.stdout:
        if text in line:
            return line
    raise AssertionError(process.stderr.read())


def helpers(pid=None):
    """A process's children that hold an SDK. Others, such as git, come and go as a run begins."""
    found = set()
    for child in psutil.Process(pid).children():
        with suppress(psutil.NoSuchProcess):
            if "unilog.util.child" in " ".join(child.cmdline()):
                found.add(child)
    return found


def only_run(root="runs"):
    (journal,) = Path(root).glob("*/*/journal.jsonl")
    return journal.parent.absolute()
