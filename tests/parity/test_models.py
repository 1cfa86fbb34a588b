"""How layers connect: nesting, sharing, freezing, several ends, and JSON written by hand."""

import keras
import numpy as np
import pytest
from keras import layers as L

from parity import (
    assert_all_close,
    assert_close,
    assert_parity,
    assert_same_state,
    edit_member,
    fit_on_server,
    functional,
    layer,
    normal,
    random_like,
    sequential,
    unsettle,
)


def momentum():
    """Its slots show whether the weights are in Keras's order."""
    return keras.optimizers.SGD(0.02, momentum=0.5)


def block(size=3):
    inputs = keras.Input((size,))
    return keras.Model(inputs, L.BatchNormalization(epsilon=0.5)(L.Dense(size, "tanh")(inputs)))


def dicts_of_inputs_and_outputs():
    z, a = keras.Input((2, 3), name="z"), keras.Input((3,), name="a", dtype="int32")
    column = keras.Input((1,), name="column")
    joined = L.Add()([L.Dense(3)(z), L.Dense(3)(a), L.Dense(1)(column)])
    outputs = {"wide": L.Dense(4)(joined), "narrow": L.Dense(1)(L.Flatten()(joined))}
    model = keras.Model({"z": z, "a": a, "column": column}, outputs)
    model.compile(
        momentum(),
        {"wide": "mse", "narrow": "mae"},
        loss_weights={"wide": 0.25, "narrow": 2.0},
        metrics={"wide": ["mae"]},
    )
    x = random_like(model.input)
    return model, {**x, "a": 3 * x["a"], "column": x["column"][:, 0]}


def shared_and_nested():
    left, right = keras.Input((3,)), keras.Input((3,))
    shared, inner = L.Dense(3, kernel_regularizer="l2"), block()
    stack = keras.Sequential([L.Dense(2, "tanh"), keras.Sequential([L.Dense(3)])])
    p, q = keras.Input((3,)), keras.Input((3,))
    pair = keras.Model([p, q], [L.Dense(3)(q), L.Add()([L.Dense(3)(p), q])])
    first, second = pair([inner(shared(left)), stack(inner(shared(shared(right))))])
    outputs = [L.Add(name="sum")([first, second]), inner(L.Dense(3)(left))]
    model = keras.Model([left, right], outputs)
    model.compile(momentum(), {"sum": "mse", inner.name: "mae"}, metrics=[["mae"], []])
    return model, None


def shared_between_models():
    keras.utils.set_random_seed(1)
    shared = L.Dense(3)
    inputs, inner_inputs = keras.Input((3,)), keras.Input((3,))
    inner = keras.Model(inner_inputs, L.Dense(3)(shared(inner_inputs)))
    model = keras.Model(inputs, L.Dense(2)(inner(shared(inputs))))
    model.compile(momentum(), "mse")
    return model


def frozen_in_part():
    frozen, thawed = block(), block()
    frozen.trainable = False
    thawed.layers[1].trainable = False
    model = keras.Sequential([keras.Input((3,)), L.Dense(3), frozen, thawed, L.Dense(2)])
    model.compile(momentum(), "mse")
    return model, random_like(model.inputs[0])


def lists_with_a_nested_model_of_dicts():
    p, q = keras.Input((3,), name="p"), keras.Input((2,), name="q")
    joined = L.Concatenate()([q, p])
    inner = keras.Model({"q": q, "p": p}, {"two": L.Dense(2)(joined), "one": L.Dense(1)(joined)})
    inputs = [keras.Input((2,)), keras.Input((3,))]
    both = inner({"q": inputs[0], "p": inputs[1]})
    model = keras.Model(inputs, [L.Dense(3)(both["two"]), L.Dense(2)(both["one"])])
    model.compile(momentum(), ["mae", "mse"], loss_weights=[0.5, 2.0], metrics=[["mse"], ["mae"]])
    return model, None


def thawed_within_a_frozen_model():
    deep = keras.Sequential([block(), block()])
    inputs = keras.Input((3,))
    model = keras.Model(inputs, L.Dense(2)(deep(inputs)))
    model.trainable = False
    deep.layers[1].layers[1].trainable = True
    model.layers[-1].trainable = True
    model.compile(momentum(), "mse")
    return model, None


def an_output_without_a_loss():
    inputs = keras.Input((3,))
    model = keras.Model(inputs, [L.Dense(2)(inputs), L.Dense(2)(inputs)])
    model.compile(keras.optimizers.SGD(0.02, momentum=0.5, weight_decay=0.5), [None, "mse"])
    return model, None


