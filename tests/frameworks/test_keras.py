"""`make test` runs this file on torch and on JAX, and `make test-tensorflow` on TensorFlow."""

import copy
import pickle
import threading

import keras
import numpy as np
import pytest
from support import known, stores
from support.known import TRAIN, VAL, assert_curves, curves, keras_data, keras_fit, keras_model
from support.processes import only_run

import unilog
from unilog.frameworks.keras import UnilogCallback, state
from unilog.run.ending import exits

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(50, 3)).astype("float32"), RANDOM.integers(0, 2, (50, 1)).astype("float32")


def test_step_values_are_true_also_for_a_short_last_batch(warnings):
    with unilog.attach(model := keras_model()) as run:
        keras_fit(model, callbacks=(mine := []))
        result = model.evaluate(*keras_data(VAL), verbose=0)
        run.log({"score": keras.ops.ones(())})
    assert_curves(stores.csv_scalars(run.dir), known.expected() | {"test/loss": [(6, result)], "train/score": [(6, 1)]})
    hparams = unilog.read(run.dir).hparams
    assert (hparams["fit.batch_size"], hparams["optimizer.learning_rate"], hparams["model.parameters"]) == (4, 0.125, 1)
    assert mine == [] and "fit" not in vars(model) and warnings() == []


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32", "bool"])
def test_the_backends_own_tensors_and_variables_are_values(dtype, warnings):
    ones, variable = keras.ops.cast(keras.ops.ones((2, 2)), dtype), keras.Variable(3.0)
    with unilog.start([]) as run:
        values = {"scalar": ones[0, 0], "single": ones[:1, :1], "variable": variable}
        run.log({**values, "histogram": unilog.Histogram(ones), "image": unilog.Image(ones)}, weight=ones[0, 0])
        variable.assign(4.0)
    history = unilog.read(run.dir)
    assert [history.scalars(name) for name in values] == [[(1, 1)], [(1, 1)], [(1, 3)]]
    assert history.media("histogram")[0][1].counts == (4,) and len(history.media("image")) == 1 and warnings() == []


def test_the_explicit_callback_and_validation_batches():
    keras_fit(keras_model(), callbacks=[callback := UnilogCallback("csv", val_batches=True)])
    found = stores.csv_scalars(callback.run.dir)
    assert_curves(found, known.expected())
    (_, first), (_, second) = found["val_batch/loss"][:2]
    assert len(found["val_batch/loss"]) == 4 and (4 * first + 2 * second) / 6 == pytest.approx(found["val/loss"][0][1])


def test_means_are_per_step_other_metrics_say_running_and_epochs_equal_history(warnings):
    inputs = keras.Input((3,))
    model = keras.Model(inputs, {name: keras.layers.Dense(1, "sigmoid", name=name)(inputs) for name in "ab"})
    metrics = {"a": ["mae", keras.metrics.AUC(name="auc")], "b": ["mae", keras.metrics.RootMeanSquaredError("rmse")]}
    model.compile(keras.optimizers.SGD(0.0), dict.fromkeys("ab", "mse"), {"a": 1.0, "b": 0.5}, metrics)
    targets = {"a": Y, "b": 1 - Y}
    with unilog.attach(model, []) as run:
        history = model.fit(X, targets, 16, 2, 0, validation_data=(X, targets), shuffle=False).history
    found, predicted = curves(run.dir), model.predict(X[48:], verbose=0)
    for name in "ab":
        errors = predicted[name] - targets[name][48:]
        assert found[f"train/{name}_mae"][3] == (4, pytest.approx(np.abs(errors).mean(), 1e-4))
        assert found[f"train/{name}_loss"][3] == (4, pytest.approx((errors**2).mean(), 1e-4))
    assert {"train/a_auc_running", "train/b_rmse_running"} < found.keys() and not {
        "train/a_auc",
        "train/b_rmse",
    } & found.keys()
    for key, values in history.items():
        assert found[f"val/{key[4:]}" if key.startswith("val_") else f"train_epoch/{key}"] == list(
            zip((4, 8), values, strict=True)
        )
    assert unilog.read(run.dir).hparams["loss_weights.b"] == 0.5 and warnings() == []


