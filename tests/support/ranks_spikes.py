"""Two ranks train with one poisoned batch and one layer that overflows, both on rank 1: ``ranks_spikes.py HOW...``."""

import sys

import torch
import torch.distributed as dist

import unilog

STEPS, POISONED, OVERFLOWED, BATCH = 60, 40, 55, 4


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.first, self.middle, self.last = torch.nn.Linear(4, 8), torch.nn.Linear(8, 8), torch.nn.Linear(8, 1)

    def forward(self, x, labels, gain, sample_id=None):
        hidden = self.first(x).tanh()
        return {"loss": (self.last(self.middle(hidden * gain))[:, 0] - labels).square().mean()}


def sample(number, rank):
    step = number // BATCH + 1
    random = torch.Generator().manual_seed(2 * number + rank)
    label = 1 + 0.1 * torch.randn((), generator=random) + 1_000 * (rank == 1 and step == POISONED)
    gain = torch.full((1,), torch.inf if rank == 1 and step == OVERFLOWED else 1.0)
    return {"x": torch.randn(4, generator=random), "labels": label, "gain": gain, "sample_id": 1_000 * rank + number}


def loader(rank):
    return torch.utils.data.DataLoader([sample(number, rank) for number in range(STEPS * BATCH)], BATCH)


def loop(model, project, rank):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    with unilog.attach(model, optimizer=optimizer, backends=[], project=project, spikes=True) as run:
        for step, batch in enumerate(loader(rank), 1):
            run.remember({"sample_id": batch["sample_id"]})
            optimizer.zero_grad()
            loss = model(**batch)["loss"]
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
            run.log({"loss": loss})
            if step == 30:
                run.state_dict()


def plain():
    loop(torch.nn.parallel.DistributedDataParallel(Net()), "plain", dist.get_rank())


def sharded():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    loop(fully_shard(Net(), mesh=init_device_mesh("cpu", (2,))), "sharded", dist.get_rank())


def lightning():
    import lightning

    from support.known import QUIET

    class Module(Net, lightning.LightningModule):
        def training_step(self, batch, index):
            return self(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    options = {"devices": 2, "strategy": "ddp", "max_epochs": 1, "use_distributed_sampler": False}
    trainer = lightning.Trainer(**QUIET | options, gradient_clip_val=1)
    with unilog.attach(trainer, [], project="lightning", spikes=True):
        trainer.fit(Module(), loader(dist.get_rank()))


def hugging_face():
    from transformers import Trainer, TrainingArguments

    class InOrder(Trainer):
        def get_train_dataloader(self):
            return loader(dist.get_rank())

    options = {"use_cpu": True, "num_train_epochs": 1, "save_strategy": "no", "disable_tqdm": True}
    arguments = TrainingArguments("out", report_to="none", optim="sgd", ddp_backend="gloo", **options)
    trainer = InOrder(Net(), arguments, train_dataset=loader(0).dataset)
    with unilog.attach(trainer, [], project="hugging_face", spikes=True):
        trainer.train()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for how in sys.argv[1:]:
        globals()[how]()
