"""Small models with weights, for the tests of serving."""

import json

import numpy as np

from wire import STANDSTILL, layer, sequential


def constant(value):
    return layer("Constant", value=value)


def trained(client, config, x, y=None):
    """A job whose result has the config's first weights."""
    y = np.zeros((len(x), 1), "float32") if y is None else y
    job = client.submit(config, x, y, len(x), verbose=0, seed=1, threads=1, **STANDSTILL)
    job.wait()
    return job


def times(client, factor):
    """Multiplies rows of one number."""
    dense = layer("Dense", units=1, use_bias=False, kernel_initializer=constant(factor))
    return trained(client, sequential([1], dense), column(1))


def column(*values):
    return np.array(values, "float32").reshape(-1, 1)


def words(client, length=4, units=8):
    """Takes ids below 3."""
    config = sequential(
        [length],
        layer("Embedding", input_dim=3, output_dim=8),
        layer("LSTM", units=units),
        layer("Dense", units=1),
    )
    return trained(client, config, np.zeros((1, length or 2), "int32"))


def call(kind, name, *sources, **config):
    tensors = [layer("__keras_tensor__", keras_history=[source, 0, 0]) for source in sources]
    nodes = [{"args": [tensors if len(tensors) > 1 else tensors[0]]}] if sources else []
    return {**layer(kind, name=name, **config), "name": name, "inbound_nodes": nodes}


def products():
    """The JSON of a model that multiplies each row of one number by all rows of its batch."""
    operations = [call("Transpose", "t", "a"), call("Multiply", "b", "a", "t")]
    operations[1]["inbound_nodes"][0]["args"] = operations[1]["inbound_nodes"][0]["args"][0]
    layers = [
        call("InputLayer", "a", batch_shape=[None, 1]),
        *({**each, "module": "keras.src.ops.numpy"} for each in operations),
    ]
    ends = {"input_layers": ["a", 0, 0], "output_layers": ["b", 0, 0]}
    return json.dumps(layer("Functional", name="products", layers=layers, **ends))


def two_heads(client):
    """From the inputs "a" and "b" to {"sum": a + b, "twice": 2 * a}."""
    layers = [
        call("InputLayer", "a", batch_shape=[None, 1]),
        call("InputLayer", "b", batch_shape=[None, 1]),
        call("Add", "add", "a", "b"),
        call("Dense", "dense", "a", units=1, use_bias=False, kernel_initializer=constant(2)),
    ]
    config = layer(
        "Functional",
        name="heads",
        layers=layers,
        input_layers={"a": ["a", 0, 0], "b": ["b", 0, 0]},
        output_layers={"sum": ["add", 0, 0], "twice": ["dense", 0, 0]},
    )
    one = column(1)
    return trained(client, json.dumps(config), {"a": one, "b": one}, {"sum": one, "twice": one})


def served(client, metric):
    return client.status().metrics.get(f"fitd_serving_{metric}", 0)
