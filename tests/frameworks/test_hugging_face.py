import copy
import json
import math
from pathlib import Path

import numpy as np
import pytest
import transformers
from support import known, stores
from support.known import assert_curves, curves, hugging_face_trainer
from support.processes import only_run

import unilog


def test_loss_terms_evaluation_and_arguments(warnings):
    trainer = hugging_face_trainer(logging_steps=4, hub_token="hunter2")
    with unilog.attach(trainer) as run:
        trainer.train()
        metrics = trainer.predict(trainer.eval_dataset).metrics
    found = curves(run.dir)
    assert_curves(found, known.expected() | {"test/loss": [(6, metrics["test_loss"])]})
    assert found["train/offset"][:2] == [(1, 1.5), (2, 5.125)] and len(found["train/offset"]) == 6
    assert not [name for name in found if "eval" in name or name in ("train/train_loss", "train/epoch")]
    assert unilog.read(run.dir).hparams["trainer.learning_rate"] == 0.125
    assert b"hunter2" not in (run.dir / "journal.jsonl").read_bytes() and warnings() == []


def test_accumulated_batches_are_one_step():
    trainer = hugging_face_trainer(per_device_train_batch_size=2, gradient_accumulation_steps=2)
    with unilog.attach(trainer, []) as run:
        trainer.train()
    assert_curves(curves(run.dir), known.expected())


def test_a_nan_loss_is_visible():
    trainer = hugging_face_trainer(
        train=np.array([1] * 8 + [math.nan], np.float32), num_train_epochs=1, logging_steps=1
    )
    with unilog.attach(trainer, []) as run:
        trainer.train()
    assert [math.isnan(value) for _, value in curves(run.dir)["train/loss"]] == [False, False, True]


@pytest.mark.parametrize("step", [3, 4])
def test_an_error_fails_the_run_and_a_checkpoint_resumes_it(step):
    class Crashing(known.Outputs):
        def forward(self, labels):
            if run.step == 5:
                raise MemoryError
            return super().forward(labels)

    run = unilog.attach(trainer := hugging_face_trainer(Crashing(), save_strategy="steps", save_steps=1))
    with pytest.raises(MemoryError):
        trainer.train()
    run.close()
    assert unilog.read(run.dir).status == "failed"
    with unilog.attach(trainer := hugging_face_trainer()):
        trainer.train(f"out/checkpoint-{step}")
    assert_curves(stores.csv_scalars(only_run()), known.expected())


def test_a_tracker_that_is_in_report_to_as_well_is_named(warnings):
    unilog.attach(hugging_face_trainer(report_to="tensorboard"), "tensorboard")
    assert "report_to" in warnings()[0]


def trained(trainer, checkpoint=None, **options):
    with unilog.attach(trainer, **options) as run:
        trainer.train(checkpoint)
    return unilog.read(run.dir)


def test_run_name_names_the_run_and_another_starts_a_new_one():
    first = trained(hugging_face_trainer(run_name="first", save_strategy="epoch", num_train_epochs=1))
    second = trained(hugging_face_trainer(run_name="second"), "out/checkpoint-3")
    assert (first.name, second.name, second.parent) == ("first", "second", (first.id, 3))
    assert_curves(curves(second.dir), {"train/loss": known.expected()["train/loss"][3:]})
    as_the_folder = trained(hugging_face_trainer(run_name="out", max_steps=1))
    assert (as_the_folder.name == "out") != transformers.__version__.startswith("4.")
    assert trained(hugging_face_trainer(run_name="theirs", max_steps=1), name="mine").name == "mine"


def test_a_checkpoint_that_does_not_say_its_run_name_continues_under_any():
    first = trained(hugging_face_trainer(save_strategy="epoch", num_train_epochs=1))
    path = Path("out/checkpoint-3/trainer_state.json")
    state = json.loads(path.read_text())
    del state["stateful_callbacks"]["unilog"]["run_name"]
    path.write_text(json.dumps(state))
    assert trained(hugging_face_trainer(run_name="named"), "out/checkpoint-3").id == first.id


def test_an_epoch_that_is_cut_short_is_not_counted():
    assert trained(hugging_face_trainer(max_steps=5)).scalars("epoch") == [(3, 1)]


