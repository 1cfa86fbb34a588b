"""Losses, metrics and optimizers against Keras. A new one is a line in one of the tables."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import losses, metrics, optimizers

import fitd
from parity import (
    ROWS,
    VALIDATION_ROWS,
    assert_close,
    assert_parity,
    fit_on_server,
    layer,
    normal,
    sequential,
    side_by_side,
)

N = ROWS + VALIDATION_ROWS


def reals(*shape):
    return normal(N, *shape, seed=7)


def labels(classes, *shape):
    return np.random.default_rng(classes).integers(classes, size=(N, *shape))


def one_hot(classes, *shape):
    return np.eye(classes, dtype="float32")[labels(classes, *shape)]


def head(*shape, activation=None):
    return [L.Dense(int(np.prod(shape))), L.Reshape(shape), L.Activation(activation)]


def bare_probabilities(size, activation):
    """Probabilities whose logits the loss cannot know."""
    return [L.Dense(size, activation=activation), L.Rescaling(0.9, offset=0.02)]


# Each line is one output: its layers, its targets, its loss and its metrics.
SCORES = {
    "regression": lambda: [
        (head(3), reals(3), "mse", ["mae", "mse", metrics.MeanAbsoluteError()]),
        (head(1), reals(), "mean_absolute_error", [metrics.MeanSquaredError(name="error")]),
        (head(3), reals(1), losses.MeanSquaredError(reduction="sum"), [losses.MeanSquaredError()]),
        (head(2, 1), reals(2), losses.MeanAbsoluteError(reduction="mean"), ["mse", "mse"]),
        (head(2), reals(2, 1), losses.mean_squared_error, [losses.mean_absolute_error]),
        (head(2), labels(3, 2), losses.MeanSquaredError("mean_with_sample_weight"), []),
    ],
    "binary": lambda: [
        (head(1, activation="sigmoid"), labels(2), "binary_crossentropy", ["accuracy"]),
        (head(3, activation="sigmoid"), labels(2, 3), "bce", ["binary_accuracy", "bce"]),
        (head(1, activation="sigmoid"), labels(2, 1), "crossentropy", ["acc"]),
        (bare_probabilities(2, "sigmoid"), labels(2, 2), "binary_crossentropy", []),
        (head(2, activation="relu"), labels(2, 2), "mse", [metrics.Accuracy()]),
        (
            head(2, 3),
            labels(2, 2, 3),
            losses.BinaryCrossentropy(True, label_smoothing=0.2, axis=1, reduction="sum"),
            [metrics.BinaryAccuracy(threshold=0.1), metrics.BinaryCrossentropy(from_logits=True)],
        ),
    ],
    "categorical": lambda: [
        (head(4, activation="softmax"), one_hot(4), "categorical_crossentropy", ["accuracy"]),
        (head(2, 3, activation="softmax"), one_hot(3, 2), "ce", ["categorical_crossentropy"]),
        (head(4, activation="sigmoid"), one_hot(4), "categorical_crossentropy", ["acc"]),
        (bare_probabilities(3, "softmax"), one_hot(3), "categorical_crossentropy", []),
        (head(3, 2), one_hot(2, 3), losses.CategoricalCrossentropy(True, axis=1), []),
        (
            head(4),
            one_hot(4),
            losses.CategoricalCrossentropy(from_logits=True, label_smoothing=0.1),
            [metrics.CategoricalAccuracy(), metrics.CategoricalCrossentropy(from_logits=True)],
        ),
    ],
    "sparse": lambda: [
        (head(4, activation="softmax"), labels(4), "sparse_categorical_crossentropy", ["accuracy"]),
        (head(4, activation="softmax"), labels(4, 1).astype("float32"), "ce", ["acc"]),
        (head(2, 3, activation="softmax"), labels(3, 2), "ce", ["sparse_categorical_accuracy"]),
        (bare_probabilities(3, "softmax"), labels(3), "ce", ["sparse_categorical_crossentropy"]),
        (head(5, 3), labels(4, 5) - 1, losses.SparseCategoricalCrossentropy(True, -1), []),
        (head(3), labels(3), losses.SparseCategoricalCrossentropy(True, 1, "sum"), []),
    ],
}


@pytest.mark.parametrize("name", SCORES)
def test_losses_and_metrics_match_keras(client, name):
    keras.utils.set_random_seed(1)
    branches, targets, output_losses, output_metrics = map(list, zip(*SCORES[name](), strict=True))
    model = side_by_side((5,), branches)
    model.compile(optimizers.SGD(0.02), output_losses, metrics=output_metrics)
    assert_parity(client, model, y=targets)


OPTIMIZERS = {
    "momentum": lambda: optimizers.SGD(0.05, momentum=0.8, weight_decay=0.1),
    "nesterov": lambda: optimizers.SGD(0.05, momentum=0.8, nesterov=True),
    "adam": lambda: "adam",
    "amsgrad": lambda: optimizers.Adam(0.05, 0.7, 0.5, 1e-3, amsgrad=True, weight_decay=0.1),
}


def classifier():
    keras.utils.set_random_seed(1)
    return keras.Sequential([keras.Input((5,)), L.Dense(4, "tanh"), L.Dense(3, "softmax")])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers_match_keras_and_go_on_from_their_state(client, name):
    model = classifier()
    model.compile(
        OPTIMIZERS[name](),
        "sparse_categorical_crossentropy",
        metrics=["sparse_categorical_crossentropy", "accuracy"],
    )
    for _ in range(2):
        assert_parity(client, model, reals(5), labels(3))


def test_weighted_metrics_have_the_names_of_keras(client):
    model = classifier()
    model.compile("sgd", "mse", loss_weights=0.5, metrics=["mae"], weighted_metrics=["mae", "mse"])
    options = {"batch_size": 4, "verbose": 0, "return_dict": True}
    ours = client.evaluate(model, reals(5), reals(3), **options)
    theirs = model.evaluate(reals(5), reals(3), **options)
    assert ours == pytest.approx(theirs, rel=1e-5)


def test_sparse_cross_entropy_along_another_axis(client):
    """Keras leaves this loss's axis out of the configs that it writes."""
    options = {"from_logits": True, "axis": 1}
    loss = layer("SparseCategoricalCrossentropy", **options)
    model, x, y = sequential(layer("Rescaling", scale=1), loss=loss), reals(3, 3), labels(3, 3)
    expected = losses.SparseCategoricalCrossentropy(**options)(y, x)
    assert_close(client.evaluate(model, x, y, verbose=0), expected)


