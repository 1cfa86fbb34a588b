"""A Keras model with Python callbacks, trained in several processes, beside Keras's own fit."""

import keras
import numpy as np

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
