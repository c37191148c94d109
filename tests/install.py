"""Follows the tutorial in clean environments outside the checkout. `make test-install` runs this.

The git URL gives the last commit, so commit first.
"""

import os
import sys
import tempfile
import venv
from pathlib import Path

from support import manual


def from_clone(extras, folder):
    return f'cd "{manual.ROOT}" && pip install ".{extras}"'


def from_wheel(extras, folder):
    manual.shell(f'pip wheel --no-deps --wheel-dir "{folder}" "{manual.ROOT}"', folder / "venv" / "bin")
    (wheel,) = folder.glob("*.whl")
    return f'pip install "{wheel}{extras}"'


def from_git(extras, folder):
    return f'pip install "unilog-ml{extras} @ git+file://localhost{manual.ROOT.as_posix()}"'


def follow_tutorial(source, folder):
    venv.create(folder / "venv", with_pip=True)
    (folder / "tutorial").mkdir()
    os.chdir(folder / "tutorial")

    def command(line):
        if line.startswith('pip install ".['):
            line = source(line.removeprefix('pip install ".').removesuffix('"'), folder)
        print(f"  {line}", flush=True)
        return manual.shell(line, folder / "venv" / "bin")

    manual.follow(manual.TUTORIAL, command)
    location = command("python -c 'import unilog; print(unilog.__file__)'")
    assert Path(location.strip()).is_relative_to(folder), f"unilog came from {location}"


def main(names):
    sources = {"clone": from_clone, "wheel": from_wheel, "git": from_git}
    for variable in list(os.environ):
        if variable.startswith(("MLFLOW_", "UNILOG_", "PYTHONPATH")):
            del os.environ[variable]
    os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", DO_NOT_TRACK="1")
    for name in names or sources:
        print(f"From {name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            follow_tutorial(sources[name], Path(folder).resolve())
            os.chdir(manual.ROOT)
    print("The tutorial works as written.")


if __name__ == "__main__":
    main(sys.argv[1:])
