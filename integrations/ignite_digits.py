"""An Ignite engine with its evaluator."""

import digits
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_evaluator, create_supervised_trainer
from ignite.metrics import Accuracy, Loss

import unilog

if __name__ == "__main__":
    args, (train, val), model = digits.arguments("ignite"), digits.loaders(), digits.network()
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    evaluator = create_supervised_evaluator(model, {"loss": Loss(F.cross_entropy), "accuracy": Accuracy()})
    trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run(val))
    run = unilog.attach(
        trainer, args.backends, model=model, optimizer=optimizer, evaluator=evaluator,
        project="digits", name=args.name, watch={"every": 40},
    )  # fmt: skip
    trainer.run(train, args.epochs)