def test_the_rate_is_the_one_that_the_step_used():
    schedule = keras.optimizers.schedules.ExponentialDecay(0.125, 1, 0.5)
    with unilog.attach(model := keras_model(keras.optimizers.SGD(schedule)), []) as run:
        keras_fit(model)
    assert_curves(curves(run.dir), {"train/lr": [(step, 0.25 / 2**step) for step in range(1, 7)]})
    with unilog.attach(model := keras_model(), []) as run:
        keras_fit(model, callbacks=[keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)])
    assert curves(run.dir)["train/lr"] == [(step, 0.0625 if step < 4 else 0.03125) for step in range(1, 7)]


def test_accumulated_batches_are_one_step():
    with unilog.attach(model := keras_model(keras.optimizers.SGD(0.125, gradient_accumulation_steps=3)), []) as run:
        keras_fit(model)
    found = curves(run.dir)
    assert [step for step, _ in found["train/loss"]] == [1, 2] and found["train/loss"][0][1] == (TRAIN**2).mean()


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="older releases have it only on the other backends")
def test_steps_per_execution_gives_a_point_for_each_group():
    with unilog.attach(model := keras_model(steps_per_execution=2), []) as run:
        keras_fit(model)
    found, (first, second, third, *_) = curves(run.dir), known.expected()["train/loss"]
    assert [step for step, _ in found["train/loss"]] == [2, 3, 5, 6]
    assert [value for _, value in found["train/loss"][:2]] == pytest.approx([(first[1] + second[1]) / 2, third[1]])


def test_an_error_fails_the_run_and_id_with_initial_epoch_resumes_it():
    def crash(batch, logs):
        if run.step == 5:
            raise MemoryError

    run = unilog.attach(model := keras_model(), id="a")
    saving = keras.callbacks.ModelCheckpoint("model.keras")
    with pytest.raises(MemoryError):
        keras_fit(model, callbacks=[saving, keras.callbacks.LambdaCallback(on_train_batch_begin=crash)])
    run.close()
    assert unilog.read(run.dir).status == "failed"
    with unilog.attach(model := keras.models.load_model("model.keras"), id="a"):
        keras_fit(model, initial_epoch=1)
    assert_curves(stores.csv_scalars(only_run()), known.expected())


def test_a_second_fit_goes_on_and_copies_are_not_attached():
    with unilog.attach(model := keras_model(), []) as run:
        keras_fit(model, epochs=1)
        for other in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            keras_fit(other)
        model.compile(keras.optimizers.SGD(known.RATE), "mse")
        model.fit(*keras_data(TRAIN), 4, 1, 0, [], validation_data=keras_data(VAL), shuffle=False)
    assert_curves(curves(run.dir), known.expected())


def test_watch_gives_what_the_backend_has_and_says_at_attach_what_it_lacks(warnings):
    traces = {"w": lambda context: context.model.weights[0]}
    with unilog.attach(model := keras_model(), [], watch={"what": "all", "every": 2}, traces=traces) as run:
        said = warnings()
        keras_fit(model)
    history = unilog.read(run.dir)
    assert history.media("weights/w/kernel")[0][1].mean == history.scalars("train/w")[1][1] == 1.65625
    if keras.backend.backend() == "torch":
        assert (
            history.media("activations/w")[0][1].mean == 0.375
            and history.media("gradients/w/kernel")[0][1].mean == -10.25
        )
    assert len(said) == len(warnings()) == (0 if keras.backend.backend() == "torch" else 2)


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="a train_step is written for one backend")
def test_a_custom_train_step_with_its_own_keys():
    class Custom(keras.Model):
        def __init__(self):
            super().__init__()
            self.tracker = keras.metrics.Mean(name="tracked")

        def call(self, x):
            return x

        def train_step(self, data):
            self.tracker.update_state(data[1])
            return {"renamed": self.tracker.result(), "raw": data[1].max()}

    (model := Custom()).compile()
    with unilog.attach(model, []) as run:
        keras_fit(model, epochs=1, validation_data=None)
    found = curves(run.dir)
    assert found["train/renamed"] == [(1, 1.5), (2, 5.5), (3, 8.5)] and found["train/raw"] == [(1, 3), (2, 7), (3, 9)]


