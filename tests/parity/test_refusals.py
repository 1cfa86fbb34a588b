"""What cannot run is refused by name, and never passed over."""

import copy
import io
import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from keras import layers as L

import fitd
from parity import edit_member, functional, layer, normal, sequential

INPUT = layer("InputLayer", name="x", shape=[3])
TRAINING = {"optimizer": "sgd", "loss": "mse"}


def places(problems):
    return sorted((problem.layer, problem.field) for problem in problems)


def refusal(call, *arguments, code="INVALID_ARGUMENT", **options):
    with pytest.raises(fitd.Error) as caught:
        call(*arguments, verbose=0, **options)
    assert caught.value.code.name == code, caught.value.message
    return caught.value.message


@pytest.mark.parametrize("first", [[], [layer("InputLayer", shape=[8, 8, 3])]])
def test_all_problems_are_listed_at_once(client, first):
    model = sequential(
        *first,
        layer("Conv2D", name="a", filters=0, kernel_size=[3], padding="full", colour="red"),
        layer("Wormhole", name="b"),
        layer("BatchNormalization", name="c", momentum=2, dtype="mixed_float16"),
        layer("Dense", name="d", activation="zigzag", kernel_initializer=layer("HeNormal", a=1)),
        {**layer("Dropout", name="e", rate=2), "seed": 1},
        optimizer=layer("Adam", beta_3=0.5),
        loss=layer("MeanSquaredError", reduction=None),
        metrics=["charm"],
    )
    assert places(client.check(model)) == [
        ("", "loss.reduction"),
        ("", "metrics"),
        ("", "optimizer.beta_3"),
        ("a", "colour"),
        ("a", "filters"),
        ("a", "kernel_size"),
        ("a", "padding"),
        ("b", "class_name"),
        ("c", "dtype"),
        ("c", "momentum"),
        ("d", "activation"),
        ("d", "kernel_initializer.a"),
        ("d", "units"),
        ("e", "rate"),
        ("e", "seed"),
    ]
    message = refusal(client.fit, model, normal(2, 8, 8, 3), normal(2))
    assert 'layer "a": padding: "full"' in message
    assert 'layer "b": class_name: the layer "Wormhole"' in message


def test_python_code_is_refused_by_the_name_of_its_layer(client):
    class Dense(keras.Layer):
        def call(self, x):
            return x

    model = keras.Sequential(
        [
            keras.Input((3,)),
            L.Lambda(lambda x: x + 1, name="lambda"),
            Dense(name="impostor"),
            L.Dense(2, activation=lambda x: x, name="function"),
        ]
    )
    config = json.loads(model.to_json())
    config["config"]["layers"].append({**layer("Dense", name="foreign", units=1), "module": "os"})
    assert places(client.check(config)) == [
        ("foreign", "class_name"),
        ("function", "activation"),
        ("impostor", "class_name"),
        ("lambda", "class_name"),
    ]


def dense(name, inputs, units=3):
    return layer("Dense", inputs, name=name, units=units)


BROKEN = {
    "depends on its own output": functional([INPUT, dense("a", "b"), dense("b", "a")], "x", "b"),
    'no layer named "y"': functional([INPUT, dense("a", "y")], "x", "a"),
    "no output depends": functional([INPUT, dense("a", "x"), dense("b", "x")], "x", "a"),
    "no call number 1": functional([INPUT, dense("a", "x")], "x", ["a", 1, 0]),
    "no output number 1": functional([INPUT, dense("a", "x")], "x", ["a", 0, 1]),
    "must be an InputLayer": functional([INPUT, dense("a", "x")], ["x", "a"], "a"),
    "takes one input": functional([INPUT, dense("a", ["x", "x"])], "x", "a"),
    "one call needs a kernel": functional([INPUT, dense("a", [["x"], ["a"]], 2)], "x", ["a", 1, 0]),
    "two layers have this name": sequential(INPUT, layer("Flatten", name="x")),
    "must come first": sequential(layer("Flatten"), INPUT),
    "has no layers": sequential(),
    "no slash": sequential(layer("Flatten", name="../marker")),
    "4 axes, but was given shape (None, 3)": sequential(INPUT, layer("MaxPooling2D")),
    "(2,) does not suit": sequential(INPUT, layer("Reshape", target_shape=[2])),
    "adapted statistics are weights": sequential(INPUT, layer("Normalization")),
    "(2,) do not suit": sequential(INPUT, layer("Normalization", mean=[0, 0], variance=[1, 1])),
    "adapt the layer first": sequential(INPUT, layer("Discretization", num_bins=3)),
    "2 groups do not divide": sequential(INPUT, layer("GroupNormalization", groups=2)),
    "takes two inputs": sequential(INPUT, layer("Subtract")),
    "leaves nothing": sequential(INPUT, layer("RepeatVector", n=2), layer("Cropping1D")),
    "a layer or a model": sequential(INPUT, layer("TimeDistributed")),
    "across the batch": sequential(
        INPUT, layer("RepeatVector", n=2), layer("TimeDistributed", layer=layer("Softmax", axis=0))
    ),
    "a call for each step": sequential(
        INPUT,
        layer("RepeatVector", n=10**6),
        layer("TimeDistributed", layer=layer("ActivityRegularization")),
    ),
    "a table of shape": sequential(
        INPUT, layer("RepeatVector", n=2), layer("AdaptiveMaxPooling1D", output_size=2**30)
    ),
}


