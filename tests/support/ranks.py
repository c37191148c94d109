"""What each rank runs in the distributed tests: ``ranks.py SCENARIO...``. Each scenario is a run of its own."""

import os
import sys
import time
from unittest import mock

import numpy as np
import torch
import torch.distributed as dist

import unilog
from support import known
from support.processes import until

TRAIN = np.arange(8, dtype=np.float32)


def join():
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return dist.get_rank()


def merge():
    """Starts before the process group exists."""
    with unilog.start(
        project="merge", hparams={"rank": os.environ["RANK"]}, per_rank=True, reduce={"tokens": "sum"}
    ) as run:
        rank = join()
        run.log([{"a": 1, "b": 10}, {"b": 30, "c": 5}][rank])
        run.log({"loss": {"term": [1.0, 6.0][rank]}, "tokens": 100}, weight=[3, 2][rank])
        run.log({"note": f"from rank {rank}"})
        for value in [[1], [3, 5]][rank]:
            run.log({"loss": value}, phase="val")
        run.end_epoch()
        print("folder", run.id)


def reducers():
    rank = join()
    with unilog.start(project="reducers", reduce={"tokens": "total", "norm": ["mean", "max"]}) as run:
        for step in range(2):
            run.log({"tokens": [100, 30][rank], "norm": [1, 5][rank] + step})


def results():
    """Rank 1 has more batches than rank 0, and a class that rank 0 has not met."""
    rank = join()
    with unilog.start([], project="results") as run:
        for _ in range(2):
            run.log({"loss": 1})
            for truth, guess in [[([0, 1], [0, 0])], [([2], [2]), ([1, 1], [1, 0])]][rank]:
                run.log({"mistakes": unilog.ConfusionMatrix(torch.tensor(truth), torch.tensor(guess))}, phase="val")
            with run.evaluation():
                run.log({"roc": unilog.ROCCurve([rank], [0.2 + rank / 2])}, phase="test")


def two_hosts():
    """Rank 1 passes for another host. Both hang until rank 0 has heard from it."""
    rank = join()
    heard = []
    with (
        mock.patch.dict(os.environ, UNILOG_SYSTEM_SECONDS="0.1"),
        mock.patch("socket.gethostname", lambda: f"node{rank}"),
        unilog.start([], project="two_hosts", stall=0.5, on_alert=heard.append) as run,
    ):
        run.log({"x": rank})
        run.alert("from all")
        run.alert(f"from {rank}")
        if rank == 0:
            wanted = {"system/node1/cpu_utilization_percentage", "rank1/stacks", "stacks"}
            until(lambda: wanted <= set(unilog.read(run.dir).names))
        dist.barrier()
    assert bool(heard) == (rank == 0)


def uneven():
    rank = join()
    with unilog.start(project="uneven") as run:
        for _ in range([7, 12][rank]):
            run.log({"x": rank})


def logs_on_rank_0():
    rank = join()
    with unilog.start(project="logs_on_rank_0") as run:
        for step in range(3):
            if rank == 0:
                run.log({"x": step})
        dist.barrier()


def opens_on_rank_0():
    if join() == 0:
        with unilog.start(project="opens_on_rank_0", timeout=2) as run:
            run.log({"x": 1})
    dist.barrier()


def slow():
    rank = join()
    with unilog.start(project="slow", timeout=1) as run:
        run.log({"x": rank})
        time.sleep(4 * rank)
        run.log({"x": rank})
        dist.barrier()


def destroyed_first():
    rank = join()
    run = unilog.start(project="destroyed_first")
    for step in range(500):
        run.log({"x": step + rank})
    dist.destroy_process_group()


def dead():
    rank = join()
    run = unilog.start(project="dead", timeout=2)
    for step in range(4):
        if (rank, step) == (1, 2):
            time.sleep(1)
            os._exit(0)
        run.log({"x": rank})


def shard(values, batch):
    return known.loader(values[dist.get_rank() :: 2], batch)