@pytest.mark.parametrize("meddle", ["on_train_batch_begin", "on_train_batch_end"])
def test_callbacks_that_reset_the_metrics_or_evaluate_change_no_step_value(meddle):
    if "end" in meddle and keras.backend.backend() == "jax" and keras.__version__ == "3.11.0":
        pytest.skip("this release of Keras cannot itself go on with fit after evaluate")

    class Meddler(keras.callbacks.Callback):
        def act(self, batch, logs=None):
            self.model.evaluate(*keras_data(VAL), verbose=0) if "end" in meddle else self.model.reset_metrics()

    setattr(Meddler, meddle, Meddler.act)
    with unilog.attach(model := keras_model(), []) as run:
        keras_fit(model, callbacks=[Meddler()])
    assert_curves(curves(run.dir), {"train/loss": known.expected()["train/loss"]})


@pytest.mark.skipif(keras.backend.backend() != "torch", reason="a train_step is written for one backend")
def test_a_models_own_optimizer_is_logged_and_the_unused_default_is_not():
    class Own(keras.Sequential):
        def train_step(self, data):
            self.own.apply([keras.ops.ones((1, 1))], self.trainable_weights)
            return {"loss": 1.0}

    (model := Own([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])).compile()
    model.own = keras.optimizers.SGD(0.25)
    with unilog.attach(model, []) as run:
        keras_fit(model, epochs=1, validation_data=None)
    found, hparams = curves(run.dir), unilog.read(run.dir).hparams
    assert found["train/lr/own"] == [(1, 0.25), (2, 0.25), (3, 0.25)] and "train/lr" not in found
    assert hparams["optimizer.own.name"] == "SGD" and "optimizer.name" not in hparams


def test_a_result_for_each_class_gives_a_curve_for_each(warnings):
    guesses = np.eye(2, dtype="float32")[[0, 0, 1]]
    truth = np.eye(2, dtype="float32")[[0, 1, 1]]
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(2, kernel_initializer="identity")])
    model.compile(keras.optimizers.SGD(0.0), "mse", metrics=[keras.metrics.F1Score(name="f1")])
    with unilog.attach(model, []) as run:
        model.fit(guesses, truth, validation_data=(truth, truth), verbose=0)
    assert_curves(curves(run.dir), {"train_epoch/f1/0": [(1, 2 / 3)], "val/f1/1": [(1, 1)]})
    assert warnings() == []


def test_a_backup_continues_its_run_without_an_id():
    def crash(batch, logs):
        if first.run.step == 5:
            raise MemoryError

    first = UnilogCallback("csv")
    crasher = keras.callbacks.LambdaCallback(on_train_batch_begin=crash)
    with pytest.raises(MemoryError), first.run:
        keras_fit(keras_model(), callbacks=[keras.callbacks.BackupAndRestore("backup"), crasher, first])
    second = UnilogCallback("csv")
    with second.run:
        keras_fit(keras_model(), callbacks=[keras.callbacks.BackupAndRestore("backup"), second])
    assert_curves(stores.csv_scalars(only_run()), known.expected())


def test_a_loaded_model_forks_the_run_that_id_names():
    with unilog.attach(model := keras_model(), id="a") as parent:
        keras_fit(model, callbacks=[keras.callbacks.ModelCheckpoint("{epoch}.keras")])
    journal = (parent.dir / "journal.jsonl").read_bytes()
    with unilog.attach(model := keras.models.load_model("1.keras"), id="a", fork=True) as fork:
        keras_fit(model, initial_epoch=1)
    assert unilog.read(fork.dir).parent == ("a", 3) and (parent.dir / "journal.jsonl").read_bytes() == journal
    assert_curves(curves(fork.dir), known.expected())


def test_weights_that_were_saved_within_an_epoch_or_restored_as_best_are_evaluated_on_their_step():
    saver = keras.callbacks.ModelCheckpoint("{epoch}-{batch}.weights.h5", save_weights_only=True, save_freq=2)
    worst = keras.callbacks.EarlyStopping("loss", patience=5, mode="max", restore_best_weights=True)
    with unilog.attach(model := keras_model(), []) as run:
        keras_fit(model, callbacks=[saver, worst])
        best = model.evaluate(*keras_data(VAL), verbose=0)
        model.load_weights("2-1.weights.h5")
        fourth = model.evaluate(*keras_data(VAL), verbose=0)
    assert_curves(curves(run.dir), known.expected() | {"test/loss": [(3, best), (4, fourth)]})


