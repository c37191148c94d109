"""The merging of ranks, driven with calls and times in one process."""

from collections import defaultdict
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from unilog.distributed.merger import CHECKPOINT_WAIT, GRACE, Merger
from unilog.distributed.messages import START, Report, SentCall, advance
from unilog.distributed.pool import Pool
from unilog.journal.calls import TRAIN, Barrier, Call, End, EpochEnd, Flush, PassEnd, PendingValues, Scope, Seek
from unilog.journal.curves.accumulator import Accumulator
from unilog.loggables.shares import Share

TIMEOUT = 30
VAL = Scope("val", "point")
REDUCERS = {"tokens": "sum"}


def train(step, weight=1, **numbers):
    return Call(step, step, 0, 0.0, TRAIN, weight, numbers, samples=weight)


def named(step, at, **numbers):
    return replace(train(step, **numbers), at=at, scope=TRAIN._replace(explicit=True))


def val(at, pass_number=0, name=None, step=None, **numbers):
    scope = VAL._replace(evaluation=name, explicit=step is not None, on_axis=step is not None)
    return Call(at if step is None else step, at, 0, 0.0, scope, 1, numbers, pass_number=pass_number)


def shared(step, share, **numbers):
    return replace(train(step, **numbers), pending=PendingValues(shares=dict.fromkeys(numbers, share)))


def seek(step):
    return Seek(step, 0, 0.0)


def end(step, status="finished"):
    return End(step, 0, 0.0, status)


def checkpoint():
    return Barrier(int, durable=True)


class Job:
    def __init__(self, size=2, start=0, per_rank=False):
        self.now = 100.0
        self.out = []
        self.warnings = []
        pool = Pool(per_rank, lambda scope, key: REDUCERS.get(key, "mean"))
        self.merger = Merger(size, start, TIMEOUT, pool, lambda cause, text: self.warnings.append(text))
        self._positions = [START] * size

    def log(self, rank, *items, answered=0):
        if rank == 0:
            self.merger.add_own(items, self.now)
        else:
            calls = []
            for item in items:
                self._positions[rank] = advance(self._positions[rank], item)
                if isinstance(item, Call):
                    calls.append(SentCall.of(item, self._positions[rank]))
            status = next((item.status for item in items if isinstance(item, End)), None)
            targets = [item.step for item in items if isinstance(item, Seek)]
            self.merger.add_report(rank, Report(calls, self._positions[rank], status, targets, answered), self.now)
        self.wait(0)

    def wait(self, seconds):
        self.now += seconds
        self.out += self.merger.release(self.now)

    def has(self, kind):
        return any(isinstance(item, kind) for item in self.out)

    def curve(self, name, rank=None):
        """As a backend reads the stream: neighbours of one step and pass merge, and a seek takes later steps back."""
        points = []
        for item in self.out:
            if isinstance(item, Seek):
                points = [point for point in points if point[0] <= item.step]
            elif isinstance(item, Call) and name in item.numbers and item.scope.rank == rank:
                same = [point for point in points[-3:] if point[:2] == (item.step, item.pass_number)]
                if not same or points[-1][0] != item.step:
                    same = [(item.step, item.pass_number, Accumulator())]
                    points += same
                same[-1][2].add({name: item.numbers[name]}, item.weight)
        return [(step, values.result(REDUCERS)[name]) for step, _, values in points]


# Waiting


def test_a_step_waits_for_every_rank_and_merges_by_weight():
    job = Job(size=3, per_rank=True)
    job.log(0, train(1, weight=3, x=1, tokens=10))
    job.log(2, train(1, weight=1, tokens=5))
    assert job.out == []
    job.log(1, train(1, weight=2, x=6))
    assert (job.curve("x"), job.curve("tokens"), job.curve("x", rank=1)) == ([(1, 3)], [(1, 15)], [(1, 6)])
    assert [item.samples for item in job.out if item.samples is not None] == [6]


