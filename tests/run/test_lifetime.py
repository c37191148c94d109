"""Exit, signals and crashes, with real child processes."""

import pickle
import shutil
import signal
import subprocess
import sys
import threading

import pytest
import torch
from support import stores
from support.processes import expect, helpers, only_run, script, started, until, write_script

import unilog

POINTS = [(step, step) for step in range(1, 501)]
LOOP = """
    import sys, time, unilog
    {before}
    run = unilog.start(sys.argv[1])
    for step in range(1, 501):
        run.log({{"x": step}})
    {after}
"""


def loop(after="", before=""):
    return write_script(LOOP.format(before=before, after=after))


def test_without_close_all_points_reach_every_backend_and_the_exit_code_is_kept(database):
    script(LOOP.format(before="", after="sys.exit(3)"), "csv,mlflow,wandb,tensorboard,rerun", code=3)
    for read in (stores.csv_scalars, stores.wandb_scalars, stores.tensorboard_scalars, stores.rerun_scalars):
        assert read(only_run())["train/x"] == POINTS
    assert stores.mlflow_scalars(database)["train/x"] == POINTS


def test_an_uncaught_exception_fails_the_run_and_keeps_the_traceback(database):
    done = script(LOOP.format(before="", after="raise MemoryError('no room')"), "mlflow,wandb", code=1)
    assert "Traceback" in done.stderr and "MemoryError: no room" in done.stderr
    assert unilog.read(only_run()).status == "failed"
    assert stores.mlflow_run(database).info.status == "FAILED" and stores.wandb_exit_code(only_run()) == 1
    assert stores.mlflow_scalars(database)["train/x"] == POINTS


@pytest.mark.parametrize(
    ("error", "status"),
    [(ValueError, "failed"), (KeyboardInterrupt, "killed"), (SystemExit(0), "finished"), (SystemExit(2), "failed")],
)
def test_with_sets_the_status(error, status):
    with pytest.raises(BaseException), unilog.start([]) as run:  # noqa: B017
        raise error
    assert unilog.read(run.dir).status == status


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_flushes_marks_the_run_killed_and_still_ends_the_process(number):
    waiting = "print('ready'); [time.sleep(0.05) for _ in range(1200)]"  # one long sleep can begin too late to hear it
    with started(loop(waiting), "csv") as child:
        expect(child, "ready")
        child.send_signal(number)
        assert child.wait() == -number
    assert unilog.read(only_run()).status == "killed"
    assert stores.csv_scalars(only_run())["train/x"] == POINTS


def test_sigterm_lets_the_earlier_handler_run_and_logging_go_on():
    before = "import signal; stop = []; signal.signal(signal.SIGTERM, lambda *_: stop.append(1))"
    after = "print('ready')\n    while not stop: time.sleep(0.01)\n    run.log({'x': 501})"
    with started(loop(after, before), "csv") as child:
        expect(child, "ready")
        child.terminate()
        assert child.wait() == 0
    assert unilog.read(only_run()).status == "killed"
    assert stores.csv_scalars(only_run())["train/x"] == [*POINTS, (501, 501)]


def test_after_kill_9_the_helper_delivers_the_journal_marks_the_run_killed_and_ends(database):
    with started(loop("time.sleep(0.5); print('ready'); time.sleep(60)"), "mlflow") as child:
        expect(child, "ready")
        assert unilog.read(only_run()).status == "running"
        (helper,) = until(lambda: helpers(child.pid))
        child.kill()
        child.wait()
    assert unilog.read(only_run()).scalars("x") == POINTS and unilog.read(only_run()).status == "killed"
    until(lambda: not helper.is_running() or helper.status() == "zombie")
    assert stores.mlflow_run(database).info.status == "KILLED"
    assert stores.mlflow_scalars(database)["train/x"] == POINTS


def test_a_helper_that_dies_is_started_again(database, no_helper):
    before = helpers()
    with unilog.start("mlflow") as run:
        run.log({"x": 1})
        run.flush()
        (helper,) = until(lambda: helpers() - before)
        helper.kill()
        run.log({"x": 2})
    assert stores.mlflow_scalars(database)["train/x"] == [(1, 1), (2, 2)]
    assert stores.mlflow_run(database).info.status == "FINISHED"
    assert helpers() == before


def test_five_folds_are_five_runs_and_leave_no_thread():
    before, handler = set(threading.enumerate()), signal.getsignal(signal.SIGTERM)
    folders = []
    for fold in range(5):
        with unilog.attach(torch.nn.Linear(1, 1), ["csv", "tensorboard"], watch=True) as run:
            run.log({"fold": fold})
        folders.append(run.dir)
    assert [unilog.read(folder).scalars("fold") for folder in folders] == [[(1, fold)] for fold in range(5)]
    assert set(threading.enumerate()) <= before and signal.getsignal(signal.SIGTERM) == handler
    assert not sys.modules["torch.optim.optimizer"]._global_optimizer_pre_hooks


