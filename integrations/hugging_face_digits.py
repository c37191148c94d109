"""Hugging Face's Trainer, on a small vision transformer built from a config."""

import digits
from transformers import Trainer, TrainingArguments, ViTConfig, ViTForImageClassification

import unilog


def examples(dataset):
    return [{"pixel_values": x.reshape(1, 8, 8), "labels": y} for x, y in dataset]


def metrics(prediction):
    return {"accuracy": (prediction.predictions.argmax(1) == prediction.label_ids).mean()}


if __name__ == "__main__":
    args, (train, val) = digits.arguments("hugging-face"), map(examples, digits.datasets())
    config = ViTConfig(
        image_size=8, patch_size=4, num_channels=1, num_labels=10,
        hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2,
    )  # fmt: skip
    settings = TrainingArguments(
        "runs/checkpoints", num_train_epochs=args.epochs, learning_rate=args.lr, per_device_train_batch_size=32,
        eval_strategy="epoch", save_strategy="no", disable_tqdm=True, report_to="none",
    )  # fmt: skip
    model = ViTForImageClassification(config)
    trainer = Trainer(model, settings, train_dataset=train, eval_dataset=val, compute_metrics=metrics)
    run = unilog.attach(trainer, args.backends, project="digits", name=args.name, watch={"every": 40})
    trainer.train()
