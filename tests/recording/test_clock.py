from hypothesis import given
from hypothesis import strategies as st

from unilog.journal.calls import EpochEnd, Seek
from unilog.journal.identity import Place, Progress
from unilog.recording.clock import Clock

EPOCHS = st.lists(st.integers(1, 5), min_size=1, max_size=5)


def trained(lengths):
    """A clock after epochs of these lengths, and the step on which each ended."""
    clock, ends = Clock(), []
    for length in lengths:
        for _ in range(length):
            clock.advance()
        (end,) = clock.end_epoch(0)
        assert end.epoch == len(ends)
        ends.append(end.step)
    return clock, ends


@given(st.lists(st.one_of(st.just("advance"), st.just("begin"), st.just("leave"), st.integers(0, 50))))
def test_without_a_seek_the_step_never_falls_and_values_land_on_it_or_on_the_next(moves):
    clock, step = Clock(), 0
    for move in moves:
        if move == "advance":
            clock.advance()
            step += 1
        elif move == "begin":
            clock.begin_step()
        elif move == "leave":
            clock.leave_step()
        else:
            assert clock.move_to(move, ["loss"], 0) == []
            step = max(step, move)
        assert clock.completed == step and clock.current - step in (0, 1)
        assert move != "begin" or clock.current == step + 1
    assert clock.anchored == any(isinstance(move, int) for move in moves)


@given(EPOCHS, st.data())
def test_after_any_checkpoint_and_crash_each_epoch_ends_once_on_its_own_step(lengths, data):
    """The checkpoint may be saved before or after its epoch's end is logged, and the crash may fall between."""
    _, ends = trained(lengths)
    step = data.draw(st.integers(1, ends[-1]))
    whole = sum(end <= step for end in ends)
    saved_first = step in ends and data.draw(st.booleans())
    end_was_lost = step in ends and data.draw(st.booleans())
    if end_was_lost:
        clock, logged = trained(lengths[: whole - 1])
        clock.advance(lengths[whole - 1])
    else:
        clock, logged = trained(lengths)
        logged = logged[:whole]

    events = clock.seek(Place(step, whole - saved_first), 0)
    if saved_first:
        events += clock.end_epoch(0)
    while clock.completed < ends[-1]:
        clock.advance()
        events += clock.end_epoch(0) if clock.completed in ends else []

    assert type(events[0]) is Seek and events[0].step == step
    again = [(event.step, event.epoch) for event in events if isinstance(event, EpochEnd)]
    assert [*((end, epoch) for epoch, end in enumerate(logged)), *again] == [(e, n) for n, e in enumerate(ends)]
    assert clock.place == Place(ends[-1], len(ends))


@given(EPOCHS, EPOCHS)
def test_counting_from_0_and_learning_the_past_later_equals_counting_on(earlier, later):
    before, ends = trained(earlier)
    clock, _ = trained(later)
    clock.go_on_from(Progress(before.place, 7, dict(enumerate(ends, 1))))
    whole, _ = trained(earlier + later)
    assert (clock.place, clock.current, clock.val_batches) == (whole.place, whole.current, 7)
    numbers = range(1, whole.epoch + 1)
    assert list(map(clock.end_of_epoch, numbers)) == list(map(whole.end_of_epoch, numbers))


def test_only_a_continued_runs_own_keys_take_it_back_and_only_before_it_moves_on():
    def continued():
        clock = Clock()
        clock.go_on_from(Progress(Place(10), key_ends={"loss": 10}))
        return clock

    assert (clock := continued()).move_to(4, ["other"], 0) == [] and clock.completed == 10
    assert clock.move_to(4, ["loss"], 0) == [Seek(3, 0, 0, inferred=True)] and clock.completed == 4
    (clock := continued()).advance()
    assert clock.move_to(4, ["loss"], 0) == [] and clock.completed == 11


def test_a_new_run_at_a_checkpoints_place_invents_no_end_of_an_epoch():
    clock = Clock()
    assert clock.seek(Place(30, 1), 0) == [Seek(30, 1, 0)] and clock.place == Place(30, 1)


def test_passes_are_numbered_from_each_step_anew():
    clock = Clock()
    assert [clock.new_pass(), clock.new_pass()] == [1, 2]
    clock.advance()
    assert clock.new_pass() == 1
