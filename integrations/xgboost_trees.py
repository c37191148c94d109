"""An XGBoost estimator on the digits. Each of `--epochs` stands for ten boosting rounds."""

import digits
from xgboost import XGBClassifier

import unilog

if __name__ == "__main__":
    args = digits.arguments("xgboost")
    train, val = ([tensor.numpy() for tensor in part.tensors] for part in digits.datasets())
    model = XGBClassifier(
        n_estimators=10 * args.epochs, max_depth=3, eval_metric=["merror", "mlogloss"], early_stopping_rounds=5
    )
    run = unilog.attach(model, args.backends, project="digits", name=args.name)
    model.fit(*train, eval_set=[train, val], verbose=False)
