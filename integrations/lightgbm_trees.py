"""`lightgbm.train` on the digits. Each of `--epochs` stands for ten boosting rounds."""

import digits
import lightgbm

from unilog.frameworks.lightgbm import UnilogCallback

if __name__ == "__main__":
    args = digits.arguments("lightgbm")
    train, val = (lightgbm.Dataset(*(tensor.numpy() for tensor in part.tensors)) for part in digits.datasets())
    params = {"objective": "multiclass", "num_class": 10, "num_leaves": 8, "metric": "multi_logloss", "verbose": -1}
    callback = UnilogCallback(args.backends, project="digits", name=args.name)
    run = callback.run
    lightgbm.train(params, train, 10 * args.epochs, [train, val], callbacks=[callback, lightgbm.early_stopping(5)])