def test_an_epoch_that_is_cut_short_is_not_counted():
    def stop(batch, logs):
        model.stop_training = run.step == 3

    with unilog.attach(model := keras_model(), []) as run:
        keras_fit(model, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=stop)])
    assert (run.step, curves(run.dir)["epoch"]) == (4, [(3, 1)])


def fit_eight_batches(callbacks, accumulation, **options):
    """Two epochs, with a schedule, a short last batch, and a batch that has no weight."""
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, "sigmoid", kernel_initializer="ones")])
    schedule = keras.optimizers.schedules.ExponentialDecay(0.125, 1, 0.9)
    optimizer = keras.optimizers.SGD(schedule, gradient_accumulation_steps=accumulation)
    model.compile(optimizer, "mse", metrics=[keras.metrics.RootMeanSquaredError("rmse")], weighted_metrics=["mae"])
    weights = (np.arange(50) // 7 != 3).astype("float32")
    with unilog.attach(model, [], **options) as run:
        model.fit(X, Y, 7, 2, 0, callbacks, sample_weight=weights, shuffle=False)
    return unilog.read(run.dir)


@pytest.mark.skipif(keras.backend.backend() == "tensorflow", reason="there Keras itself reads each batch's logs")
@pytest.mark.parametrize("accumulation", [None, 2])
def test_only_an_epochs_first_and_last_batch_wait_for_the_device(accumulation, deferred, monkeypatch, warnings):
    pytest.importorskip("keras", "3.12")  # 3.11 itself reads each batch's logs on torch
    from keras.src.utils import python_utils

    begun = []
    waited = set()

    def spy_on(module, name, waits):
        function = getattr(module, name)

        def spy(value):
            if begun and waits(value) and threading.current_thread() is threading.main_thread():
                waited.add(begun[-1])
            return function(value)

        monkeypatch.setattr(module, name, spy)

    spy_on(python_utils, "pythonify_logs", bool)
    spy_on(state, "read_now", lambda value: True)
    counting = keras.callbacks.LambdaCallback(on_train_batch_begin=lambda batch, logs: begun.append(batch))
    found = fit_eight_batches([counting], accumulation)
    assert waited == {0, 7}
    in_order = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    expected = fit_eight_batches([counting, in_order], accumulation)
    assert waited == set(range(8))
    names = {name for name in expected.names if name.startswith("train")}
    assert names == {name for name in found.names if name.startswith("train")}
    assert {"train/loss", "train/mae", "train/rmse_running", "train/lr"} < names and warnings() == []
    assert {name: found.scalars(name) for name in names} == {name: expected.scalars(name) for name in names}
    (_, steps), *_ = found.scalars("perf/steps_per_second")
    (_, samples), *_ = found.scalars("perf/samples_per_second")
    assert 3 < samples / steps / (accumulation or 1) <= 7.001  # which batches the point covers depends on time


def test_batches_that_are_not_waited_for_outlast_a_reset_and_give_a_trace_floats(deferred):
    class Resetting(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            self.model.reset_metrics()

    traces = {"is_float": lambda context: isinstance(context.outputs["loss"], float)}
    with unilog.attach(model := keras_model(), [], traces=traces) as run:
        keras_fit(model, callbacks=[Resetting()])
    expected = {"train/loss": known.expected()["train/loss"], "train/is_float": [(step, 1) for step in range(1, 7)]}
    assert_curves(curves(run.dir), expected)


def test_a_subclass_of_the_callback_hears_of_batches_in_order(deferred):
    class Own(UnilogCallback):
        def on_train_batch_end(self, batch, logs=None):
            super().on_train_batch_end(batch, logs)
            self.run.log({"batch": batch})

    keras_fit(keras_model(), callbacks=[callback := Own([])])
    callback.run.close()
    assert curves(callback.run.dir)["train/batch"] == [(step, (step - 1) % 3) for step in range(1, 7)]


def echo_model(**optimizer):
    """It predicts 0 and does not learn, so its loss is the label."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Lambda(lambda x: x * 0)])
    model.add(keras.layers.Dense(1, use_bias=False))
    model.compile(keras.optimizers.SGD(0.0, **optimizer), lambda y, _: y + 0 * keras.ops.nan_to_num(_), metrics=["mse"])
    return model


def column(*values):
    return np.ones((len(values), 1), "float32"), np.array(values, "float32")[:, None]


@pytest.mark.parametrize("waits", [True, False])
@pytest.mark.parametrize("bad", [np.nan, np.inf, 2.0**40])
def test_a_bad_batch_spoils_no_other_step_and_keras_sees_what_it_would(bad, waits, request, warnings):
    def fit(model):
        seen = {}
        listener = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.update({batch: logs}))
        listener.async_safe = not waits
        data = column(1, bad, 3, 4, 5, 6)
        options = {"shuffle": False, "validation_data": data}
        history = model.fit(*data, 1, 1, 0, [listener], **options).history
        return [history["loss"][0], history["val_loss"][0], *(seen[batch]["loss"] for batch in range(6))]

    if not waits:
        request.getfixturevalue("deferred")
    with unilog.attach(model := echo_model(), [], val_batches=True) as run:
        theirs = fit(model)
    np.testing.assert_allclose(theirs, fit(echo_model()), rtol=1e-6)
    for name in ("train/loss", "val_batch/loss"):
        np.testing.assert_allclose(curves(run.dir)[name], list(enumerate([1, bad, 3, 4, 5, 6], 1)))
    assert not any("failed" in said for said in warnings())


def test_each_update_of_train_on_batch_is_a_step_and_its_results_are_unchanged(warnings):
    plain = echo_model(gradient_accumulation_steps=2)
    with unilog.attach(model := echo_model(gradient_accumulation_steps=2), []) as run:
        for label in (1, 3, 5, 7):
            ours, theirs = (one.train_on_batch(*column(label), return_dict=label == 7) for one in (model, plain))
            assert ours == theirs
            run.log({"mine": label})
        model.evaluate(*column(9), verbose=0)
        for label in (10, 20):
            model.train_on_batch(*column(label))
    found = curves(run.dir)
    assert found["train/loss"] == [(1, 2), (2, 6), (3, 15)] and found["train/mine"] == [(1, 2), (2, 6)]
    assert found["test/loss"] == [(2, 9)] and found["train/lr"] == [(1, 0), (2, 0), (3, 0)] and warnings() == []


def test_train_on_batch_goes_on_from_a_loaded_state_and_ends_as_finished_unclosed():
    with unilog.attach(model := echo_model(), []) as first:
        model.train_on_batch(*column(1))
        saved = first.state_dict()
    run = unilog.attach(model := echo_model(), [])
    run.load_state_dict(saved)
    model.train_on_batch(*column(2))
    exits.close_all()
    assert curves(only_run())["train/loss"] == [(1, 1), (2, 2)] and unilog.read(only_run()).status == "finished"


@pytest.mark.parametrize("trains", [False, True])
def test_a_users_own_loop_can_call_the_callback(trains, warnings):
    callbacks = keras.callbacks.CallbackList([callback := UnilogCallback([])], model=(model := echo_model()))
    with callback.run as run:
        callbacks.on_train_begin()
        for label in (1.0, 2.0, 3.0):
            callbacks.on_train_batch_begin(0)
            logs = model.train_on_batch(*column(label), return_dict=True) if trains else {"loss": label}
            callbacks.on_train_batch_end(0, logs)
        callbacks.on_train_end()
    assert curves(run.dir)["train/loss"] == [(1, 1), (2, 2), (3, 3)] and warnings() == []


def test_a_users_own_loop_that_tells_only_of_epochs_keeps_their_results(warnings):
    callbacks = keras.callbacks.CallbackList([callback := UnilogCallback([])], model=(model := echo_model()))
    callbacks.on_train_begin()
    for epoch in range(2):
        for _ in range(3):
            model.train_on_batch(*column(1))
        callbacks.on_epoch_end(epoch, {"loss": 5.0 - epoch, "val_loss": 7.0 - epoch})
    exits.close_all()
    found = curves(callback.run.dir)
    assert (found["train_epoch/loss"], found["val/loss"]) == ([(3, 5), (6, 4)], [(3, 7), (6, 6)])
    assert unilog.read(callback.run.dir).status == "finished" and warnings() == []
