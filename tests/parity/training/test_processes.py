"""Keras models with Python code, trained in several processes."""

import keras
import numpy as np
import pytest
from keras import ops

import fitd
from custom_models import Chain, Custom, transformer
from ranks import needs_mpi

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(13, 4)).astype("f"), np.arange(13) % 3


@needs_mpi
def test_three_ranks_match_keras(start_server):
    client = start_server("--oversubscribe").client

    def train(fit, **own):
        keras.utils.set_random_seed(1)
        layers = [keras.layers.Dense(5), keras.layers.BatchNormalization()]
        layers[1].synchronized = bool(own)  # Keras takes the argument only on TensorFlow.
        model = keras.Sequential([keras.Input((4,)), *layers, keras.layers.Dense(3, "softmax")])
        model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["acc"])
        seen = []
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda _, rate: rate / 2),
            keras.callbacks.LambdaCallback(
                on_epoch_end=lambda *_: seen.extend(model.get_weights())
            ),
        ]
        options = {"batch_size": 5, "epochs": 2, "shuffle": False, "validation_data": (X, Y)}
        history = fit(model, X, Y, callbacks=callbacks, verbose=0, **options, **own).history
        return history, seen + model.get_weights()

    ours, theirs = train(client.fit, num_processes=3, threads=1), train(keras.Sequential.fit)
    assert ours[0].keys() == theirs[0].keys()
    for name, values in theirs[0].items():
        np.testing.assert_allclose(ours[0][name], values, rtol=1e-4, err_msg=name)
    for got, expected in zip(ours[1], theirs[1], strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


def assert_three_ranks_match_one(client, model, x, y, loss, **options):
    """With a Python loss, accumulation and clipping, and a last batch of one row."""
    model(x[:2])
    initial, results = model.get_weights(), []
    for processes in (1, 3):
        model.set_weights(initial)
        model.compile(keras.optimizers.SGD(0.1, clipnorm=0.5, gradient_accumulation_steps=2), loss)
        options |= {"batch_size": 4, "epochs": 2, "seed": 3, "num_processes": processes}
        history = client.fit(model, x, y, threads=1, verbose=0, **options).history
        results.append([history["loss"], *model.get_weights()])
    for got, expected in zip(*results, strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4, atol=1e-5)


@needs_mpi
def test_traced_weights_are_split_and_the_batch_size_is_refused(start_server):
    client = start_server("--oversubscribe").client
    model = Chain(Custom(lambda self, x, _: ops.matmul(x, self.w), w=(4, 1)))
    y, weights = X[:, :1] + 1, RANDOM.uniform(size=13).astype("f")
    assert_three_ranks_match_one(
        client, model, X, y, lambda a, b: ops.log1p(ops.square(a - b)), sample_weight=weights
    )

    model = Chain(Custom(lambda self, x, _: x * self.w / ops.shape(x)[0], w=(4,)))
    model.compile("sgd", "mse")
    with pytest.raises(fitd.Error, match="works across the rows"):
        client.fit(model, X, X, num_processes=2, threads=1, verbose=0)


@needs_mpi
@pytest.mark.full
def test_a_traced_transformer_with_class_weights_is_split(start_server):
    client, x = start_server("--oversubscribe").client, RANDOM.integers(0, 11, (13, 5))
    loss = "sparse_categorical_crossentropy"
    assert_three_ranks_match_one(client, transformer(0.2), x, Y % 2, loss, class_weight={0: 3})