def test_a_late_rank_is_reported_once_and_waited_for_again_when_it_has_caught_up():
    job = Job()
    job.log(1, train(1, x=2))
    job.log(0, *(train(step, x=0) for step in (1, 2, 3)))
    job.wait(TIMEOUT - 1)
    assert (job.curve("x"), job.warnings) == ([(1, 1)], [])
    job.wait(2)
    assert job.curve("x") == [(1, 1), (2, 0), (3, 0)]
    job.log(1, train(2, x=2), train(3, x=2))
    job.log(0, train(4, x=0))
    assert job.curve("x")[3:] == [(2, 2), (3, 2)]
    job.log(1, train(4, x=2))
    assert job.curve("x")[-1] == (4, 1)
    assert [text[:40] for text in job.warnings] == ["Rank 1 has not got past step 1 in 31 s. "]


@pytest.mark.parametrize(("joins", "delay"), [(False, GRACE), (True, 2 * GRACE)])
def test_a_rank_that_never_logs_delays_once_and_in_silence(joins, delay):
    job = Job()
    if joins:
        job.log(1)
    job.log(0, train(1, x=1))
    job.wait(delay - 0.1)
    assert job.out == []
    job.wait(0.2)
    job.log(0, train(2, x=2))
    assert (job.curve("x"), job.warnings) == ([(1, 1), (2, 2)], [])


def test_another_ranks_failure_and_further_steps_end_the_run():
    job = Job()
    job.log(0, train(1, x=0), end(1))
    job.log(1, train(1, x=2), train(2, x=2))
    assert not job.has(End)
    job.log(1, end(2, "failed"))
    assert (job.curve("x"), job.out[-1].status, job.out[-1].step) == ([(1, 1), (2, 2)], "failed", 2)


def test_a_failing_rank_0_waits_only_briefly():
    job = Job()
    job.log(1, train(1, x=2))
    job.log(0, train(1, x=0), end(1, "failed"))
    job.wait(GRACE + 0.1)
    assert (job.out[-1].status, job.warnings) == ("failed", [])


def test_an_epoch_ends_after_every_ranks_validation_but_a_flush_may_be_rank_0s_alone():
    job = Job()
    job.log(0, train(1, x=0), val(1, loss=1), EpochEnd(1, 0, 0.0), Flush(1, 1, 0.0))
    job.log(1, train(1, x=0))
    job.wait(TIMEOUT - 1)
    job.log(1, val(1, loss=3), EpochEnd(1, 0, 0.0))
    assert (job.curve("loss"), type(job.out[-1])) == ([(1, 2)], EpochEnd)
    job.wait(GRACE + 0.1)
    job.log(0, Flush(1, 1, 0.0))
    job.wait(0.6)
    assert ([type(item) for item in job.out[-2:]], job.warnings) == ([Flush, Flush], [])


# Saving a checkpoint


def test_a_checkpoint_waits_for_what_the_others_have_logged_on_its_step():
    job = Job()
    job.log(1, train(1, x=0))
    job.log(0, train(1, x=0), val(1, loss=1), checkpoint())
    assert not job.has(Barrier)
    job.log(1, val(1, loss=3), answered=job.merger.checkpoints)
    assert (job.curve("loss"), type(job.out[-1])) == ([(1, 2)], Barrier)


@pytest.mark.parametrize("theirs", [[], [train(1, x=0)], [train(1, x=0), train(2, x=0)]])
def test_a_checkpoint_is_covered_in_time_whatever_the_others_do(theirs):
    job = Job()
    job.log(1, *theirs)
    job.log(0, train(1, x=0), train(2, x=0), checkpoint())
    job.wait(CHECKPOINT_WAIT)
    assert (job.curve("x"), type(job.out[-1])) == ([(1, 0), (2, 0)], Barrier)


# Loading one


