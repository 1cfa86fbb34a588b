"""Layers with several inputs, layers of integers, and the way of masks through layers."""

import keras
import numpy as np
import pytest
from keras import layers as L

import fitd
from parity import (
    ROWS,
    VALIDATION_ROWS,
    assert_close,
    assert_parity,
    assert_same_predictions,
    fit_on_server,
    layer,
    normal,
    sequential,
    unsettle,
)

ELEMENTWISE = [L.Add, L.Multiply, L.Average, L.Maximum, L.Minimum]


def integers(limit, *shape, seed=0):
    return np.random.default_rng(seed).integers(limit, size=(ROWS + VALIDATION_ROWS, *shape))


def compiled(inputs, outputs, loss="mse"):
    model = keras.Model(inputs, outputs)
    model.compile(keras.optimizers.SGD(0.02), loss)
    unsettle(model)
    return model


@pytest.fixture(autouse=True)
def _same_weights():
    keras.utils.set_random_seed(1)


def test_merging_layers(client):
    inputs = keras.Input((3, 4))
    a, b, column = (L.Dense(units, "tanh")(inputs) for units in (4, 4, 1))
    u, v = (L.Dense(4, "tanh")(L.Flatten()(inputs)) for _ in range(2))
    cube = L.Reshape((2, 3, 2))(b)
    outputs = [
        *(kind()([a, column, u]) for kind in ELEMENTWISE),
        L.Subtract()([a, b]),
        L.Concatenate()([a, column, b]),
        L.Concatenate(axis=1)([a, b]),
        L.Concatenate()([u]),
        L.Dot(-1)([u, v]),
        L.Dot(1, normalize=True)([u, v]),
        L.Dot(1)([a, column]),
        L.Dot((1, 2))([u, a]),
        L.Dot((-1, 1), normalize=True)([a, u]),
        L.Dot((2, 1))([cube, a]),
    ]
    assert_parity(client, compiled(inputs, outputs))


@pytest.mark.filterwarnings("ignore:Layer .* was passed an input with a mask")
def test_constants_among_the_inputs_and_as_a_mask(client):
    inputs, table = keras.Input((3, 3)), normal(1, 3, 3)
    x = L.Dense(3, "tanh")(inputs)
    outputs = [
        L.Add()([x, table]),
        L.Subtract()([x, keras.ops.convert_to_tensor(table)]),
        L.Average()([x, table, inputs]),
        L.Attention()([x, table]),
        L.Flatten()(L.Softmax()(x, mask=np.tri(3, dtype=bool))),
    ]
    assert_same_predictions(client, keras.Model(inputs, outputs), normal(5, 3, 3))


def padded_ids(seed):
    ids = integers(3, 5, seed=seed)
    ids[:, 0] = 1  # An average over no steps is NaN.
    return ids


def embed(ids):
    return L.Embedding(3, 4, "glorot_normal", mask_zero=True)(ids)


def test_masks_through_merging_layers(client):
    """The loss shows each output's mask."""
    inputs = [keras.Input((5,), dtype="int32") for _ in range(2)]
    a, b = map(embed, inputs)
    plain = L.Embedding(3, 4, "glorot_normal")(inputs[0])
    outputs = [
        *(kind()([a, b]) for kind in [*ELEMENTWISE, L.Subtract, L.Concatenate]),
        *(kind()([a, plain, b]) for kind in [L.Add, L.Multiply, L.Maximum, L.Concatenate]),
        L.Concatenate(axis=1)([a, plain, b]),
        L.Dot(2)([a, b]),
    ]
    assert_parity(client, compiled(inputs, outputs), [padded_ids(1), padded_ids(2)])