def plain():
    join()
    optimizer = known.sgd(model := torch.nn.parallel.DistributedDataParallel(known.Model()))
    with unilog.attach(model, optimizer=optimizer, project="plain", watch={"every": 1}) as run:
        for _ in range(known.EPOCHS):
            for batch in shard(TRAIN, 2):
                run.log({"loss": known.update(optimizer, model(batch))}, weight=len(batch))
            for batch in shard(known.VAL, 2):
                run.log({"loss": model.module(batch)}, phase="val", weight=len(batch))
            run.end_epoch()


def accelerate():
    from accelerate import Accelerator

    with unilog.attach(accelerator := Accelerator(cpu=True), project="accelerate") as run:
        model, optimizer, loader = accelerator.prepare(model := known.Model(), known.sgd(model), known.loader(TRAIN, 2))
        for _ in range(known.EPOCHS):
            for batch in loader:
                accelerator.log({"loss": known.update(optimizer, model(batch))})
            with torch.no_grad():
                accelerator.log({"val_loss": model(torch.tensor(known.VAL[accelerator.process_index :: 2]))})
            run.end_epoch()


def hugging_face():
    trainer = known.hugging_face_trainer(
        train=TRAIN, per_device_train_batch_size=2, per_device_eval_batch_size=3, save_strategy="epoch"
    )
    with unilog.attach(trainer, project="hugging_face", checkpoints="best"):
        trainer.train()


def keras():
    rank = join()
    with unilog.attach(model := known.keras_model(), project="keras"):
        data, validation = (known.keras_data(values[rank::2]) for values in (TRAIN, known.VAL))
        model.fit(*data, 2, known.EPOCHS, 0, validation_data=validation, shuffle=False)


def _lightning(strategy):
    import lightning

    trainer = lightning.Trainer(max_epochs=known.EPOCHS, devices=2, strategy=strategy, **known.QUIET)
    run = unilog.attach(
        trainer, os.environ.get("BACKENDS"), project=strategy, watch={"every": 2}, traces={"rank": rank_of}
    )
    module = sys.modules[__name__].Module()
    trainer.fit(module, val_dataloaders=known.loader(known.VAL, 2))
    with run.evaluation("ood" if strategy == "ddp_spawn" else None):
        trainer.test(module, known.loader(known.VAL, 2), verbose=False)
    run.log({"score": run.step})
    run.close()
    if strategy != "ddp_spawn":
        _fork(strategy)


def _fork(strategy):
    """A finished run, then a fork of its first epoch, which also tests that checkpoint."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    options = {**known.QUIET, "devices": 2, "strategy": strategy, "max_epochs": known.EPOCHS}
    saving = ModelCheckpoint("saved", "{epoch}", save_top_k=-1)
    trainer = lightning.Trainer(**options | {"enable_checkpointing": True}, callbacks=[saving])
    module = sys.modules[__name__].Module
    with unilog.attach(trainer, dir="forks", project="p", id="parent"):
        trainer.fit(module(), val_dataloaders=known.loader(known.VAL, 2))
    trainer.strategy.barrier()
    trainer = lightning.Trainer(**options | {"max_epochs": known.EPOCHS + 1})
    with unilog.attach(trainer, dir="forks", project="p") as run:
        trainer.fit(module(), val_dataloaders=known.loader(known.VAL, 2), ckpt_path="saved/epoch=0.ckpt")
        trainer.test(module(), known.loader(known.VAL, 2), verbose=False, ckpt_path="saved/epoch=0.ckpt")
        print("fork", run.id)


def rank_of(context):
    return dist.get_rank()


if sys.argv[1].startswith("ddp"):
    import lightning

    class Module(known.lightning_module(lightning.LightningModule)):
        def train_dataloader(self):
            data = torch.tensor(TRAIN)
            return torch.utils.data.DataLoader(
                data, 2, sampler=torch.utils.data.DistributedSampler(data, shuffle=False)
            )

        def training_step(self, batch, index):
            self.log("synced", float(self.global_rank + 1), sync_dist=True, reduce_fx="sum")
            self.log("own", float(self.global_rank))
            return super().training_step(batch, index)

        def test_step(self, batch, index):
            self.log("own", float(self.global_rank))
            super().test_step(batch, index)


if __name__ == "__main__":
    for scenario in sys.argv[1:]:
        _lightning(scenario) if scenario.startswith("ddp") else globals()[scenario]()
