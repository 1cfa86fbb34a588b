"""The arguments of fit, evaluate and predict, against Keras."""

import keras
import numpy as np
import pytest

from parity import assert_all_close, assert_same_state, fit_on_server, normal

X, Y = normal(10, 3), np.array([0, 1, 2, 2, 1, 0, 2, 2, 0, 1])
HELD_OUT = normal(6, 3), np.array([2, 1, 0, 0, 1, 2])
COMMON = {"batch_size": 4, "epochs": 3, "shuffle": False, "validation_data": HELD_OUT}

pytestmark = pytest.mark.filterwarnings("ignore:Your input ran out of data")


@pytest.fixture(scope="module")
def model():
    """Every case goes on from the one before, optimizer included, so Keras compiles only once."""
    keras.utils.set_random_seed(1)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, activation="softmax")])
    optimizer = keras.optimizers.SGD(0.05, momentum=0.5)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def assert_same_fit(client, model, x, y, own=None, **options):
    options = COMMON | options
    job, history, returned = fit_on_server(client, model, x, y, **options, **own or {})
    expected = model.fit(x, y, verbose=0, **options)
    assert_all_close(history, expected.history, "log")
    assert job.wait().epoch == expected.epoch
    assert_same_state(returned, model)
    return job


@pytest.mark.parametrize(
    "options",
    [
        {"initial_epoch": 1},
        {"initial_epoch": 3},
        {"shuffle": "batch"},
        {"steps_per_epoch": 1, "epochs": 5},
        {"steps_per_epoch": 2, "epochs": 6, "initial_epoch": 1},
        {"steps_per_epoch": 5},
        {
            "steps_per_epoch": 3,
            "batch_size": None,
            "validation_steps": 2,
            "validation_batch_size": 4,
        },
        {"steps_per_epoch": 3, "batch_size": None, "validation_steps": 3},
        {"validation_steps": 1},
        {"validation_freq": 2, "epochs": 5, "initial_epoch": 1},
        {"validation_freq": [1, 3]},
        {"validation_freq": []},
    ],
    ids=str,
)
def test_fit(client, model, options):
    assert_same_fit(client, model, X, Y, **options)


def test_an_execution_stops_at_the_end_of_an_epoch(client, model):
    own = {"steps_per_execution": 4}
    job = assert_same_fit(client, model, X, Y, own, batch_size=2, steps_per_epoch=3)
    assert [event.batches for event in job.events() if event.kind == "epoch"] == [3, 2, 3]
    assert any("runs out after 5 batches" in (event.message or "") for event in job.events())


def test_shuffled_epochs_share_out_the_rows(client):
    """With weights that stay 0, the loss of each row is its target, and each is a power of 2."""
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(keras.optimizers.SGD(0.0), "mae")
    y = 2.0 ** np.arange(12)
    history = client.fit(model, y[:, None], y, 2, 6, 0, steps_per_epoch=2, seed=1).history
    taken = [round(4 * loss) for loss in history["loss"]]
    assert taken[0] | taken[1] | taken[2] == taken[3] | taken[4] | taken[5] == 2**12 - 1
    assert taken[:3] != taken[3:]


@pytest.mark.parametrize(("batch_size", "steps"), [(4, 2), (4, 9), (None, 3)])
def test_steps(client, model, batch_size, steps):
    options = {"batch_size": batch_size, "steps": steps, "verbose": 0}
    scores = client.evaluate(model, X, Y, **options)
    assert_all_close(scores, model.evaluate(X, Y, **options), "score")
    assert_all_close(client.predict(model, X, **options), model.predict(X, **options), "output")


def test_a_second_fit_goes_on_from_the_optimizers_state(client):
    models = []
    for _ in range(2):
        keras.utils.set_random_seed(2)
        models.append(keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]))
        models[-1].compile("adam", "mse")
    options = {"batch_size": 5, "shuffle": False, "verbose": 0}
    client.fit(models[0], X, Y, epochs=2, **options)
    client.fit(models[0], X, Y, epochs=4, initial_epoch=2, **options)
    models[1].fit(X, Y, epochs=4, **options)
    assert_same_state(*models)


WEIGHTS = np.abs(normal(10))


@pytest.fixture(scope="module")
def weighted():
    keras.utils.set_random_seed(3)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, activation="softmax")])
    model.compile(
        "sgd",
        "sparse_categorical_crossentropy",
        metrics=["accuracy"],
        weighted_metrics=["accuracy"],
    )
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"sample_weight": WEIGHTS, "validation_data": (*HELD_OUT, WEIGHTS[:6])},
        {"sample_weight": WEIGHTS, "validation_data": None, "validation_split": 0.4},
        {"class_weight": {0: 3.0, 2: 0.25, 7: 9.0}},
    ],
    ids=["validation_data", "validation_split", "class_weight"],
)
def test_weights(client, weighted, options):
    assert_same_fit(client, weighted, X, Y, **options)


@pytest.mark.parametrize(
    "y",
    [np.eye(3, dtype="float32")[Y], np.float32([0.5, 1.5, 2.5, -1, 0.7] * 2)[:, None]],
    ids=["one-hot", "rounded"],
)
def test_class_weight_finds_the_class(client, y):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(y.shape[1])])
    model.compile("sgd", "mse")
    weights = {-1: 0.5, 0: 2.0, 1: 3.0, 2: 0.0}
    assert_same_fit(client, model, X, y, class_weight=weights, batch_size=5, validation_data=None)


def test_weights_for_each_output_and_time_step(client):
    inputs = keras.Input((4, 3))
    steps = keras.layers.Dense(2, name="steps")(inputs)
    whole = keras.layers.Dense(1, name="whole")(keras.layers.Flatten()(steps))
    model = keras.Model(inputs, {"steps": steps, "whole": whole})
    model.compile("sgd", "mse", weighted_metrics={"steps": "mae", "whole": "mae"})
    x, y = normal(10, 4, 3), {"steps": normal(10, 4, 2), "whole": normal(10, 1)}
    each = {"steps": np.abs(normal(10, 4)), "whole": np.arange(10) % 3}
    for weights in (each, WEIGHTS[:, None]):
        assert_same_fit(
            client, model, x, y, sample_weight=weights, batch_size=5, validation_data=None
        )


def test_weights_divide_by_the_rows_and_spare_plain_metrics(client):
    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="ones")])
    model.compile("sgd", "mae", metrics=["mae"], weighted_metrics=["mae"])
    x, y, weights = np.float32([[2], [3]]), np.float32([1, 2]), np.float32([0, 1])
    assert client.evaluate(model, x, y, sample_weight=weights, verbose=0) == [0.5, 1, 1]
    assert client.evaluate(model, client.upload(x, y, weights), verbose=0) == [0.5, 1, 1]
