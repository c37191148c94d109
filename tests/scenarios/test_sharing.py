"""`Run.share` through the run's folder. test_ray.py has it under Ray."""

import os
import pickle
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import stores
from support.processes import only_run, script

import unilog
from unilog.writing.shared_steps import SharedSteps

WORKERS = """
    import multiprocessing, os, sys, time, joblib, unilog

    def play(sharer, number):
        for step in (1, 2, 3):
            sharer.log({"reward": 10 * number * step, "frames": number}, step=step, weight=number)

    def be_killed(sharer, number):
        play(sharer, number)
        time.sleep(0.5)
        os.kill(os.getpid(), 9)

    if __name__ == "__main__":
        with unilog.start("csv", reduce={"frames": "total"}) as run:
            jobs = [(run.share(), number) for number in (1, 3, 1, 3)]
            if sys.argv[1] == "joblib":
                joblib.Parallel(2)(joblib.delayed(play)(*job) for job in jobs)
            elif sys.argv[1] == "killed":
                for job in jobs:
                    (process := multiprocessing.Process(target=be_killed, args=job)).start()
                    process.join()
            else:
                with multiprocessing.get_context(sys.argv[1]).Pool(2) as pool:
                    pool.starmap(play, jobs)
            for _ in range(3):
                run.log({"loss": 1.0})
    """


@pytest.mark.parametrize("workers", ["fork", "spawn", "joblib", "killed"])
def test_workers_values_merge_by_weight_and_totals_are_right_on_every_step(workers):
    done = script(WORKERS, workers)
    history = unilog.read(only_run())
    for curves in (
        stores.csv_scalars(history.dir),
        {name: history.scalars(name) for name in ("train/reward", "train/frames")},
    ):
        assert curves["train/reward"] == [(1, 25), (2, 50), (3, 75)]
        assert curves["train/frames"] == [(1, 8), (2, 16), (3, 24)]
    assert (history.step, history.status) == (3, "finished") and "not kept" not in done.stderr
    assert list(history.dir.glob("inbox/*")) == []


def test_a_flush_sends_the_sharers_steps_and_one_that_outlives_the_run_is_told(warnings):
    with unilog.start("csv") as run:
        run.log({"loss": 1.0}, step=5)
        sharer = pickle.loads(data := pickle.dumps(run.share()))
        sharer.log({"reward": 2, "view": unilog.Image(np.eye(2))})
        sharer.log({"acc": 0.5}, phase="val", step=3)
        sharer.flush()
        run.flush()
        assert stores.csv_scalars(run.dir).items() >= {"train/reward": [(5, 2)], "val/acc": [(3, 0.5)]}.items()
    assert len(data) < 1_000 and len(unilog.read(run.dir).media("view")) == 1 and warnings() == []
    sharer.log({"reward": 3})
    sharer.close()
    (warning,) = warnings()
    assert "has ended" in warning and unilog.read(run.dir).scalars("reward") == [(5, 2)]


def test_a_rewind_takes_the_sharers_later_steps_back():
    with unilog.start("csv", reduce={"frames": "total"}) as run, run.share() as sharer:
        for amount in (1, 1, 1, None, 5, 5):
            if amount is None:
                run.load_state_dict(state)  # noqa: F821
                continue
            run.log({"loss": 1.0})
            sharer.log({"frames": amount}, step=run.step)
            sharer.flush()
            saved = run.state_dict()
            state = saved if run.step == 1 else state  # noqa: F821, F841
    assert unilog.read(run.dir).scalars("frames") == [(1, 1), (2, 6), (3, 11)]


def test_a_disabled_runs_sharer_keeps_nothing(monkeypatch, warnings):
    monkeypatch.setenv("UNILOG_DISABLED", "1")
    with unilog.start() as run, run.share() as sharer:
        sharer.log({"reward": 1})
    assert os.listdir() == [] and warnings() == []


@given(st.lists(st.tuples(st.sampled_from("abc"), st.floats(0, 20)), max_size=40))
def test_no_step_is_complete_before_each_sharer_at_work_has_passed_it(events):
    steps, reached, heard, now, complete = SharedSteps(), {}, {}, time.monotonic(), []
    for sharer, pause in events:
        reached[sharer], heard[sharer] = reached.get(sharer, 0) + 1, now
        steps.note(sharer, reached[sharer], now)
        now += pause
        found = steps.take_complete(now, flushing=False)
        assert all(step < reached[one] for step in found for one in reached if now - heard[one] < 30)
        complete += found
    assert {*complete, *steps.take_complete(now, flushing=True)} == set(range(1, max(reached.values(), default=0) + 1))


RANKS = """
    import sys, numpy as np, torch.distributed as dist, unilog
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    noise = np.random.default_rng(0).integers(0, 256, (1200, 1200, 3), np.uint8)
    for per_rank in (False, True):
        with unilog.start("csv", id=str(per_rank), per_rank=per_rank) as run:
            for step in range(3):
                run.log({"loss": 1.0, "both": f"rank {rank}"})
            if rank == 1:
                run.log({"last": unilog.Image(noise, masks=noise[..., 0] % 2), "table": unilog.Table({"a": [1]})})
            dist.barrier()
    """


@pytest.mark.slow
def test_other_ranks_media_are_kept_under_names_that_rank_0_lacks():
    from support.processes import python, write_script
    from support.servers import free_port

    launch = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    done = python(*launch, f"--master-port={free_port()}", write_script(RANKS))
    for history in map(unilog.read, ("False", "True")):
        ((step, picture),) = history.media("train/last")
        assert (step, picture.width, len(picture.masks), history.media("table")[0][1].rows) == (3, 1200, 1, ((1,),))
        assert [value.text for _, value in history.media("train/both")] == ["rank 0"] * 3
        assert ("rank1/train/both" in history.names) == (history.id == "True")
    assert done.stderr.count("per_rank=True") == 1
