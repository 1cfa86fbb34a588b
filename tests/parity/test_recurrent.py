"""Recurrent layers against Keras: their options, masks, state and dropout."""

import zipfile
from functools import partial

import grpc
import keras
import numpy as np
import pytest
from keras import layers as L

import fitd
from parity import (
    OTHER_CLIENTS,
    ROWS,
    VALIDATION_ROWS,
    assert_all_close,
    assert_close,
    assert_parity,
    assert_same_state,
    fit_on_server,
    layer,
    normal,
    sequential,
    side_by_side,
    unsettle,
)

ALL = {"return_sequences": True}
GENTLE = dict.fromkeys(["kernel_initializer", "recurrent_initializer"], "random_normal")
STEPS, FEATURES = 5, 3

ACTIVATIONS = """elu exponential gelu hard_sigmoid hard_silu hard_tanh leaky_relu linear mish relu
    relu6 selu sigmoid silu softplus softsign"""

CASES = {
    "cells": lambda: [
        L.SimpleRNN(4, **ALL),
        L.LSTM(17, recurrent_regularizer="l2", recurrent_constraint="non_neg"),
        [L.GRU(4, go_backwards=True, **ALL), L.GRU(3, reset_after=False)],
    ],
    "options": lambda: [
        L.LSTM(2, "relu", "hard_sigmoid", use_bias=False, go_backwards=True, **ALL),
        L.GRU(1, None, "softsign", use_bias=False, unroll=True, activity_regularizer="l2"),
        L.LSTM(3, trainable=False),
        L.SimpleRNN(2, go_backwards=True, kernel_regularizer="l1", bias_regularizer="l2"),
    ],
    "merge modes": lambda: [
        L.Bidirectional(L.LSTM(3, **ALL)),
        L.Bidirectional(L.GRU(2, activity_regularizer="l2"), "sum"),
        L.Bidirectional(L.SimpleRNN(2, **ALL), "mul"),
        L.Bidirectional(L.SimpleRNN(2), "ave"),
        L.Bidirectional(L.SimpleRNN(2), backward_layer=L.GRU(2, go_backwards=True)),
    ],
    "RNN around cells": lambda: [
        L.RNN(L.LSTMCell(3), go_backwards=True, **ALL),
        L.RNN([L.GRUCell(4), L.LSTMCell(3, trainable=False), L.GRUCell(2, reset_after=False)]),
        L.Bidirectional(L.RNN(L.SimpleRNNCell(2))),
    ],
    "activations": lambda: [
        L.SimpleRNN(2, name, **(GENTLE if name == "exponential" else {}))
        for name in ACTIVATIONS.split()
    ],
}
QUICK = {"cells"}


def compiled(model, **options):
    model.compile(keras.optimizers.SGD(0.03), ["mse"] * len(model.outputs), **options)
    return model


def marked(names):
    return [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in names]


@pytest.mark.parametrize("name", marked(CASES))
def test_layers(client, name):
    assert_parity(client, compiled(side_by_side((STEPS, FEATURES), CASES[name]())))


def padded(x):
    """Zeros on the left, on the right, inside, everywhere and nowhere, by turns."""
    for row, steps in enumerate([[0, 1], [3, 4], [2], range(STEPS), [], [0, 2, 4]] * 2):
        x[row, list(steps)] = 0
    return x


def padded_floats():
    return padded(normal(ROWS + VALIDATION_ROWS, STEPS, FEATURES))


def named_apart(outputs):
    """Keras logs only one of the losses of a layer's outputs."""
    return [L.Identity()(output) for output in keras.tree.flatten(outputs)]


def masked_model():
    inputs = keras.Input((STEPS, FEATURES))
    x = L.Dense(3)(L.Masking()(inputs))
    stack = L.RNN([L.GRUCell(2, reset_after=False), L.SimpleRNNCell(2)], go_backwards=True)
    outputs = [
        *L.LSTM(3, return_state=True, **ALL)(x),
        stack(L.Bidirectional(L.GRU(2, **ALL))(x)),
    ]
    model = keras.Model(inputs, named_apart(outputs))
    unsettle(model)
    return compiled(model)


def test_masks(client):
    assert_parity(client, masked_model(), padded_floats())


@pytest.mark.full
def test_states_in_and_out(client):
    """With an initial state, Keras skips masked steps only if the call names the mask."""
    inputs = keras.Input((STEPS, FEATURES))
    x, mask = L.Masking()(inputs), L.Masking().compute_mask(inputs)
    _, h, c = L.LSTM(2, return_state=True)(x)
    both = L.Bidirectional(L.SimpleRNN(2, return_state=True, **ALL), merge_mode=None)
    stack = L.RNN([L.LSTMCell(2), L.LSTMCell(3)], return_state=True)
    outputs = [
        L.LSTM(2, **ALL)(x, initial_state=[h, c]),
        L.GRU(2, **ALL)(x, initial_state=h, mask=mask),
        L.RNN(L.GRUCell(2), zero_output_for_mask=True)(x),
        both(x, initial_state=[h, c], mask=mask),
        stack(x),
    ]
    model = keras.Model(inputs, named_apart(outputs))
    unsettle(model)
    assert_parity(client, compiled(model), padded_floats())


