"""The recorder's short ways give the calls that its long way gives."""

from dataclasses import replace
from types import MappingProxyType, SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from unilog.journal.calls import TRAIN
from unilog.recording.recorder import Recorder
from unilog.util.notices import Notices

VALUES = st.dictionaries(st.sampled_from(["loss", "epoch", "val_acc"]), st.sampled_from([1, 2.5]), max_size=2)
CALLS = st.lists(st.tuples(VALUES, st.sampled_from([1, 1.0, 0, 32]), st.none() | st.integers(0, 6)), max_size=12)


def recorder():
    gate = SimpleNamespace(attention=False, is_guest=False, expect_values=lambda: None)
    return Recorder(gate, Notices(strict=True), keeps_val_batches=False)


def queued(recorder):
    return [replace(call, time=0) for call in recorder.inbox.calls()], recorder.clock.place, recorder.inbox.credit


@given(CALLS)
def test_record_step_gives_what_record_gives(calls):
    short, long = recorder(), recorder()
    for values, weight, step in calls * 2:
        short.record_step(values, weight, step)
        scope = TRAIN._replace(explicit=step is not None)
        long.record(MappingProxyType(values), scope, weight, step, may_move=True)  # only a dict takes a short way
    assert queued(short) == queued(long)


@given(CALLS)
def test_joining_a_step_gives_what_record_gives(calls):
    short, long = recorder(), recorder()
    for values, weight, steps in calls * 2:
        for one, given_values in ((short, values), (long, MappingProxyType(values))):
            one.clock.begin_step()
            one.record(given_values, TRAIN, weight)
            if steps:
                one.complete_steps(steps, weight)
    assert queued(short) == queued(long)