@pytest.mark.parametrize("message", BROKEN)
def test_a_broken_model_has_one_problem_that_says_why(client, message):
    [problem] = client.check(BROKEN[message])
    assert message in problem.message


@pytest.mark.parametrize(
    "lone",
    [
        INPUT,
        layer("Dense", units=1),
        layer("Pipeline", layers=[layer("Flatten")]),
        layer("TimeDistributed", layer=layer("Flatten")),
    ],
    ids=lambda lone: lone["class_name"],
)
def test_a_layer_alone_is_no_model(client, lone):
    message = f'must be Sequential or Functional, not "{lone["class_name"]}"'
    [problem] = client.check(lone)
    assert message in problem.message
    assert message in refusal(client.predict, lone, normal(2, 3))
    assert message in refusal(client.fit, lone, normal(2, 3), normal(2), **TRAINING)


@pytest.mark.parametrize(
    ("x", "y", "loss", "parts"),
    [
        (normal(2, 4), normal(2, 2), "mse", ['"x"', "(None, 3)", "(None, 4)"]),
        (normal(2, 3), normal(2, 3), "mse", ['"out"', "(None, 2)", "(None, 3)"]),
        (normal(2, 3), normal(2), "mse", ["(None, 2)", "(None,)"]),
        (normal(2, 3), normal(2), "categorical_crossentropy", ["one-hot", "(None,)"]),
        (normal(2, 3), normal(2, 2), "sparse_categorical_crossentropy", ["class numbers"]),
        ([normal(2, 3), normal(2, 3)], normal(2, 2), "mse", ['inputs are ("x")']),
        (normal(2, 3), None, "mse", ["targets"]),
    ],
)
def test_data_that_does_not_suit_the_model(client, x, y, loss, parts):
    model = sequential(INPUT, layer("Dense", name="out", units=2), optimizer="sgd", loss=loss)
    message = refusal(client.fit, model, x, y)
    assert all(part in message for part in parts), message


def saved_model(path):
    model = keras.Sequential([keras.Input((3,)), L.Dense(2, name="only")])
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_variables)
    model.save(path)
    return path


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("layers/dense/vars/1", None, "lacks the bias"),
        ("layers/dense/vars/0", np.zeros((2, 3)), "needs shape (3, 2)"),
        ("layers/dense/vars/2", np.zeros(2), "belongs to no layer"),
        ("optimizer/vars/5", None, "5 optimizer variables"),
        ("optimizer/vars/2", np.zeros(6), "must have shape (3, 2)"),
    ],
)
def test_weights_must_be_those_of_the_layers(client, tmp_path, name, value, message):
    with zipfile.ZipFile(saved_model(tmp_path / "good.keras")) as good:
        members = {member: good.read(member) for member in good.namelist()}
    buffer = io.BytesIO(members["model.weights.h5"])
    with h5py.File(buffer, "r+") as weights:
        weights.pop(name, None)
        if value is not None:
            weights[name] = value
    with zipfile.ZipFile(tmp_path / "bad.keras", "w") as bad:
        for member, data in {**members, "model.weights.h5": buffer.getvalue()}.items():
            bad.writestr(member, data)
    assert message in refusal(client.fit, tmp_path / "bad.keras", normal(2, 3), normal(2, 2))


def test_declared_sizes_are_refused_before_anything_is_allocated(client, tmp_path):
    x, y = normal(2, 3), normal(2)
    model = sequential(INPUT, layer("Dense", units=2**40))
    assert "units" in refusal(client.fit, model, x, y, **TRAINING)

    model = sequential(INPUT, layer("Dense", units=2**20), layer("Dense", units=2**20))
    message = refusal(client.fit, model, x, y, code="RESOURCE_EXHAUSTED", **TRAINING)
    assert "(1048576, 1048576)" in message

    path = saved_model(tmp_path / "small.keras")
    edit_member(
        path, "config.json", lambda c: c["config"]["layers"][1]["config"].update(units=2**28)
    )
    assert "needs shape (3, 268435456)" in refusal(client.fit, path, x, y)


