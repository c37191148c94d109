"""TRL's GRPO, which gives its tables and timings only to the trackers that it knows by name."""

import pytest

import unilog

pytestmark = pytest.mark.slow


def test_completions_timings_and_tokens_arrive():
    trl = pytest.importorskip("trl")
    import datasets
    import tokenizers
    import transformers

    words = {word: number for number, word in enumerate(["<pad>", "<end>", "a", "b", "c"])}
    splitter = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    splitter.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=splitter, pad_token="<pad>", eos_token="<end>")
    shape = {"vocab_size": 5, "n_embd": 8, "n_layer": 1, "n_head": 1, "bos_token_id": 1, "eos_token_id": 1}
    arguments = trl.GRPOConfig(
        "out", use_cpu=True, bf16=False, max_steps=2, logging_steps=1, per_device_train_batch_size=2, num_generations=2,
        max_completion_length=4, save_strategy="no", disable_tqdm=True, log_completions=True, report_to="none",
    )  # fmt: skip

    def letters(completions, **_):
        return [float(one.count("a")) for one in completions]

    trainer = trl.GRPOTrainer(
        transformers.GPT2LMHeadModel(transformers.GPT2Config(**shape)), letters, arguments,
        datasets.Dataset.from_dict({"prompt": ["a b", "b c"]}), processing_class=tokenizer,
    )  # fmt: skip
    with unilog.attach(trainer, "csv") as run:
        trainer.train()

    history = unilog.read(run.dir)
    tables = history.media("train/completions")
    assert [step for step, _ in tables] == [1, 2]
    assert tables[0][1].columns == ("prompt", "completion", "letters", "advantage") and len(tables[0][1].rows) == 2
    assert [step for step, _ in history.scalars("profiling/Time taken: GRPOTrainer.compute_loss")] == [1, 2]
    assert history.scalars("train/loss", x="tokens")[-1][0] == trainer.state.num_input_tokens_seen > 8
