"""``unilog check``."""

import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from unilog.backends import Backend, Checkable, Discardable, PerRun, RunInfo
from unilog.backends.mixins import plain_settings
from unilog.cli.arguments import Root
from unilog.delivery.destinations import Destination, prepare
from unilog.run.options import Options, new_id
from unilog.util import config, remote
from unilog.util.addresses import is_mirrored, local_root, shown
from unilog.util.masking import mask_text
from unilog.util.notices import describe
from unilog.util.text import for_stdout
from unilog.util.threads import start_thread


def check(
    to: Annotated[list[str] | None, typer.Option(help="A backend; may be repeated. Default: a job's own.")] = None,
    timeout: Annotated[float, typer.Option(min=1, help="Seconds to wait for each.")] = 45,
    root: Root = None,
) -> None:
    """Say where each setting comes from, and try the folder and each backend. It leaves no run behind."""
    options = Options.parse(",".join(to) if to else None, dir=root)
    _print_settings(options, {"backends": "--to" * bool(to), "dir": "--dir" * bool(root)})
    if options.disabled:
        _say("failed  UNILOG_DISABLED is set, so a job logs nothing.")
        raise typer.Exit(1)
    works = [_try(f"The folder {shown(options.root)}", lambda: _check_folder(options.root), timeout)]
    for backend in options.backends:
        works.append(_try_backend(backend, options, timeout))
    raise typer.Exit(0 if all(works) else 1)


def _say(line: str) -> None:
    print(for_stdout(mask_text(line)), flush=True)


def _print_settings(options: Options, flags: dict[str, str]) -> None:
    team = config.load()
    _say(f"Config: {team.path or 'no file'}")
    names = ", ".join(type(backend).__name__ for backend in options.backends)
    main = {"backends": names or "none", "dir": shown(options.root), "project": options.default_project()}
    others = {key: "..." if key == "hparams" else value for key, value in team.values.items() if key not in main}
    for key, value in (main | others).items():
        _say(f"  {key} = {value}  ({flags.get(key) or team.source(key) or 'default'})")
    for backend in options.backends:
        name = type(backend).__name__
        for setting, value in plain_settings(backend).items():
            _say(f"  {name}.{setting} = {value}  ({team.path})")
        for setting, variable in backend.traits.variables.items():
            if os.environ.get(variable):
                _say(f"  {name}.{setting} = {os.environ[variable]}  ({variable})")
    print()


def _try(what: str, attempt: Callable[[], str | None], timeout: float) -> bool:
    """On a thread, since a server that is stuck may never answer."""
    outcome: list[tuple[bool, str | None]] = []

    def work() -> None:
        try:
            outcome.append((True, attempt()))
        except Exception as error:
            outcome.append((False, describe(error)))

    if (thread := start_thread("check", work)) is not None:
        thread.join(timeout)
    works, remark = outcome[0] if outcome else (False, f"no answer in {timeout:g} s")
    _say(f"{'ok' if works else 'failed':<7} {what}" + (f": {remark}" if remark else ""))
    return works


def _check_folder(root: Path) -> None:
    if is_mirrored(root):
        remote.check_usable(root, remote.PATIENCE)
        remote.patiently(lambda: remote.children(root))
    local = local_root() if is_mirrored(root) else root.absolute()
    with tempfile.TemporaryFile(dir=next(folder for folder in (local, *local.parents) if folder.exists())) as file:
        file.write(b"\n")


def _try_backend(backend: Backend, options: Options, timeout: float) -> bool:
    try:
        ready = prepare(backend, options.project, None)
    except (ValueError, ImportError) as error:
        _say(f"failed  {type(backend).__name__}: {error}")
        return False
    return _try(Destination(ready, "").label, lambda: _check_backend(ready, options), timeout)


def _check_backend(backend: Backend, options: Options) -> str | None:
    if isinstance(backend, Checkable):
        return backend.check(options.default_project())
    if not backend.traits.remote:
        return None
    if not isinstance(backend, Discardable):
        return "its settings are right, but it cannot be tried without leaving a run"
    with tempfile.TemporaryDirectory() as folder:
        info = RunInfo(id := new_id(), id, options.default_project(), Path(folder), start_time=time.time())
        if isinstance(backend, PerRun):
            backend.enter(info, lambda: None)
        backend.open(info)
        backend.discard()
    return None
