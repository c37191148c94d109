"""Keras 3, on the backend that KERAS_BACKEND names. Its two outputs give a curve for each loss."""

import os

os.environ.setdefault("KERAS_BACKEND", "torch")

import digits
import keras

import unilog


def arrays(dataset):
    x, y = (tensor.numpy() for tensor in dataset.tensors)
    return x, {"digit": y, "pixels": x}


if __name__ == "__main__":
    args, (train, val) = digits.arguments("keras"), map(arrays, digits.datasets())
    inputs = keras.Input((64,))
    hidden = keras.layers.Dense(64, "relu", name="hidden")(inputs)
    outputs = {
        "digit": keras.layers.Dense(10, "softmax", name="digit")(hidden),
        "pixels": keras.layers.Dense(64, "sigmoid", name="pixels")(hidden),
    }
    model = keras.Model(inputs, outputs)
    losses = {"digit": "sparse_categorical_crossentropy", "pixels": "mse"}
    model.compile(keras.optimizers.Adam(args.lr), losses, metrics={"digit": "accuracy"})

    def redrawn(step):
        return unilog.Image(step.model(val[0][:16])["pixels"].reshape(16, 8, 8))

    run = unilog.attach(
        model, args.backends, project="digits", name=args.name, watch={"every": 40}, traces={"redrawn": (redrawn, 40)}
    )
    model.fit(*train, batch_size=32, epochs=args.epochs, validation_data=val, verbose=0)