def test_masked_outputs_repeat_or_are_zero(client):
    ids = keras.Input((4,), dtype="int32")
    x = L.Embedding(4, 2, mask_zero=True)(ids)
    model = keras.Model(ids, [L.LSTM(3, **ALL)(x), L.Bidirectional(L.LSTM(3, **ALL))(x)])
    (plain,), (both,) = client.predict(model, np.array([[1, 2, 3, 0]]), verbose=0)
    assert (plain[3] == plain[2]).all()
    assert (plain[2] != plain[1]).all()
    assert not both[3].any()
    assert both[2].all()


@pytest.mark.full
def test_a_mask_reaches_pooling_attention_losses_and_metrics(client):
    ids = keras.Input((STEPS,), dtype="int32")
    x = L.Bidirectional(L.GRU(2, **ALL))(L.Embedding(7, 3, mask_zero=True)(ids))
    attended = L.Add()([x, L.MultiHeadAttention(2, 2)(x, x)])
    tags = L.Dense(3, "softmax", name="tags")(L.LSTM(3, **ALL)(attended))
    pooled = L.GlobalAveragePooling1D(name="pooled")(L.Attention()([x, x]))
    model = keras.Model(ids, [tags, pooled])
    unsettle(model)
    losses = ["sparse_categorical_crossentropy", "mse"]
    model.compile(keras.optimizers.SGD(0.1), losses)
    random, rows = np.random.default_rng(0), ROWS + VALIDATION_ROWS
    x = padded(random.integers(1, 7, (rows, STEPS)))
    x[~x.any(axis=1), 0] = 1  # Keras's average of no steps is NaN.
    y = [random.integers(0, 3, (rows, STEPS)), normal(rows, 4)]
    assert_parity(client, model, x, y)

    # In `fit`, Keras on JAX loses the mask on the way to the metrics, so count by hand.
    model.compile("sgd", losses, metrics=[["accuracy"], []])
    hits = model.predict_on_batch(x)[0].argmax(axis=2) == y[0]
    assert hits[x != 0].mean() != hits.mean()
    logs = client.fit(model, x, y, batch_size=rows, verbose=0).history
    assert_close(logs["tags_accuracy"], [hits[x != 0].mean()])


# Stateful layers. Keras on JAX drops the state between the batches of `fit` and `predict`, so the
# oracle is a twin that takes and returns the state.


def stateful_twins(batch_size):
    def build(stateful):
        inputs = keras.Input((STEPS, FEATURES), batch_size)
        given = [keras.Input((2,), batch_size) for _ in range(4)]
        options = {"stateful": True} if stateful else {"return_state": True}
        first, second = L.LSTM(2, **ALL, **options), L.Bidirectional(L.GRU(2, **options))
        if stateful:
            return keras.Model(inputs, second(first(inputs)))
        x, *lower = first(inputs, initial_state=given[:2])
        y, *upper = second(x, initial_state=given[2:])
        return keras.Model([inputs, *given], y), keras.Model([inputs, *given], lower + upper)

    model, (twin, advance) = compiled(build(True)), build(False)
    twin.set_weights(model.get_weights())
    return model, compiled(twin), advance


def test_state_goes_from_batch_to_batch(client):
    size = 3  # No power of two, to which other models' predictions are padded.
    model, twin, advance = stateful_twins(size)
    clients = [client, *OTHER_CLIENTS.values()]
    x, y, first_weights = normal(9, STEPS, FEATURES), normal(9, 4), model.get_weights()
    zeros = [np.zeros((size, 2), "float32")] * 4

    def sweep(state, step, rows):
        results = []
        for at in range(0, rows, size):
            inputs = [x[at : at + size], *state]
            state = advance.predict_on_batch(inputs)
            twin.reset_metrics()
            results.append(step(inputs, y[at : at + size]))
        return state, results

    _, expected = sweep(zeros, lambda inputs, _: twin.predict_on_batch(inputs), 9)
    for each in clients:
        assert_close(each.predict(model, x, batch_size=size, verbose=0), np.concatenate(expected))
        assert_close(each.predict(model, x[:size], verbose=0), expected[0])

    for reset in (False, True):
        twin.set_weights(first_weights)
        state, logs = zeros, {"loss": [], "val_loss": []}
        for _ in range(2):
            state, losses = sweep(zeros if reset else state, twin.train_on_batch, 9)
            state, val_losses = sweep(zeros if reset else state, twin.test_on_batch, 6)
            logs["loss"].append(np.mean(losses))
            logs["val_loss"].append(np.mean(val_losses))
        options = {"batch_size": size, "epochs": 2, "shuffle": False, "reset_states": reset}
        for each in clients:
            _, history, returned = fit_on_server(
                each, model, x, y, validation_data=(x[:6], y[:6]), steps_per_execution=2, **options
            )
            assert_all_close(history, logs, f"reset={reset}")
            assert_all_close(returned.get_weights(), twin.get_weights(), f"reset={reset}")