def sizes_from_the_data():
    inputs = keras.Input((None, None, 2))
    x = L.MaxPooling2D(padding="same")(L.Conv2D(3, 2)(inputs))
    model = keras.Model(inputs, L.Dense(2)(L.GlobalAveragePooling2D()(x)))
    model.compile(momentum(), "mse")
    return model, None


@pytest.mark.parametrize(
    "build",
    [
        dicts_of_inputs_and_outputs,
        shared_and_nested,
        lists_with_a_nested_model_of_dicts,
        frozen_in_part,
        thawed_within_a_frozen_model,
        an_output_without_a_loss,
        sizes_from_the_data,
    ],
)
def test_models_train_as_in_keras(client, build):
    keras.utils.set_random_seed(1)
    model, x = build()
    unsettle(model)
    outputs = model.outputs[0] if isinstance(model, keras.Sequential) else model.output
    assert_parity(client, model, x, random_like(outputs, seed=1))


def test_an_open_size_may_differ_between_training_and_validation(client):
    model = keras.Sequential([keras.Input((None, 2)), L.TimeDistributed(L.Dense(3))])
    model.compile(momentum(), "mse")
    train, held_out = ((normal(4, steps, 2), normal(4, steps, 3)) for steps in (5, 7))
    options = {"validation_data": held_out, "shuffle": False}
    _, history, returned = fit_on_server(client, model, *train, **options)
    assert_all_close(history, model.fit(*train, verbose=0, **options).history, "log")
    assert returned.input_shape == (None, None, 2)


def test_a_layer_shared_with_a_nested_model(client, tmp_path):
    """Keras cannot load its own file of such a model, but it can load the weights."""
    ours, theirs, x, y = (
        shared_between_models(),
        shared_between_models(),
        normal(8, 3),
        normal(8, 2),
    )
    theirs.save(tmp_path / "own.keras")
    with pytest.raises(ValueError, match="not connected"):
        keras.saving.load_model(tmp_path / "own.keras")
    client.fit(ours, x, y, batch_size=4, shuffle=False, verbose=0)
    theirs.fit(x, y, batch_size=4, shuffle=False, verbose=0)
    assert_same_state(ours, theirs)


def test_a_mask_as_an_argument(client):
    scores, mask = keras.Input((4,)), keras.Input((4,))
    model = keras.Model([scores, mask], L.Softmax()(scores, mask=mask))
    x = random_like(model.input)
    assert_close(client.predict(model, x, verbose=0), model(x))


def keep_off_the_kinks(chain, x):
    """Shifts each beta so that 0 falls in a wide gap between its channel's values.

    Otherwise a few values lie within rounding of 0, where a ReLU may be on in one program
    and off in the other. A single one changes every gradient before it by 2%.
    """
    for part in chain.layers[1:]:
        x = part(x, training=True)
        if isinstance(part, L.BatchNormalization):
            values = np.sort(np.reshape(np.asarray(x), (-1, x.shape[-1])), axis=0)
            middles, gaps = (values[1:] + values[:-1]) / 2, np.diff(values, axis=0)
            widest = np.where(np.abs(middles) < 0.3, gaps, -np.abs(middles)).argmax(axis=0)
            part.beta.assign(-middles[widest, np.arange(len(widest))])
            x = np.asarray(x) + part.beta.numpy()


def test_mobilenet_trains_as_in_keras(client):
    keras.utils.set_random_seed(1)
    model = keras.applications.MobileNet((32, 32, 3), 0.25, dropout=0, weights=None, classes=5)
    model.compile(keras.optimizers.SGD(1e-3), "sparse_categorical_crossentropy")
    x, y = normal(16, 32, 32, 3), np.arange(16) % 5
    keep_off_the_kinks(model, x)
    _, history, returned = fit_on_server(client, model, x, y, batch_size=16, shuffle=False)
    assert_all_close(history, model.fit(x, y, 16, shuffle=False, verbose=0).history, "log")
    assert_same_state(returned, model)


def call_with_training(value):
    inputs, inner = keras.Input((3,)), block()
    norm = L.BatchNormalization()
    model = keras.Model(inputs, norm(inner(inputs, training=value), training=value))
    model.compile("sgd", "mse")
    return model


def moved_statistics(model):
    """Whether the nested BatchNormalization, and the outer one, ran in training mode."""
    return [bool(np.any(w.numpy())) for w in model.weights if w.name == "moving_mean"]


def test_a_nested_model_obeys_training_false_and_says_so(client):
    job, _, returned = fit_on_server(client, call_with_training(False), normal(4, 3), normal(4, 3))
    assert moved_statistics(returned) == [False, True]
    assert any("training=False" in e.message for e in job.events() if e.kind == "log")


