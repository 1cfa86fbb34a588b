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
