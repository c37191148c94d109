"""Races `log`, `flush`, `close` and traces against one another."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import pytest
from pydantic import field_serializer
from support.driving import driven, train
from support.processes import until

import unilog
from unilog.testing import Memory


@pytest.fixture
def together():
    """Runs functions at once, with threads switching as often as they can, and raises what they raise."""

    def run(*functions):
        ready = threading.Barrier(len(functions))
        with ThreadPoolExecutor(len(functions)) as pool:
            return [one.result() for one in [pool.submit(lambda f=f: (ready.wait(), f())[1]) for f in functions]]

    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield run
    sys.setswitchinterval(usual)


def test_a_flush_while_the_run_is_opening_waits_and_opens_nothing_twice():
    pools, flushes = [], []

    class Slow(Memory):
        label: str = ""

        @field_serializer("label")
        def while_opening(self, label):
            if pools:
                flushes.append(pools.pop().submit(driver.run.flush))
                wait(flushes, 0.3)
            return label

    driver = driven(memory := Slow(label="x"))
    with ThreadPoolExecutor() as pool:
        pools.append(pool)
        train(driver, 3)
    assert [flush.result() for flush in flushes] == [None]
    driver.run.close()
    assert memory.scalars("train/loss") == [(1, 1), (2, 1), (3, 1)] and len(unilog.read(driver.run.dir).attempts) == 1


@pytest.mark.parametrize("round", range(5))
def test_early_values_and_flushes_that_race_the_start_of_training_all_arrive_once(round, together):
    driver = driven(memory := Memory())
    run = driver.run
    together(
        lambda: train(driver, 20),
        run.flush,
        run.flush,
        lambda: [run.log({"n": str(n)}, phase="val") for n in range(50)],
    )
    run.close()
    assert sorted({step for step, _ in memory.scalars("train/loss")}) == list(range(1, 21))
    assert sorted(int(text.text) for _, text in memory.values("val/n")) == list(range(50))


def test_flushes_among_calls_from_many_threads_lose_and_repeat_nothing(together):
    with unilog.start(memory := Memory()) as run:
        log = lambda: [run.log({"x": 1}) for _ in range(500)]  # noqa: E731
        together(log, log, lambda: [run.flush() for _ in range(5)], lambda: [run.state_dict() for _ in range(5)])
    assert memory.scalars("train/x") == [(step, 1) for step in range(1, 1_001)]


def test_a_second_close_returns_only_once_the_first_is_done(together):
    class Slow(Memory):
        def close(self, status):
            threading.Event().wait(0.3)
            super().close(status)

    run = unilog.start(slow := Slow())
    run.log({"x": 1})
    close = lambda: (run.close(), slow.status)[1]  # noqa: E731
    assert together(close, close, close, run.flush)[:3] == ["finished"] * 3
    assert (run.dir / "journal.jsonl").read_text().count('"t":"end"') == 1


@pytest.mark.parametrize("round", range(5))
def test_each_call_that_races_close_is_kept_or_the_refusal_is_said(round, together, warnings):
    run, made = unilog.start([]), []

    def log():
        while not warnings():
            made.append(len(made) + 1)
            run.log({"x": made[-1]})

    together(log, lambda: (until(lambda: made), run.close()))
    assert unilog.read(run.dir).scalars("x") == [(step, step) for step in made[:-1]] and "closed" in warnings()[0]


def test_a_call_that_close_overtakes_is_refused_aloud(warnings):
    class Slow(int):
        def __float__(self):
            run.close()
            return 1.0

    run = unilog.start([])
    run.log({"x": Slow()})
    assert unilog.read(run.dir).names == [] and "closed" in warnings()[0]


def test_a_traces_own_call_joins_its_step_while_another_threads_gets_the_next():
    def trace(context):
        if context.step == 1:
            run.log({"inner": 5})
            other = threading.Thread(target=run.log, args=({"loss": 2},))
            other.start()
            other.join()

    with unilog.start([]) as run:
        run.trace("t", trace)
        run.log({"loss": 1})
        run.log({"loss": 3})
    history = unilog.read(run.dir)
    assert (history.scalars("loss"), history.scalars("inner")) == ([(1, 1), (2, 2), (3, 3)], [(1, 5)])


@pytest.mark.parametrize("method", ["flush", "close"])
@pytest.mark.parametrize("every", [1, 1_000], ids=["while_training", "during_close"])
def test_a_subscriber_that_flushes_or_closes_waits_for_nobody_who_waits_for_it(method, every, warnings):
    returned = []
    with unilog.start(memory := Memory(), timeout=1e6) as run:
        run.subscribe(lambda record: returned.append(getattr(run, method)()), every=every)
        run.log({"x": 1})
        run.log({"x": 2})
        until(lambda: returned or every > 1)
    assert returned and warnings() == []
    assert (memory.scalars("train/x"), memory.status) == ([(1, 1), (2, 2)], "finished")


def test_an_evaluation_on_another_thread_is_one_point_and_renames_nothing_of_the_trainers():
    turn = threading.Barrier(2)

    def evaluate():
        with run.evaluation("ood", step=1):
            for value in (1, 3):
                run.log({"acc": value}, phase="val")
                turn.wait()
                turn.wait()

    with unilog.start(memory := Memory()) as run:
        run.log({"loss": 1})
        run.log({"loss": 1})
        (other := threading.Thread(target=evaluate)).start()
        for _ in range(2):
            turn.wait()
            run.log({"loss": 1})
            run.log({"acc": 9}, phase="val")
            turn.wait()
        other.join()
    assert (memory.scalars("val/ood/acc"), memory.scalars("val/acc")) == ([(1, 2)], [(3, 9), (4, 9)])
