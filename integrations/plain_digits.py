"""A plain torch loop, with a composite loss, activations, a table and a subscriber."""

import digits
import torch
import torch.nn.functional as F

import unilog

if __name__ == "__main__":
    args, (train, val), model = digits.arguments("plain"), digits.loaders(), digits.network()
    optimizer = torch.optim.AdamW(model.parameters(), args.lr)
    with unilog.attach(
        model, args.backends, optimizer=optimizer, project="digits", name=args.name, hparams=args
    ) as run:
        run.watch(model, every=40)
        run.subscribe(lambda record: print(record.step, record.values["train/loss/total"].value), every=200)
        for _ in range(args.epochs):
            model.train()
            for x, y in train:
                logits = model(x)
                fit, size = F.cross_entropy(logits, y), 1e-3 * logits.square().mean()
                optimizer.zero_grad()
                (fit + size).backward()
                optimizer.step()
                terms = {"total": fit + size, "fit": fit, "size": size}
                run.log({"loss": terms, "accuracy": digits.accuracy(logits, y)}, weight=len(x))
            model.eval()
            with torch.no_grad():
                for x, y in val:
                    logits = model(x)
                    values = {"loss/fit": F.cross_entropy(logits, y), "accuracy": digits.accuracy(logits, y)}
                    run.log(values, phase="val", weight=len(x))
            guesses = unilog.Table({"digit": y, "guess": logits.argmax(1)})
            run.log({"samples": digits.picture(x), "guesses": guesses}, phase="val")
            run.end_epoch()