def test_a_layer_obeys_its_call_in_files_of_later_versions(client, tmp_path):
    path = tmp_path / "later.keras"
    call_with_training(False).save(path)
    edit_member(path, "metadata.json", lambda metadata: metadata.update(keras_version="3.16.0"))
    returned = fit_on_server(client, path, normal(4, 3), normal(4, 3))[2]
    assert moved_statistics(returned) == [False, False]


DENSE = [layer("Dense", units=4, activation="tanh"), layer("Dense", units=2)]
COMPILE = {
    "optimizer": layer("Adam", learning_rate=0.01),
    "loss": {"class_name": "MeanSquaredError"},
    "metrics": ["mae", layer("MeanSquaredError", name="again")],
}

HAND_WRITTEN = {
    "no input": sequential(*DENSE, **COMPILE),
    "input_shape": sequential(layer("Dense", units=4, input_shape=[3]), DENSE[1], **COMPILE),
    "input layer, nesting and taken names": sequential(
        layer("InputLayer", shape=[3]),
        layer("Dense", units=3, kernel_regularizer={"class_name": "L2"}, lora_rank=None),
        {"class_name": "Sequential", "config": {"trainable": False, "layers": DENSE}},
        {"class_name": "BatchNormalization"},
        layer("Dense", units=2, name="dense", activation=layer("LeakyReLU")),
        **COMPILE,
    ),
    "functional, out of order": functional(
        [
            layer("Add", ["short", "long"], name="sum"),
            layer("Dense", ["x"], name="short", units=2),
            layer("Dense", [[["hidden", 1, 0, {}]]], name="long", units=2),
            layer("InputLayer", name="x", shape=[3]),
            layer("Dense", [["x"], ["hidden"]], name="hidden", units=3),
        ],
        "x",
        ["sum"],
        **COMPILE,
    ),
    "nested functional as the output": functional(
        [
            layer("InputLayer", name="x", batch_shape=[None, 3]),
            {
                **functional(
                    [layer("InputLayer", name="i", shape=[3]), layer("Dense", "i", units=2)],
                    ["i"],
                    "dense",
                ),
                "name": "inner",
                "inbound_nodes": ["x"],
            },
        ],
        "x",
        "inner",
        **COMPILE,
    ),
}


@pytest.mark.parametrize("name", HAND_WRITTEN)
def test_hand_written_json_comes_back_as_a_file_that_keras_trains_on(client, name):
    x, y = normal(8, 3), normal(8, 2)
    assert client.check(HAND_WRITTEN[name]) == []
    job, _, returned = fit_on_server(client, HAND_WRITTEN[name], x, y, epochs=2, seed=1)
    assert_close(client.predict(job, x, verbose=0), returned(x))
    assert returned.optimizer.iterations.numpy() == 2

    _, history, again = fit_on_server(client, job, x, y, shuffle=False)
    assert_all_close(history, returned.fit(x, y, shuffle=False, verbose=0).history, "log")
    assert_same_state(again, returned)


def test_compile_options_replace_those_of_the_file_and_its_optimizer_state(client):
    x, y = normal(8, 3), normal(8, 2)
    job = fit_on_server(client, HAND_WRITTEN["no input"], x, y)[0]
    options = {"optimizer": "sgd", "loss": "mae", "metrics": ["mse"]}
    _, history, returned = fit_on_server(client, job, x, y, **options)
    assert list(history) == ["loss", "mse"]
    assert isinstance(returned.optimizer, keras.optimizers.SGD)
    assert returned.optimizer.iterations.numpy() == 1


def test_the_json_of_a_keras_model_trains(client):
    model, x = shared_and_nested()[0], [normal(4, 3), normal(4, 3)]
    job, _, returned = fit_on_server(client, model.to_json(), x, x)
    assert_all_close(client.predict(job, x, verbose=0), returned(x), "prediction")


def test_a_stateful_model_predicts_fewer_rows_than_a_batch(client):
    """Five rows would be padded to eight, if rows did not carry state."""
    model = keras.Sequential([keras.Input((3, 2), batch_size=5), L.SimpleRNN(2, stateful=True)])
    x = normal(5, 3, 2)
    assert_close(client.predict(model, x, verbose=0), model.predict_on_batch(x))


@pytest.mark.parametrize("dtype", ["int64", "uint64", "uint32"])
def test_wide_integers_keep_their_size_as_floats(client, dtype):
    """Keras on JAX wraps them to 32 bits, so NumPy is the oracle."""
    model = sequential(layer("InputLayer", shape=[2]), layer("Flatten"), loss="mae")
    x = np.array([[7, 4_000_000_000]], dtype)
    assert_close(client.predict(model, x, verbose=0), x)
    assert_close(client.evaluate(model, np.zeros((1, 2)), x, verbose=0), x.mean())