def test_the_trainers_own_values_stay_apart_from_output_terms_and_counters_are_not_averaged():
    trainer = hugging_face_trainer(logging_steps=1)
    log = trainer.log

    def log_more(logs, *args):
        log(logs | {"offset": 100, "num_tokens": trainer.state.global_step} if "loss" in logs else logs, *args)

    trainer.log = log_more
    history = trained(trainer, backends={"type": "csv", "every": 3})
    assert history.scalars("train/offset")[0] == (1, 1.5) and history.scalars("train/trainer/offset")[0] == (1, 100)
    assert stores.csv_scalars(history.dir)["train/num_tokens"] == [(3, 3), (6, 6)]
    assert history.scalars("summary/train_runtime") == [(6, trainer.state.log_history[-1]["train_runtime"])]


def test_the_best_model_is_evaluated_on_its_step_with_a_result_for_each_class():
    trainer = hugging_face_trainer(save_strategy="epoch", load_best_model_at_end=True, greater_is_better=False)
    trainer.compute_metrics = lambda _: {"recall": [0.25, 0.75], "step_count": trainer.state.global_step}
    trainer.args.metric_for_best_model = "step_count"
    with unilog.attach(trainer) as run:
        trainer.train()
        trainer.predict(trainer.eval_dataset)
    wanted = {"test/loss": known.expected()["val/loss"][:1], "val/recall/1": [(3, 0.75), (6, 0.75)]}
    assert_curves(curves(run.dir), wanted)


def test_all_that_a_checkpoint_covers_is_on_disk_before_its_first_file():
    trainer = hugging_face_trainer(save_strategy="steps", save_steps=2)
    on_disk = []
    trainer._save = lambda *args, **kwargs: on_disk.append(len(unilog.read(only_run()).scalars("train/loss")))
    trainer.args.save_only_model = True
    for step in (2, 4, 6):
        Path(f"out/checkpoint-{step}").mkdir()
    trained(trainer)
    assert on_disk == [2, 4, 6]


def test_a_models_name_and_adapter_are_hyperparameters_and_its_checkpoint_is_evaluated_in_its_run():
    import peft
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments

    config = GPT2Config(n_layer=1, n_head=1, n_embd=4, vocab_size=8, n_positions=4, bos_token_id=0, eos_token_id=0)
    rows = [{"input_ids": [1, 2], "labels": [1, 2]}]
    arguments = TrainingArguments("out", max_steps=2, save_steps=1, use_cpu=True, report_to="none", disable_tqdm=True)
    base = trained(Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows))
    tester = Trainer(GPT2LMHeadModel.from_pretrained("out/checkpoint-1"), arguments)
    with unilog.attach(tester):
        loss = tester.evaluate(rows)["eval_loss"]
    assert unilog.read(only_run()).scalars("val/loss") == [(1, loss)]

    adapted = peft.get_peft_model(tester.model, peft.LoraConfig(r=3, fan_in_fan_out=True, task_type="CAUSAL_LM"))
    tuned = trained(Trainer(adapted, arguments, train_dataset=rows))
    assert (tuned.hparams["model.name_or_path"], tuned.hparams["peft.r"]) == ("out/checkpoint-1", 3)
    assert tuned.id != base.id


def test_a_run_that_went_by_its_id_continues_under_the_output_folders_name():
    first = trained(hugging_face_trainer(save_strategy="epoch", num_train_epochs=1))
    assert trained(hugging_face_trainer(run_name="out"), "out/checkpoint-3").id == first.id


def test_a_deep_copy_trains_itself_and_is_not_attached():
    with unilog.attach(trainer := hugging_face_trainer(max_steps=1), []) as run:
        (twin := copy.deepcopy(trainer)).train()
    assert (twin.state.global_step, trainer.state.global_step, run.step) == (1, 0, 0)


@pytest.mark.skipif(not hasattr(transformers.TrainingArguments, "enable_jit_checkpoint"), reason="it is newer")
def test_the_checkpoint_that_sigterm_brings_is_kept():
    trainer = hugging_face_trainer(enable_jit_checkpoint=True, save_strategy="steps", save_steps=3)
    (manager,) = [one.jit_manager for one in trainer.callback_handler.callbacks if hasattr(one, "jit_manager")]

    class Signal(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            manager.is_checkpoint_requested = state.global_step == 4

    trainer.add_callback(Signal())
    step, checkpoint = trained(trainer, checkpoints="last").media("checkpoints/last")[-1]
    assert (step, checkpoint.name) == (4, "checkpoint-4")
