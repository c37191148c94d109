"""A run's life under each framework: forks, rewinds, evaluations of checkpoints, and closing."""

import gc

import pytest
from support import known, stores
from support.known import VAL, assert_curves, curves
from support.processes import expect, only_run, script, started, until
from support.trainers import ALL, DRIVEN, Accelerate

import unilog

FIRST_VAL, LAST_VAL = known.expected()["val/loss"]


def trained(framework, epochs=2, epoch=None, **options):
    trainer = framework(**options)
    with trainer.run:
        trainer.fit(epochs, epoch)
    return trainer.run.dir


@pytest.mark.parametrize("framework", ALL)
def test_a_checkpoint_continues_a_run_that_got_no_further_and_forks_one_that_finished_beyond_it(framework, warnings):
    parent = trained(framework, epochs=1)
    assert trained(framework, epoch=1) == parent
    journal = (parent / "journal.jsonl").read_bytes()
    fork = trained(framework, epoch=1, folder="branch")
    assert (parent / "journal.jsonl").read_bytes() == journal
    assert unilog.read(fork).parent == (parent.name, 3)
    for folder in (parent, fork):
        assert_curves(stores.csv_scalars(folder), known.expected())
    assert warnings() == []


@pytest.mark.parametrize("framework", ALL)
def test_a_checkpoint_rewinds_a_run_that_crashed_beyond_it(framework):
    with pytest.raises(MemoryError):
        trained(framework, crash_at=5)
    trained(framework, epoch=1)
    assert [attempt.status for attempt in unilog.read(only_run()).attempts] == ["failed", "finished"]
    assert_curves(stores.csv_scalars(only_run()), known.expected())


@pytest.mark.parametrize("framework", DRIVEN)
def test_a_run_that_an_earlier_trainer_still_holds_is_forked_and_takes_evaluations(framework, warnings):
    first = framework()
    first.fit()
    tester = framework()
    with tester.run:
        tester.test(epoch=1)
    fork = trained(framework, epoch=1, folder="branch")
    first.run.close()
    assert unilog.read(fork).parent == (first.run.id, 3)
    assert_curves(curves(first.run.dir), known.expected() | {"test/loss": [FIRST_VAL]})
    assert warnings() == []


@pytest.mark.parametrize("framework", DRIVEN)
def test_a_checkpoint_is_evaluated_on_its_own_step_and_takes_nothing_back(framework):
    trainer = framework()
    with trainer.run:
        trainer.fit()
        trainer.test(epoch=1)
    tester = framework()
    with tester.run:
        tester.test(epoch=1)
    assert_curves(curves(only_run()), known.expected() | {"test/loss": [FIRST_VAL, FIRST_VAL]})
    assert unilog.read(only_run()).step == 6


@pytest.mark.parametrize("framework", DRIVEN)
@pytest.mark.slow
def test_a_run_that_another_process_holds_takes_evaluations_and_is_forked(framework, warnings):
    parent = trained(framework, id="held")
    hold = "import unilog; run = unilog.start(id='held'); print('open'); input(); run.close()"
    with started("-c", hold) as holder:
        expect(holder, "open")
        tester = framework()
        with tester.run:
            tester.test(epoch=1)
        fork = trained(framework, epoch=2, epochs=3, folder="branch")
        holder.communicate("\n")
    assert unilog.read(fork).parent == ("held", 6)
    assert_curves(curves(parent), known.expected() | {"test/loss": [FIRST_VAL]})
    assert warnings() == []


def test_accelerates_earlier_state_takes_the_run_back_only_once_it_is_trained():
    trainer = Accelerate()
    with trainer.run as run:
        trainer.fit()
        trainer.test(epoch=1)
        run.flush()
        assert_curves(curves(run.dir), known.expected() | {"test/loss": [FIRST_VAL]})
        trainer.fit(epoch=1)
    assert_curves(curves(run.dir), known.expected())


@pytest.mark.parametrize("framework", ALL)
def test_two_evaluations_never_merge_and_one_can_be_named(framework):
    trainer = framework()
    with trainer.run as run:
        trainer.fit()
        trainer.test()
        trainer.test(VAL[:1])
        with run.evaluation("ood"):
            trainer.test()
    found = curves(run.dir)
    assert_curves(found, {"test/ood/loss": [LAST_VAL]})
    assert [step for step, _ in found["test/loss"]] == [6, 6]
    assert found["test/loss"][0] == pytest.approx(LAST_VAL) != found["test/loss"][1]


@pytest.mark.parametrize("framework", DRIVEN)
def test_a_run_is_closed_once_its_trainer_is_gone(framework):
    framework().fit(1)

    def is_finished():
        gc.collect()
        return unilog.read(only_run()).status == "finished"

    until(is_finished, 20)


@pytest.mark.parametrize("framework", DRIVEN)
@pytest.mark.parametrize(("code", "status"), [(1, "failed"), (0, "finished")])
def test_an_exit_during_fit_gives_its_status(framework, code, status):
    trainer = framework(crash_at=2, error=SystemExit(code))
    with pytest.raises(SystemExit):
        trainer.fit()
    trainer.run.close()
    assert unilog.read(only_run()).status == status


@pytest.mark.slow
def test_an_exit_code_after_fit_fails_only_the_last_fold():
    text = """
        import sys
        from support.trainers import Ignite

        folds = []
        for name in "ab":
            folds.append(Ignite(name, id=name))
            folds[-1].fit(1)
        sys.exit(1)
    """
    script(text, code=1)
    assert [unilog.read(name).status for name in "ab"] == ["finished", "failed"]
