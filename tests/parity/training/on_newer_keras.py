"""What needs a later Keras than the oracle. tests/client/test_newer_keras.py runs this."""

import keras
from keras import losses
from test_compile import fit_both, head, labels, reals

from parity import side_by_side


def test_sparse_labels_are_smoothed(client):
    keras.utils.set_random_seed(1)
    model = side_by_side((5,), [head(3, activation="softmax"), head(2, 4), head(3)])
    options = [{}, {"from_logits": True, "ignore_class": 1}, {"from_logits": True}]
    model.compile(
        "sgd", [losses.SparseCategoricalCrossentropy(label_smoothing=0.2, **o) for o in options]
    )
    assert client.check(model) == []
    fit_both(client, model, reals(5), [labels(3), labels(4, 2), labels(3)])


def test_dropout_drops_in_a_functional_model(client):
    """From 3.16 on, fitd obeys `training` in a file, so Keras must not write its default there."""
    inputs = keras.Input((5,))
    model = keras.Model(inputs, keras.layers.Dense(5)(keras.layers.Dropout(0.5)(inputs)))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    undropped = model.predict(reals(5), verbose=0)
    assert client.fit(model, reals(5), undropped, verbose=0).history["loss"][0] > 0.01
