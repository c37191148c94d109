"""Lightning Fabric, with unilog as its logger."""

import digits
import lightning as L
import torch
import torch.nn.functional as F

from unilog.frameworks.fabric import UnilogLogger

if __name__ == "__main__":
    args = digits.arguments("fabric")
    logger = UnilogLogger(args.backends, project="digits", name=args.name, watch={"every": 40})
    run = logger.run
    fabric = L.Fabric(loggers=logger)
    train, val = fabric.setup_dataloaders(*digits.loaders())
    network = digits.network()
    model, optimizer = fabric.setup(network, torch.optim.AdamW(network.parameters(), args.lr))
    logger.follow(network, optimizer)
    for _ in range(args.epochs):
        model.train()
        for x, y in train:
            loss = F.cross_entropy(model(x), y)
            optimizer.zero_grad()
            fabric.backward(loss)
            optimizer.step()
            fabric.log("loss", loss)
        model.eval()
        with torch.no_grad():
            for x, y in val:
                run.log({"accuracy": digits.accuracy(model(x), y)}, phase="val", weight=len(x))
        run.end_epoch()