def by_hand(*layers, shape=(STEPS, FEATURES)):
    return sequential(
        layer("InputLayer", batch_shape=[None, *shape]), *layers, optimizer="sgd", loss="mse"
    )


STATEFUL = layer("GRU", units=1, stateful=True)


@pytest.mark.parametrize(
    ("recurrent", "options", "message"),
    [
        (STATEFUL, {"batch_size": 4}, "gru.*batches of one size.*4 rows and another 2"),
        (STATEFUL, {"batch_size": 4, "validation_split": 0.3}, "validation.*one size"),
        (layer("Bidirectional", layer=STATEFUL, merge_mode="sum"), {"batch_size": 5}, "one size"),
        (layer("GRU", units=1), {"reset_states": True}, "reset_states needs a stateful layer"),
        (layer("LSTM", units=1, activation="softmax"), {}, "lstm.*activation.*softmax"),
        (layer("LSTM", units=1, recurrent_dropout=1), {}, "recurrent_dropout.*less than 1"),
        (layer("LSTM", units=1, time_major=True), {}, "time_major"),
        (layer("RNN", cell=layer("Dense", units=1)), {}, "cell.*Dense"),
        (layer("RNN", cell=layer("StackedRNNCells", cells=[])), {}, "list of cells"),
        (layer("RNN"), {}, "cell.*required"),
        (layer("Bidirectional", layer=layer("Dense", units=1)), {}, "layer.*Dense"),
        (layer("Bidirectional", layer="LSTM"), {}, "must be a recurrent layer"),
        (layer("Bidirectional", layer=STATEFUL, backward_layer=STATEFUL), {}, "go_backwards"),
    ],
)
def test_refusals(client, recurrent, options, message):
    with pytest.raises(fitd.Error, match=message) as refusal:
        client.fit(by_hand(recurrent), normal(6, STEPS, FEATURES), normal(6, 1), **options)
    assert refusal.value.code == grpc.StatusCode.INVALID_ARGUMENT


def test_hand_written_layers_start_as_keras_starts_them(client, tmp_path):
    cached = {"units": 3, "enable_caching_device": True}
    model = by_hand(
        layer("Bidirectional", layer=layer("LSTM", **cached, **ALL)),
        layer("RNN", cell=layer("GRUCell", **cached), enable_caching_device=False),
    )
    still = {"class_name": "SGD", "config": {"learning_rate": 0.0}}
    x = normal(4, STEPS, FEATURES)
    job, _, returned = fit_on_server(client, model, x, normal(4, 3), optimizer=still)
    _, recurrent_kernel, bias = returned.get_weights()[:3]
    assert bias.tolist() == [0] * 3 + [1] * 3 + [0] * 6
    assert_close(recurrent_kernel @ recurrent_kernel.T, np.identity(3))
    assert_close(client.predict(job, x, verbose=0), returned.predict_on_batch(x))
    with zipfile.ZipFile(job.download(tmp_path / "returned.keras")) as archive:
        assert "enable_caching_device" not in archive.read("config.json").decode()


# Dropout. One step of SGD on one row moves just the weights whose inputs were kept, so the draws
# can be read off the update, and Keras is then given the same ones.


@pytest.mark.parametrize(
    ("make", "recurrent_rate"),
    [
        (L.LSTM, 0.25),
        pytest.param(L.LSTM, 0.0, marks=pytest.mark.full),
        pytest.param(L.SimpleRNN, 0.25, marks=pytest.mark.full),
        pytest.param(L.GRU, 0.25, marks=pytest.mark.full),
        pytest.param(partial(L.GRU, reset_after=False), 0.25, marks=pytest.mark.full),
    ],
)
def test_dropout(client, make, recurrent_rate):
    size, rate = 40, 0.5
    recurrent = make(size, dropout=rate, recurrent_dropout=recurrent_rate)
    model = compiled(keras.Sequential([keras.Input((STEPS, size)), recurrent]))
    x, y = normal(1, STEPS, size), normal(1, size)
    assert_close(client.predict(model, x, verbose=0), model.predict_on_batch(x))
    _, history, returned = fit_on_server(client, model, x, y, seed=3)
    for device, other in OTHER_CLIENTS.items():
        assert_same_state(fit_on_server(other, model, x, y, seed=3)[2], returned, device)

    def draws(number, rate):
        moved = returned.get_weights()[number] != model.get_weights()[number]
        kept = moved.reshape(size, -1, size).any(axis=2).T
        assert abs(kept.mean() - (1 - rate)) < 0.2
        assert len(np.unique(kept, axis=0)) == (len(kept) if recurrent_rate else 1)
        factors = [row[None].astype("float32") / (1 - rate) for row in kept]
        return factors if recurrent_rate and len(kept) > 1 else factors[0]

    for_input, for_state = draws(0, rate), draws(1, recurrent_rate)
    recurrent.cell.get_dropout_mask = lambda _: for_input
    recurrent.cell.get_recurrent_dropout_mask = lambda _: for_state
    assert_all_close(history, model.fit(x, y, verbose=0).history, "log")
    assert_same_state(returned, model)