def play(job, own, theirs, order):
    """Rank 0 and rank 1 log their items one by one, and `order` says who goes first."""
    turns = [(0, item) for item in own] + [(1, item) for item in theirs]
    for rank, item in turns if order == "rank 0" else turns[len(own) :] + turns[: len(own)]:
        job.log(rank, item)
        job.wait(0.1)


@pytest.mark.parametrize("order", ["rank 0", "rank 1"])
@pytest.mark.parametrize("trained", [0, 2])
@pytest.mark.parametrize(("start", "target"), [(0, 10), (20, 10), (20, 19), (20, 20), (20, 30)])
@pytest.mark.parametrize("way", ["loads too", "counts on", "names steps"])
def test_a_checkpoint_never_averages_different_steps(order, trained, start, target, way):
    job = Job(start=start)
    origin = start + trained
    for rank in (0, 1):
        job.log(rank, *(train(step, before=step) for step in range(start + 1, origin + 1)))
    steps = range(target + 1, target + 15)
    theirs = {
        "loads too": [seek(target), *(train(step, x=step + 1) for step in steps)],
        "counts on": [train(step - target + origin, x=step + 1) for step in steps],
        "names steps": [named(step, max(step, origin), x=step + 1) for step in steps],
    }[way]
    play(job, [seek(target), *(train(step, x=step - 1) for step in steps)], theirs, order)
    assert (job.curve("x"), job.warnings) == ([(step, step) for step in steps], [])


@pytest.mark.parametrize("order", ["rank 0", "rank 1"])
def test_an_evaluation_after_rank_0s_checkpoint_lands_on_its_step(order):
    job = Job()
    play(job, [seek(10), val(10, loss=1), end(10)], [val(0, loss=3), end(0)], order)
    assert (job.curve("loss"), job.out[-1].step) == ([(10, 2)], 10)


def test_a_slow_ranks_values_from_before_a_rewind_stay_out_of_the_steps_after_it():
    job = Job()
    job.log(1, train(1, x=1))
    job.log(0, *(train(step, x=step) for step in (1, 2, 3)), checkpoint())
    job.wait(CHECKPOINT_WAIT)
    job.log(0, seek(1), train(2, x=20))
    job.log(1, train(2, x=2), train(3, x=3), val(3, x=3))
    job.log(1, seek(1), train(2, x=20), train(3, x=30))
    job.log(0, train(3, x=30))
    assert job.curve("x") == [(1, 1), (2, 20), (3, 30)]


def test_a_slow_ranks_validation_is_not_taken_for_that_of_the_checkpoint():
    job = Job()
    job.log(1, train(1, x=0), train(2, x=0))
    job.log(0, train(1, x=0), train(2, x=0), seek(1), val(1, loss=1))
    job.log(1, val(2, loss=100))
    job.log(1, seek(1), val(1, loss=3))
    assert job.curve("loss") == [(1, 2)]


def test_nothing_of_one_run_goes_to_the_next():
    job = Job()
    job.log(1, train(1, x=1))
    job.log(0, train(1, x=1), train(2, x=2), checkpoint())
    job.wait(CHECKPOINT_WAIT)
    job.out.clear()
    job.merger.leave_run(50)
    job.log(0, seek(10))
    job.log(1, train(2, x=2), train(3, x=12))
    job.log(0, train(11, x=10))
    assert job.curve("x") == [(11, 11)]


# Evaluation passes


def test_passes_pair_up_across_ranks_also_after_one_of_rank_0s_alone():
    job = Job()
    job.log(0, val(0, 1, "own", sample=7), val(0, 2, loss=1), val(0, 3, loss=10))
    job.log(1, val(0, 1, loss=3), val(0, 2, loss=30))
    assert (job.curve("sample"), job.curve("loss")) == ([(0, 7)], [(0, 2), (0, 20)])


