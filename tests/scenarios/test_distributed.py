"""Real processes, on gloo and loopback."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from support import known, stores
from support.known import assert_curves, curves
from support.processes import TESTS, only_run, python, started, write_script
from support.servers import free_port

import unilog

RANKS = TESTS / "support" / "ranks.py"
SLOW = pytest.mark.slow
ONE_PROCESS = known.expected(train=np.arange(8, dtype=np.float32))


def torchrun(*options):
    return ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", *options]


def one_node(*scenarios):
    return python(*torchrun("--nproc-per-node=2", f"--master-port={free_port()}"), RANKS, *scenarios)


def folder(project, root="runs"):
    (found,) = Path(root, project).iterdir()
    return found


def assert_merged(run_dir):
    found, history = curves(run_dir), unilog.read(run_dir)
    assert [found[f"train/{name}"] for name in "abc"] == [[(1, 1)], [(1, 20)], [(1, 5)]]
    assert (found["train/loss/term"], found["train/tokens"], found["val/loss"]) == ([(2, 3)], [(2, 200)], [(2, 3)])
    assert (found["rank0/train/b"], found["rank1/train/b"], found["epoch"]) == ([(1, 10)], [(1, 30)], [(2, 1)])
    assert [value.text for _, value in history.media("note")] == ["from rank 0"] and history.hparams == {"rank": "0"}


def test_ranks_merge_whatever_each_logs():
    done = one_node("merge", "reducers", "uneven", "logs_on_rank_0", "opens_on_rank_0", "results", "destroyed_first")
    assert_merged(folder("merge"))
    assert done.stdout.count(folder("merge").name) == 2
    reduced = curves(folder("reducers"))
    assert reduced["train/tokens"] == [(1, 130), (2, 260)]
    assert (reduced["train/norm"], reduced["train/norm/max"]) == ([(1, 3), (2, 4)], [(1, 5), (2, 6)])
    assert curves(folder("uneven"))["train/x"] == [(step, 0.5 if step <= 7 else 1) for step in range(1, 13)]
    assert unilog.read(folder("uneven")).step == 12
    assert curves(folder("logs_on_rank_0"))["train/x"] == [(1, 0), (2, 1), (3, 2)]
    assert curves(folder("opens_on_rank_0"))["train/x"] == [(1, 1)]
    assert stores.csv_scalars(folder("destroyed_first"))["train/x"] == [(step + 1, step + 0.5) for step in range(500)]
    results = unilog.read(folder("results"))
    both = ((1, 0, 0), (2, 1, 0), (0, 0, 1))
    assert [(step, matrix.counts) for step, matrix in results.media("mistakes")] == [(1, both), (2, both)]
    assert [(step, curve.area) for step, curve in results.media("roc")] == [(1, 1), (2, 1)]
    assert "Rank 1" not in done.stderr


@pytest.mark.slow
def test_other_hosts_report_their_system_alerts_and_stacks():
    one_node("two_hosts")
    history = unilog.read(folder("two_hosts"))
    texts = [value.text for _, value in history.media("alerts")]
    assert sorted(text for text in texts if "stalled" not in text) == ["from 0", "from 1", "from all"]
    assert history.scalars("system/cpu_utilization_percentage") and history.scalars("x") == [(1, 0.5)]
    assert "dist.barrier()" in history.media("rank1/stacks")[-1][1].data.decode()


@pytest.mark.slow
def test_a_slow_or_dead_rank_is_reported_and_hangs_nothing():
    done = one_node("slow", "dead")
    assert done.stderr.count("Rank 1 has not got past step") == 2
    assert curves(folder("slow"))["train/x"][0] == (1, 0.5) and unilog.read(folder("slow")).status == "finished"
    assert curves(folder("dead"))["train/x"] == [(1, 0.5), (2, 0.5), (3, 0), (4, 0)]


@pytest.mark.slow
def test_two_nodes_need_no_shared_disk():
    port = free_port()
    with ExitStack() as stack:
        nodes = []
        for node in "01":
            Path(node).mkdir()
            command = torchrun("--nnodes=2", f"--node-rank={node}", f"--master-port={port}")
            nodes.append(stack.enter_context(started(*command, RANKS, "merge", "destroyed_first", cwd=node)))
        for node in nodes:
            assert (node.communicate()[1], node.returncode)[1] == 0
    assert_merged(folder("merge", "0/runs"))
    assert curves(folder("destroyed_first", "0/runs"))["train/x"] == [(step + 1, step + 0.5) for step in range(500)]
    assert list(Path("1").iterdir()) == []


def test_two_ranks_give_the_curves_of_one_process_on_the_same_global_batches():
    import keras

    ways = ("plain", "accelerate", "hugging_face") + ("keras",) * hasattr(keras.Model, "_initialize_ddp")
    assert "unilog's hook" not in one_node(*ways).stderr
    for way in ways:
        assert_curves(stores.csv_scalars(folder(way)), ONE_PROCESS)
    assert curves(folder("plain"))["gradients/global_norm"][0] == (1, 3)
    history = unilog.read(folder("hugging_face"))
    ((step, best),) = history.media("checkpoints/best")
    assert step == history.best("val/loss", "min")[0] and len(list(best.path.glob("rng_state_*"))) == 2


@pytest.mark.parametrize(
    "strategy", [pytest.param("ddp", marks=SLOW), pytest.param("ddp_spawn", marks=SLOW), "ddp_fork"]
)
def test_lightning(strategy, database):
    done = python(RANKS, strategy, env={"BACKENDS": "csv,mlflow" if strategy == "ddp_spawn" else "csv"})
    tested = "test/ood/loss" if strategy == "ddp_spawn" else "test/loss"
    wanted = ONE_PROCESS | {tested: ONE_PROCESS["val/loss"][1:], "train/score": [(4, 4)]}
    wanted |= {
        "train/synced": [(step, 3) for step in (1, 2, 3, 4)],
        "train/rank": [(step, 0.5) for step in (1, 2, 3, 4)],
    }
    assert_curves(stores.csv_scalars(only_run()), wanted)
    history = unilog.read(only_run())
    assert history.status == "finished" and len(history.media("weights/model.w")) == 2
    if strategy == "ddp_spawn":
        assert_curves(stores.mlflow_scalars(database), wanted)
        assert stores.mlflow_run(database).info.status == "FINISHED"
    else:
        assert_forked([line.split()[1] for line in done.stdout.splitlines() if line.startswith("fork ")])


def assert_forked(ids):
    """`ids` are what each process took the fork to be."""
    (fork,) = {run.name for run in Path("forks/p").iterdir()} - {"parent"}
    assert set(ids) == {fork} and unilog.read(f"forks/p/{fork}").parent == ("parent", 2)
    parent = curves("forks/p/parent")
    assert_curves(parent, ONE_PROCESS)
    assert "test/loss" not in parent
    found = curves(f"forks/p/{fork}")
    assert_curves({name: found[name][: len(curve)] for name, curve in ONE_PROCESS.items()}, ONE_PROCESS)
    ranks = [(step, 0.5) for step in range(1, 7)]
    assert_curves(found, {"train/own": ranks, "test/loss": ONE_PROCESS["val/loss"][:1], "test/own": [(2, 0.5)]})


@pytest.mark.parametrize(
    "variables", [("SLURM_PROCID", "SLURM_NTASKS"), ("RANK", "WORLD_SIZE")], ids=lambda variables: variables[0]
)
def test_jobs_that_only_share_a_launchers_variables_stay_independent(variables):
    path = write_script("import sys, unilog; unilog.start(project='p').log({'x': int(sys.argv[1])})")
    for rank in "01":
        python(path, rank, env=dict(zip(variables, (rank, "2"), strict=True)))
    assert sorted(stores.csv_scalars(run)["train/x"] for run in Path("runs/p").iterdir()) == [[(1, 0)], [(1, 1)]]
