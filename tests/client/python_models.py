"""Small models and data for the Python client's tests."""

import numpy as np


def dense_config(*, compiled=True, activation="softmax", features=4):
    layers = [
        {"class_name": "InputLayer", "config": {"batch_shape": [None, features]}},
        {"class_name": "Dense", "config": {"name": "head", "units": 3, "activation": activation}},
    ]
    config = {"class_name": "Sequential", "config": {"name": "tiny", "layers": layers}}
    if compiled:
        config["compile_config"] = {
            "optimizer": "adam",
            "loss": "sparse_categorical_crossentropy",
            "metrics": ["accuracy"],
        }
    return config


def labelled_rows(rows=50, features=4, seed=0):
    x = np.random.default_rng(seed).normal(size=(rows, features)).astype(np.float32)
    return x, x[:, :3].argmax(axis=1).astype(np.int32)


def assert_close(actual, expected):
    actual, expected = np.asarray(actual, float), np.asarray(expected, float)
    assert actual.shape == expected.shape
    assert np.linalg.norm(actual - expected) <= 1e-4 * np.linalg.norm(expected) + 1e-6
