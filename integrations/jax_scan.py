"""A JAX loop that scans over each epoch, and logs the stacked results with `log_steps`."""

import digits
import jax
import jax.numpy as jnp

import unilog

BATCH = 28


def measure(weights, x, y):
    logits = jax.nn.relu(x @ weights["hidden"]) @ weights["out"]
    loss = -jnp.take_along_axis(jax.nn.log_softmax(logits), y[:, None], axis=1).mean()
    return loss, {"loss": loss, "accuracy": (logits.argmax(1) == y).mean()}


@jax.jit
def epoch(weights, rate, x, y):
    def update(weights, batch):
        gradients, metrics = jax.grad(measure, has_aux=True)(weights, *batch)
        metrics["gradient_norm"] = jax.tree.map(jnp.linalg.norm, gradients)
        return jax.tree.map(lambda weight, gradient: weight - rate * gradient, weights, gradients), metrics

    return jax.lax.scan(update, weights, (x.reshape(-1, BATCH, 64), y.reshape(-1, BATCH)))


if __name__ == "__main__":
    args = digits.arguments("jax")
    train, val = ([jnp.asarray(tensor.numpy()) for tensor in data.tensors] for data in digits.datasets())
    first, second = jax.random.split(jax.random.key(0))
    weights = {"hidden": jax.random.normal(first, (64, 64)) / 8, "out": jax.random.normal(second, (64, 10)) / 8}
    with unilog.start(args.backends, project="digits", name=args.name, hparams=args) as run:
        for _ in range(args.epochs):
            weights, metrics = epoch(weights, 50 * args.lr, *train)
            run.log_steps(metrics, weight=BATCH)
            run.log(measure(weights, *val)[1], phase="val")
            run.end_epoch()