@pytest.mark.filterwarnings("ignore:.*does not support masking")
def test_masks_through_other_layers(client):
    inputs = keras.Input((5,), dtype="int32")
    x = embed(inputs)
    layers = [
        L.BatchNormalization(momentum=0.5),
        L.BatchNormalization(axis=1, epsilon=0.5),
        L.LayerNormalization(),
        L.GroupNormalization(2),
        L.RMSNormalization(),
        L.UnitNormalization(),
        L.Normalization(mean=1, variance=2),
        L.GlobalAveragePooling1D(),
        L.GlobalMaxPooling1D(),
        L.AveragePooling1D(1),
        L.Conv1D(2, 1),
        L.PReLU(),
        L.Identity(),
        L.SpatialDropout1D(0),
        L.TimeDistributed(L.Dense(2)),
        L.TimeDistributed(L.BatchNormalization(epsilon=0.5)),
    ]
    assert_parity(client, compiled(inputs, [each(x) for each in layers]), padded_ids(1))


def test_encoding_layers(client):
    ids, one_id = keras.Input((4,), dtype="int32"), keras.Input((1,), dtype="int32")
    numbers = keras.Input((4,))
    learned = L.Discretization(num_bins=3, output_mode="count")
    learned.update_state(normal(50))  # This is `adapt`, which would import TensorFlow.
    learned.finalize_state()
    bins = [-1.0, 0.0, 0.5]
    encoded = [
        *(L.CategoryEncoding(5, mode)(ids) for mode in ("multi_hot", "one_hot", "count")),
        L.CategoryEncoding(5, "one_hot")(one_id),
        L.CategoryEncoding(5, "count")(ids, count_weights=numbers),
        L.Embedding(4, 2)(L.Discretization(bins)(numbers)),
        *(L.Discretization(bins, output_mode=mode)(numbers) for mode in ("multi_hot", "one_hot")),
        learned(numbers),
    ]
    model = compiled([ids, one_id, numbers], [L.Dense(2)(each) for each in encoded])
    on_the_boundaries = integers(7, 4, seed=1).astype("float32") / 2 - 1.5
    assert_parity(client, model, [integers(7, 4) - 1, integers(5, 1), on_the_boundaries])


def test_time_distributed_keeps_logits_and_names_the_row_of_a_bad_id(client):
    ids = keras.Input((3, 2), dtype="int32")
    inner = keras.Sequential([L.Embedding(4, 2), L.Flatten(), L.Dense(2, "softmax")])
    model = compiled(ids, L.TimeDistributed(inner)(ids), "sparse_categorical_crossentropy")
    inner.layers[-1].set_weights([np.zeros((4, 2)), np.array([0, 30])])
    x, y = integers(4, 3, 2), integers(1, 3)
    assert_close(client.evaluate(model, x, y, verbose=0), 30)
    x[5, 2, 0] = 4
    with pytest.raises(fitd.Error, match="row 5: an id is outside"):
        client.predict(model, x, verbose=0)


def test_layers_written_by_hand_come_back_as_a_file_that_keras_loads(client):
    model = sequential(
        layer("Normalization", mean=1, variance=4),
        layer("Conv2DTranspose", filters=2, kernel_size=2),
        layer("SeparableConv2D", filters=4, kernel_size=2),
        *map(layer, ["UpSampling2D", "Cropping2D", "PReLU", "ELU", "LayerNormalization"]),
        layer("SpatialDropout2D", rate=0.1, trainable=False),
        layer("GroupNormalization", groups=2),
        layer("AdaptiveAveragePooling2D", output_size=4),
        layer("TimeDistributed", layer={"class_name": "Flatten"}),
        layer("TimeDistributed", layer=layer("Dense", units=3)),
        *map(layer, ["UpSampling1D", "Cropping1D", "RMSNormalization", "Flatten"]),
        layer("Discretization", bin_boundaries=[0], output_mode="count"),
        layer("Dense", units=1),
    )
    x = normal(4, 3, 3, 2)
    job, _, returned = fit_on_server(client, model, x, normal(4), optimizer="sgd", loss="mse")
    assert_close(client.predict(job, x, verbose=0), returned(x))
