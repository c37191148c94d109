"""An Optuna sweep on the digits. Each trial shows what it got wrong, and the winner goes to MLflow's registry."""

import argparse

import mlflow
import numpy as np
import optuna
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

import unilog

NAMES = ["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"]
pixels, labels = load_digits(return_X_y=True)
x, val_x, y, val_y = train_test_split(pixels / 16, labels, random_state=0)
models = {}


def enlarged(row):
    return np.kron(row.reshape(8, 8), np.ones((16, 16)))


def what_it_got_wrong(scores):
    worst = np.argsort(scores[np.arange(len(val_y)), val_y])[:8]
    rows = [[unilog.Image(enlarged(val_x[at])), NAMES[val_y[at]], NAMES[scores[at].argmax()]] for at in worst]
    picture = enlarged(val_x[worst[0]])
    masks = {"strokes": np.digitize(picture, [0.2, 0.7])}
    return {
        "mistakes": unilog.ConfusionMatrix(val_y, scores, classes=NAMES),
        "roc": unilog.ROCCurve(val_y, scores, classes=NAMES),
        "ink": unilog.Image(picture, masks=masks, classes=["paper", "faint", "firm"]),
        "worst": unilog.Table(rows, ["picture", "truth", "guess"]),
    }


def objective(trial):
    rate, width = trial.suggest_float("rate", 1e-4, 1e-1, log=True), trial.suggest_int("width", 16, 128)
    model = MLPClassifier(width, learning_rate_init=rate, random_state=0)
    options = {"project": "digits", "group": "sweep", "name": f"trial-{trial.number}", "hparams": trial.params}
    with unilog.start(args.backends, best={"val/accuracy": "max"}, **options) as run:
        trial.set_user_attr("run", str(run.dir))
        for epoch in range(args.epochs):
            model.partial_fit(x, y, classes=range(10))
            run.log({"loss": model.loss_})
            accuracy = model.score(val_x, val_y)
            run.log({"accuracy": accuracy}, phase="val")
            trial.report(accuracy, epoch)
            if trial.should_prune():
                raise optuna.TrialPruned
        run.log(what_it_got_wrong(model.predict_proba(val_x)), phase="val")
    models[trial.number] = model
    return accuracy


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--backends", default="mlflow,wandb")
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--epochs", type=int, default=12)
    args = parser.parse_args()

    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, args.trials)

    winner = unilog.read(study.best_trial.user_attrs["run"])
    with unilog.join(winner.dir) as run:
        model = unilog.Model(models[study.best_trial.number], example=val_x[:4], register="digits", alias="champion")
        run.log({"model": model})

    accuracy = (mlflow.pyfunc.load_model("models:/digits@champion").predict(val_x) == val_y).mean()
    print(f"{winner.name} is models:/digits@champion, with an accuracy of {accuracy:.3f}")