def identity(units=1):
    return layer("Dense", units=units, use_bias=False, kernel_initializer="identity")


STILL = layer("SGD", learning_rate=0)


def test_an_epoch_weights_a_partial_batch_by_its_rows(client):
    model = sequential(identity(), optimizer=STILL, loss="mae")
    x = np.array([[10.0], [10], [9]])
    history = fit_on_server(client, model, x, np.zeros(3), batch_size=2, shuffle=False)[1]
    assert_close(history["loss"], [29 / 3])


@pytest.mark.parametrize(
    ("activation", "loss", "x", "y"),
    [
        ("softmax", "sparse_categorical_crossentropy", [0, 30], 0),
        ("softmax", "categorical_crossentropy", [0, 30], [1, 0]),
        ("sigmoid", "binary_crossentropy", [30], 0),
    ],
)
def test_cross_entropy_uses_the_logits_and_does_not_clip(client, activation, loss, x, y):
    model = sequential(layer("Activation", activation=activation), loss=loss)
    assert_close(client.evaluate(model, np.array([x], "float32"), np.array([y]), verbose=0), 30)


@pytest.mark.parametrize("bad", [2, -1, float("nan"), 2**40])
@pytest.mark.parametrize("call", ["fit", "evaluate"])
def test_a_label_out_of_range_is_refused_by_its_row(client, call, bad):
    model = sequential(identity(2), layer("Softmax"), optimizer=STILL, loss="crossentropy")
    with pytest.raises(fitd.Error, match=r"row 1: .*2 classes") as caught:
        getattr(client, call)(model, np.ones((2, 2)), np.array([0, bad]), verbose=0)
    assert caught.value.code.name == "INVALID_ARGUMENT"


@pytest.mark.parametrize("ignored", [2, -1])
def test_an_ignored_label_may_be_out_of_range(client, ignored):
    loss = layer("SparseCategoricalCrossentropy", ignore_class=ignored)
    model = sequential(identity(2), layer("Softmax"), optimizer=STILL, loss=loss)
    history = fit_on_server(client, model, np.ones((2, 2)), np.array([0, ignored]))[1]
    assert_close(history["loss"], [np.log(2)])
