"""Trains a subclassed model with a loss of its own.

Start a server, then: python clients/examples/custom_layers.py [ADDRESS]
"""

import sys
from typing import Any

import keras
import numpy as np
from keras import ops

import fitd


class Recommender(keras.Model):  # type: ignore[misc]
    def __init__(self, users: int, items: int) -> None:
        super().__init__()
        self.users = keras.layers.Embedding(users, 8)
        self.items = keras.layers.Embedding(items, 8)
        self.mean = self.add_weight(shape=(), initializer="zeros", name="mean")

    def call(self, pairs: Any) -> Any:
        return ops.sum(self.users(pairs[:, 0]) * self.items(pairs[:, 1]), axis=1) + self.mean


def robust_loss(y_true: Any, y_pred: Any) -> Any:
    return ops.log1p(ops.square(y_true - y_pred))


def main(address: str | None = None) -> None:
    # Made-up ratings, from two hidden tastes.
    random = np.random.default_rng(0)
    tastes, traits = random.normal(size=(50, 2)), random.normal(size=(80, 2))
    pairs = random.integers(0, (50, 80), (4000, 2))
    ratings = 1 + (tastes[pairs[:, 0]] * traits[pairs[:, 1]]).sum(axis=1)

    model = Recommender(50, 80)
    model.compile(keras.optimizers.Adam(0.02), robust_loss, metrics=["mae"])
    with fitd.connect(address) as client:
        history = client.fit(model, pairs, ratings, epochs=10, validation_split=0.1, seed=1)
    print(f"validation error: {history.history['val_mae'][-1]:.3f}")
    print(f"the mean that it learned: {model.mean.numpy():.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
