"""What the server takes in a hand-written config goes back in the file, so Keras must know it."""

import inspect
import re

import keras
import pytest

from harness import ROOT
from parity import layer, sequential

SUPPORTED = (ROOT / "docs/supported.md").read_text()
WEIGHTS = (
    "kernel bias gamma beta scale alpha mean variance depthwise pointwise recurrent embeddings"
)


def names(section):
    return re.findall(r"`(\w+)`", SUPPORTED.split(f"\n## {section}\n")[1].split("\n## ")[0])


def parameters(kind):
    """Of its constructor, and of those that it passes **kwargs to."""
    found = set()
    for each in kind.__mro__:
        if "__init__" in vars(each):
            own = inspect.signature(each.__init__).parameters
            found |= set(own)
            if "kwargs" not in own:
                break
    return found


def test_a_layer_takes_no_field_that_keras_lacks(client):
    kinds = {name: getattr(keras.layers, name, None) for name in names("Layers")}
    kinds = {name: parameters(kind) for name, kind in kinds.items() if kind}
    del kinds["InputLayer"]
    rules = ("initializer", "regularizer", "constraint")
    fields = set().union(*kinds.values(), [f"{w}_{r}" for w in WEIGHTS.split() for r in rules])
    # Keras takes these out of **kwargs.
    fields -= {"input_dim", "input_shape", "input_length", "name", "trainable", "dtype"}
    taken = {}
    for name, known in kinds.items():
        foreign = dict.fromkeys(fields - known, False)
        problems = client.check(sequential(layer(name, **foreign)))
        refused = {p.field for p in problems if "field is unknown" in p.message}
        if refused and (surplus := set(foreign) - refused):  # a wrapper stops at its missing layer
            taken[name] = surplus
    assert len(kinds) > 70
    assert taken == {}


@pytest.mark.parametrize("form", [str, layer])
def test_a_metrics_name_is_taken_only_if_keras_finds_it(client, form):
    def keras_finds(name):
        try:
            keras.metrics.get(name)
        except (TypeError, ValueError) as error:
            return "Could not" not in str(error)  # it may only lack arguments
        return True

    model = [layer("InputLayer", shape=[3]), layer("Dense", units=3)]
    for name in {*names("Losses"), *names("Metrics")} - {"accuracy", "acc"}:
        compiled = sequential(*model, optimizer="sgd", loss="mse", metrics=[form(name)])
        messages = [problem.message for problem in client.check(compiled)]
        assert any("Keras has no metric" in each for each in messages) != keras_finds(name), name
