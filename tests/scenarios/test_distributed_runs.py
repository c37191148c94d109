"""A run's life on several ranks: checkpoints, forks and evaluations. Most cases share one torchrun."""

import json

import pytest
from support.processes import TESTS, python
from support.ranks_resume import CASES, LAST, PARENT_END, make_parent
from support.servers import free_port

import unilog

pytestmark = pytest.mark.xdist_group("ranks")


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for case in CASES:
            make_parent(case)
        torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
        done = python(*torchrun, "--nproc-per-node=2", TESTS / "support" / "ranks_resume.py")
    assert "has not got past" not in done.stderr
    return folder


def read(job, project):
    (folder,) = (job / "runs" / project).iterdir()
    return unilog.read(folder)


def true_curve(steps):
    return [(step, step) for step in steps]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.project)
def test_all_ranks_go_on_from_a_checkpoint_in_one_run(job, case):
    first, second = (json.loads((job / f"{case.project}.rank{rank}").read_text()) for rank in (0, 1))
    assert first == second
    history = unilog.read(job / first["dir"])
    never_trained = range(PARENT_END + 1, case.step + 1)
    assert history.scalars("train/x") == true_curve(step for step in range(1, LAST + 1) if step not in never_trained)
    assert (history.status, history.step) == ("finished", LAST)
    assert {run.name for run in (job / "runs" / case.project).iterdir()} == {"parent", first["id"]}
    if case.outcome == "fork":
        parent = unilog.read(job / "runs" / case.project / "parent")
        assert history.parent == ("parent", case.step)
        assert (parent.scalars("train/x"), len(parent.attempts)) == (true_curve(range(1, PARENT_END + 1)), 1)
    else:
        assert first["id"] == "parent"


@pytest.mark.parametrize("project", ["again-all", "again-alone"])
def test_ranks_that_have_trained_go_back_together(job, project):
    history = read(job, project)
    assert history.scalars("train/x") == true_curve(range(1, LAST + 1))
    assert history.scalars("val/x") == true_curve(range(5, LAST + 1))


def test_each_evaluation_is_one_point_of_all_ranks(job):
    history = read(job, "evaluate")
    found = [history.scalars(f"test/{name}") for name in ("own/x", "x", "ood/x", "old/x")]
    assert found == [[(6, 7)], [(6, 10), (6, 20)], [(6, 30)], [(2, 2), (4, 4)]]


@pytest.mark.parametrize(("project", "offset"), [("save-all", 0), ("save-alone", -1)])
def test_what_rank_0s_checkpoint_covers_is_on_disk(job, project, offset):
    seen = json.loads((job / f"{project}.rank0").read_text())
    assert seen == {"train": [[step, step + offset] for step in (1, 2, 3)], "val": [[3, 5 + offset]]}
