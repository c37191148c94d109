"""Where a run's folder lies, and what an artifact takes from the folders around it."""

from pathlib import Path

import pytest

import unilog


def log(**options):
    with unilog.start([], capture=(), **options) as run:
        run.log({"x": 1})
    return run


@pytest.mark.parametrize("name", ["aux", "NUL", "com1.5"])
def test_a_name_that_windows_reserves_gets_another_folder_unless_it_has_its_own(name):
    folder = log(project=name, id=name).dir
    assert all(part.split(".")[0].lower() not in ("aux", "nul", "com1") for part in folder.parts[-2:])
    assert log(project=name, id=name).dir == folder
    earlier = Path("runs", name, name).absolute()  # as unilog 0.2 named it
    earlier.parent.mkdir()
    folder.rename(earlier)
    assert log(project=name, id=name).dir == earlier and unilog.read(name).step == 3


def test_ids_and_projects_that_differ_in_letter_case_share_no_folder_on_any_system():
    names = [("p", "Base"), ("p", "base"), ("P", "Base"), ("p", "\u00e9"), ("p", "e\u0301")]
    folders = [log(project=project, id=id).dir for project, id in names]
    assert folders[0] == Path("runs/p/Base").absolute() and folders[-1].name != "e\u0301"
    assert len({str(folder).lower() for folder in folders}) == 5
    assert [log(project=project, id=id).dir for project, id in names] == folders


def test_an_artifact_of_the_working_folder_leaves_out_runs_and_their_uploads():
    kept = ["data/journal.jsonl", "train.py"]
    for name in (*kept, "mlruns/p/1/artifacts/artifact/code/train.py"):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text("{}\n")
    for _ in range(2):
        with unilog.start([], capture=()) as run:
            run.log({"code": unilog.Artifact(".")})
    ((_, code),) = unilog.read(run.dir).media("code")
    assert sorted(str(path.relative_to(code.path)) for path in code.path.rglob("*") if path.is_file()) == kept
