"""An Accelerate loop. It runs unchanged under ``torchrun --nproc-per-node 2``."""

import digits
import torch
import torch.nn.functional as F
from accelerate import Accelerator

import unilog

if __name__ == "__main__":
    args, accelerator = digits.arguments("accelerate"), Accelerator(cpu=not torch.cuda.is_available())
    run = unilog.attach(accelerator, args.backends, project="digits", name=args.name, watch={"every": 40})
    loaders, model = digits.loaders(), digits.network()
    model, optimizer, train, val = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), args.lr), *loaders)
    for _ in range(args.epochs):
        model.train()
        for x, y in train:
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            accelerator.backward(loss)
            optimizer.step()
            accelerator.log({"loss": loss})
        model.eval()
        with torch.no_grad():
            for x, y in val:
                run.log({"accuracy": digits.accuracy(model(x), y)}, phase="val", weight=len(x))
        run.end_epoch()
    accelerator.end_training()