def test_passes_of_earlier_steps_wait_for_a_slower_rank():
    job = Job()
    done = PassEnd(9, 0, 0.0)
    job.log(1, train(9, x=0))
    job.log(0, train(9, x=0), val(9, 1, step=3, loss=1), done, val(9, 2, step=6, loss=10), done)
    job.log(1, val(9, 1, step=3, loss=3), done)
    assert job.curve("loss") == [(3, 2)]
    job.log(1, val(9, 2, step=6, loss=30), done)
    assert not job.has(PassEnd)
    job.log(0, train(10, x=0))
    job.log(1, train(10, x=0))
    assert (job.curve("loss"), job.has(PassEnd)) == ([(3, 2), (6, 20)], True)


# Numbers that several ranks hold


def test_terms_add_up_call_by_call_and_a_copy_is_not_summed():
    job = Job()
    for rank, terms in enumerate([(1, 10), (3, 30)]):
        job.log(rank, *(shared(1, Share(0, terms=2), x=term) for term in terms))
        job.log(rank, shared(1, Share(0, terms=2, power=2), norm=3 + rank))
        job.log(rank, shared(1, Share(0, is_copy=rank > 0), tokens=8))
    assert [job.curve(name) for name in ("x", "norm", "tokens")] == [[(1, 22)], [(1, 5)], [(1, 8)]]


def test_a_sum_that_lacks_a_term_is_left_out_with_a_warning():
    job = Job()
    job.log(0, shared(1, Share(0, terms=2), x=1), end(1))
    job.log(1, train(1, y=1), end(1))
    assert job.curve("x") == []
    assert [text[:22] for text in job.warnings] == ["Skipped 'x' at step 1:"]


# Any interleaving


@settings(max_examples=150)
@given(size=st.integers(2, 4), start=st.integers(0, 5), random=st.randoms(use_true_random=True))
def test_any_interleaving_gives_what_one_process_would(size, start, random):
    """The ranks train, validate, end epochs and load checkpoints: all of them, or rank 0 alone."""
    only_rank_0_loads = random.random() < 0.5
    clocks = [start] * size
    streams = [[] for _ in range(size)]
    model = defaultdict(list)
    for action in random.choices(["step", "epoch", "load"], [6, 1, 1], k=random.randint(1, 25)):
        if action == "load":
            target = random.randint(0, 12)
            model = defaultdict(list, {step: rows for step, rows in model.items() if step <= target})
            for rank in range(1 if only_rank_0_loads else size):
                streams[rank].append(seek(target))
                clocks[rank] = target
        for rank, stream in enumerate(streams):
            if action == "epoch":
                stream.append(EpochEnd(clocks[rank], 0, 0.0))
                continue
            clocks[rank] += 1
            value = random.randint(0, 9)
            weight = random.randint(1, 3)
            stream.append(train(clocks[rank], weight, x=value, tokens=value))
            model[clocks[0]].append((value, weight))

    job = Job(size, start)
    for rank, stream in enumerate(streams):
        stream.append(end(clocks[rank]))
    while ranks := [rank for rank, stream in enumerate(streams) if stream]:
        rank = random.choice(ranks)
        count = random.randint(1, 6)
        job.log(rank, *streams[rank][:count])
        del streams[rank][:count]
        job.wait(0.01)

    rows = sorted(model.items())
    assert job.curve("tokens") == [(step, sum(value for value, _ in row)) for step, row in rows]
    means = [sum(value * weight for value, weight in row) / sum(weight for _, weight in row) for _, row in rows]
    assert [value for _, value in job.curve("x")] == pytest.approx(means)
    assert (type(job.out[-1]), job.out[-1].step, job.warnings) == (End, clocks[0], [])


def test_a_rank_0_that_is_slow_to_load_its_checkpoint_is_waited_for_up_to_the_timeout():
    job = Job(start=3)
    job.log(1, train(4, loss=6))
    job.wait(TIMEOUT - 1)
    job.log(0, seek(3), train(4, loss=4), end(4))
    job.log(1, end(4))
    assert job.curve("loss") == [(4, 5)]
