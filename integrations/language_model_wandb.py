"""A character model learns Python's manual. It is written for wandb, and only the import is changed.

Run it as it is for W&B, or with UNILOG_BACKENDS=mlflow, which needs no wandb package.
"""

import argparse
import pydoc_data.topics

import torch
import torch.nn.functional as F
from torch import nn

from unilog.compat import wandb

TEXT = torch.tensor(list(" ".join(" ".join(pydoc_data.topics.topics.values()).split()).encode("ascii", "ignore")))
TRAIN, VAL = TEXT.split(int(0.9 * len(TEXT)))


def loss_on(text, model, config):
    rows = text.unfold(0, config.context + 1, 1)
    batch = rows[torch.randint(len(rows), (config.batch,))]
    return F.cross_entropy(model(batch[:, :-1]), batch[:, -1])


def sample(model, config):
    written = VAL[: config.context].tolist()
    for _ in range(60):
        written.append(model(torch.tensor([written[-config.context :]])).softmax(1).multinomial(1).item())
    return bytes(written).decode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--iterations", type=int, default=1500)
    parser.add_argument("--eval-every", type=int, default=250)
    parser.add_argument("--lr", type=float, default=5e-3)
    wandb.init(project="characters", name="mlp", config=parser.parse_args(), tags=["example"])
    wandb.config.update({"context": 6, "batch": 64})
    wandb.define_metric("val/loss", summary="min")
    config = wandb.config

    torch.manual_seed(0)
    layers = [nn.Embedding(128, 16), nn.Flatten(), nn.Linear(16 * config.context, 128), nn.GELU(), nn.Linear(128, 128)]
    model = nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters(), config.lr)
    wandb.watch(model, log_freq=config.eval_every)
    samples = wandb.Table(columns=["iteration", "text"])

    for iteration in range(config.iterations + 1):
        loss = loss_on(TRAIN, model, config)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        wandb.log({"train/loss": loss, "tokens": (iteration + 1) * config.batch}, step=iteration)
        if iteration % config.eval_every == 0:
            with torch.no_grad():
                val_loss = sum(loss_on(VAL, model, config) for _ in range(10)) / 10
                samples.add_data(iteration, sample(model, config))
                embeddings = wandb.Image(model[0].weight.T[None], caption="one column for each character")
            wandb.log({"val/loss": val_loss, "embeddings": embeddings}, step=iteration)

    wandb.log({"samples": samples})
    wandb.summary["perplexity"] = val_loss.exp().item()
    wandb.finish()
