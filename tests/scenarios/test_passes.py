"""Where one evaluation ends and the next begins. The last and best values must agree with the curve."""

import unilog
from unilog.journal.summary import Summary


def start(**options):
    return unilog.start([], best={"val/acc": "max"}, capture=(), **options)


def seen(run):
    """The curve, and the last and best values as tables show them."""
    last = Summary.load(run.dir).last_values(run.dir)
    return unilog.read(run.dir).scalars("val/acc"), last["val/acc"], last["best/val/acc"]


def test_a_guests_pass_outlasts_the_trainers_epoch_and_flush():
    with start() as run:
        run.log({"loss": 1})
        run.flush()
        with unilog.join(run.dir) as guest, guest.evaluation(step=1):
            guest.log({"acc": 1}, phase="val")
            guest.state_dict()
            run.state_dict()
            run.end_epoch()
            run.flush()
            guest.log({"acc": 0}, phase="val")
    assert seen(run) == ([(1, 0.5)], 0.5, 0.5)


def test_validating_a_checkpoint_again_key_by_key_is_one_pass():
    def validate(run):
        for value in (1, 0):
            run.log({"acc": value}, phase="val")
            run.log({"loss": value}, phase="val")

    with start(id="job") as run:
        run.log({"loss": 1})
        validate(run)
        state = run.state_dict()
    with start(id="job") as run:
        run.load_state_dict(state)
        validate(run)
    assert seen(run) == ([(1, 0.5)], 0.5, 0.5)


def test_late_results_for_one_step_are_two_passes_if_training_went_on_between_them():
    with start() as run:
        for step, value in ((50, 1), (60, 0)):
            run.log({"loss": 1}, step=step)
            run.log({"acc": value}, phase="val", step=40)
    assert seen(run) == ([(40, 1), (40, 0)], 0, 1)


def test_the_values_before_and_after_an_unnamed_block_are_two_passes():
    with start() as run:
        run.log({"acc": 1}, phase="val")
        with run.evaluation():
            run.log({"acc": 0.25}, phase="val")
        run.log({"acc": 0}, phase="val")
    assert seen(run) == ([(0, 1), (0, 0.25), (0, 0)], 0, 1)


def test_a_named_block_within_a_pass_does_not_split_it():
    with start() as run:
        for value in (1, 0):
            run.log({"acc": value}, phase="val")
            with run.evaluation("ood"):
                run.log({"acc": value}, phase="val")
    assert seen(run) == ([(0, 0.5)], 0.5, 0.5)


def test_results_that_are_labelled_with_different_epochs_do_not_merge():
    with start() as run:
        for epoch, acc in ((0, 0.0), (0, 0.5), (1, 0.75)):
            run.log({"epoch": epoch, "val_acc": acc})
    assert [value for _, value in unilog.read(run.dir).scalars("val_acc")] == [0.25, 0.75]