def test_calls_of_shared_models_count_towards_the_limit(client):
    """Twenty levels that each call the next twice would be a million calls."""
    model = functional([INPUT, dense("m", "x")], "x", "m")
    for _ in range(20):
        twice = {**model, "name": "m", "inbound_nodes": [["x"], ["m"]]}
        model = functional([INPUT, twice], "x", ["m", 2, 0])
    [problem] = client.check(model)
    assert "limit of 100000 nodes" in problem.message


def test_connections_of_shared_models_count_towards_the_limit(client):
    """Few enough calls, but each has a thousand inputs."""
    total = {**layer("Add", name="m"), "inbound_nodes": [["x"] * 1000]}
    model = functional([INPUT, total], "x", "m")
    for _ in range(11):
        twice = {**model, "name": "m", "inbound_nodes": [["x"], ["m"]]}
        model = functional([INPUT, twice], "x", ["m", 2, 0])
    [problem] = client.check(model)
    assert "limit of 1600000 connections" in problem.message


def test_a_long_chain_needs_no_deep_stack(client):
    chain = [layer("Flatten", f"n{i}", name=f"n{i + 1}") for i in reversed(range(50_000))]
    model = functional([*chain, layer("InputLayer", name="n0", shape=[3])], "n0", "n50000")
    assert client.check(model) == []


def varied_config():
    inputs = keras.Input((6, 6, 2))
    x = L.Conv2D(2, 2, kernel_regularizer="l2", kernel_constraint="max_norm")(inputs)
    for each in [L.ZeroPadding2D(), L.DepthwiseConv2D(2), L.BatchNormalization(), L.MaxPooling2D()]:
        x = each(x)
    inner = keras.Sequential([L.Reshape((-1,)), L.Dropout(0.1), L.Dense(2), L.Softmax()])
    model = keras.Model(
        {inputs.name: inputs}, [L.Add()([inner(x), inner(x)]), L.Rescaling([1, 2])(x)]
    )
    loss = [keras.losses.SparseCategoricalCrossentropy(), "mse"]
    model.compile("adam", loss, metrics=[["accuracy"], [keras.metrics.BinaryAccuracy()]])
    return json.loads(model.to_json())


def rarer_config():
    chain = [
        layer("Normalization", axis=[3], mean=[0, 1], variance=[1, 2]),
        layer("Conv2DTranspose", filters=2, kernel_size=[2, 1], strides=2, output_padding=[0, 1]),
        layer("SeparableConv2D", filters=4, kernel_size=2, dilation_rate=2, depth_multiplier=2),
        layer("UpSampling2D", size=[2, 1], interpolation="bicubic"),
        layer("Cropping2D", cropping=[[0, 1], 1]),
        layer("PReLU", shared_axes=[1], alpha_constraint=layer("UnitNorm", axis=[0])),
        layer("AdaptiveMaxPooling2D", output_size=[3, 2]),
        layer("GroupNormalization", groups=2, axis=3),
        layer("LayerNormalization", axis=[1, -1]),
        layer("TimeDistributed", layer=layer("BatchNormalization", renorm=True)),
        layer("Permute", dims=[2, 1, 3]),
        layer("Discretization", bin_boundaries=[0, 1]),
        layer("CategoryEncoding", num_tokens=3, output_mode="count"),
        layer(
            "Dense", units=2, kernel_initializer=layer("HeNormal", input_axes=[0], output_axes=[1])
        ),
    ]
    layers = [
        layer("InputLayer", name="x", shape=[4, 4, 2]),
        {**sequential(*chain), "name": "a", "inbound_nodes": ["x"]},
        layer("Concatenate", ["a", "a"], name="b", axis=1),
        layer("Dot", ["a", "b"], name="c", axes=[2, 2]),
    ]
    return functional(layers, "x", "c", **TRAINING)


def slots(node):
    """Every (container, key) within JSON."""
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from slots(node[key])


ODD_VALUES = [None, True, -1, 0, 1, 9, 2**31 - 1, 2**62, 0.5, "", "é" * 999, [], [0], [[]], {}]


@pytest.mark.parametrize("build", [varied_config, rarer_config])
def test_no_damage_to_a_config_harms_the_server(client, request, build):
    original = build()
    assert client.check(original) == []
    count = len(list(slots(original)))
    index = st.integers(0, count - 1)
    examples = 5000 if request.config.getoption("--full") else 300

    @settings(
        max_examples=examples,
        deadline=None,
        derandomize=True,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    @given(st.lists(st.tuples(index, st.sampled_from(ODD_VALUES) | st.tuples(index)), max_size=3))
    def check(edits):
        config = copy.deepcopy(original)
        found = list(slots(config))
        for place, value in edits:  # A value of its own, or a copy of another part.
            container, key = found[place]
            source, member = found[value[0]] if isinstance(value, tuple) else ([value], 0)
            container[key] = copy.deepcopy(source[member])
        try:
            assert all(problem.message for problem in client.check(config))
        except fitd.Error as error:
            assert error.code.name == "INVALID_ARGUMENT", error

    check()