@pytest.mark.slow
def test_loader_workers_neither_hang_nor_end_the_run():
    script("""
        import torch, unilog

        class Data(list):
            def __getitems__(self, indices):
                self.run.close()
                return [float(index) for index in indices]

        if __name__ == "__main__":
            data = Data(range(4))
            run = data.run = unilog.start()
            for method in ("fork", "spawn"):
                for batch in torch.utils.data.DataLoader(data, num_workers=1, multiprocessing_context=method):
                    run.log({"x": batch})
                assert unilog.read(run.dir).status == "running"
    """)
    assert stores.csv_scalars(only_run())["train/x"] == list(enumerate([0, 1, 2, 3] * 2, 1))


def test_a_closed_run_and_a_pickled_copy_say_that_they_log_nothing(warnings):
    with unilog.start([]) as run:
        pickle.loads(pickle.dumps(run)).log({"x": 1})
    run.log({"x": 1})
    run.close()
    assert unilog.read(run.dir).names == []
    assert "copy of the run" in warnings()[0] and "closed" in warnings()[1]


def test_log_in_a_compiled_step_is_not_traced():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def step(x):
        loss = (x * 2).sum()
        run.log({"loss": loss, "spread": unilog.Histogram(x)})
        return loss + 1

    with unilog.start([]) as run:
        for value in range(20):
            step(torch.full((1,), float(value)))
    assert unilog.read(run.dir).scalars("loss") == [(value + 1, 2 * value) for value in range(20)]
    assert len(graphs) <= 2


def test_close_in_a_finally_block_or_an_exit_hook_sees_the_exception():
    run = unilog.start([], dir="finally")
    with pytest.raises(MemoryError):
        try:
            raise MemoryError
        finally:
            run.close()
    script("import atexit, unilog; atexit.register(unilog.start().close); 1 / 0", code=1)
    assert unilog.read(run.dir).status == unilog.read(only_run()).status == "failed"


def test_a_sigterm_handler_that_is_set_after_start_is_heard_too():
    script(
        """
        import os, signal, sys, unilog
        run = unilog.start()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
        run.log({"x": 1})
        os.kill(os.getpid(), signal.SIGTERM)
        """,
        code=143,
    )
    assert unilog.read(only_run()).status == "killed"


def test_sigterm_ends_a_process_whose_main_thread_is_stuck_outside_python():
    stuck = "import ctypes; lock = ctypes.create_string_buffer(64); take = ctypes.CDLL(None).pthread_mutex_lock"
    with started(loop("take(lock); print('ready'); take(lock)", stuck), "csv") as child:
        expect(child, "ready")
        until(lambda: unilog.read(only_run()).step == 500)
        child.terminate()
        assert child.wait() == 128 + signal.SIGTERM
    assert unilog.read(only_run()).status == "killed" and stores.csv_scalars(only_run())["train/x"] == POINTS


def test_sigterm_ends_a_containers_first_process_too():
    contained = ["unshare", "--pid", "--fork", "--mount-proc"]
    if not shutil.which("unshare") or subprocess.run([*contained, "true"], capture_output=True).returncode:
        pytest.skip("a process namespace is needed")
    code = loop("assert os.getpid() == 1; signal.raise_signal(signal.SIGTERM); run.log({'x': 0})", "import os, signal")
    assert subprocess.run([*contained, sys.executable, code, "csv"]).returncode == 128 + signal.SIGTERM
    assert unilog.read(only_run()).status == "killed" and stores.csv_scalars(only_run())["train/x"] == POINTS


def test_a_run_that_is_first_opened_at_exit_needs_no_new_thread():
    done = script(
        """
        import threading, unilog
        unilog.start(["csv", "mlflow"]).log({"x": 1})

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        threading.Thread.start = refuse
        """,
        env={"RANK": "1", "WORLD_SIZE": "2"},
    )
    assert stores.csv_scalars(only_run())["train/x"] == [(1, 1)] and done.stderr.count("unilog sync") == 1


def test_a_run_started_in_an_exit_hook_is_written_where_no_thread_can_start():
    done = script(
        """
        import atexit, threading, unilog

        def refuse(thread):
            raise RuntimeError("can't create new thread at interpreter shutdown")

        @atexit.register
        def report():
            threading.Thread.start = refuse
            with unilog.start() as run:
                run.log({"x": 1})
        """
    )
    assert stores.csv_scalars(only_run())["train/x"] == [(1, 1)] and "Error" not in done.stderr
