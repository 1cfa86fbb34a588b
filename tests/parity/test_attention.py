"""EinsumDense and the attention layers."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from parity import (
    assert_parity,
    assert_same_predictions,
    assert_same_steps,
    fit_on_server,
    functional,
    layer,
    normal,
    side_by_side,
    unsettle,
)

MHA = L.MultiHeadAttention


def check(client, inputs, outputs, x):
    model = keras.Model(inputs, outputs)
    unsettle(model)
    assert_same_predictions(client, model, x)
    assert_same_steps(client, model, x)


def padded_ids(rows, length, seed=0):
    rng = np.random.default_rng(seed)
    kept = np.arange(length) < rng.integers(1, length + 1, (rows, 1))
    return rng.integers(1, 9, (rows, length)).astype("int32") * kept


def embed(ids):
    return L.Embedding(9, 4, mask_zero=True, embeddings_initializer="he_normal")(ids)


@pytest.mark.usefixtures("quick_initializers")
def test_einsum_dense(client):
    branches = [
        L.EinsumDense("abc,cd->abd", (3, 5), "tanh", "d"),
        [L.EinsumDense("abc,cd->abd", (None, 2)), L.Reshape((6,))],
        L.EinsumDense("abc,cde->abde", (3, 2, 2), bias_axes="be", kernel_regularizer="l2"),
        L.EinsumDense("abc,dcb->ad", 2),
        L.EinsumDense("abc,bcd->adb", (2, 3), bias_axes="d", activity_regularizer="l1"),
        L.EinsumDense("...x,xy->...y", 2, bias_axes="y"),
        L.EinsumDense("ab...,bc->ac...", 2, bias_axes="c"),
    ]
    model = side_by_side((3, 4), branches)
    assert_same_predictions(client, model, normal(4, 3, 4))
    assert_same_steps(client, model)


@pytest.mark.usefixtures("quick_initializers")
def test_multi_head_attention_options(client):
    inputs = [keras.Input((3, 4)), keras.Input((5, 2)), keras.Input((3, 5), dtype="bool")]
    query, value, mask = L.Dense(4)(inputs[0]), L.Dense(3)(inputs[1]), inputs[2]
    image = ops.reshape(query, (-1, 3, 2, 2))
    penalties = {f"{name}_regularizer": "l2" for name in ("kernel", "bias", "activity")}
    scored = MHA(2, 2, value_dim=3, **penalties)(
        query, value, attention_mask=mask, return_attention_scores=True
    )
    outputs = [
        MHA(2, 3, use_bias=False, output_shape=(2, 3))(query, value, inputs[1]),
        MHA(2, 2, use_gate=True)(query=query, value=value, attention_mask=mask),
        MHA(1, 2, kernel_constraint="non_neg")(query, query, use_causal_mask=True),
        MHA(2, 2, sliding_window=2)(query, value, attention_mask=np.tri(3, 5, 1)),
        MHA(2, 2)(image, image),
        MHA(2, 2, attention_axes=-3)(image, image[:, 1:]),
        scored[0],
        ops.sum(scored[1][..., :2], -1),
    ]
    masks = np.random.default_rng(0).random((8, 3, 5)) < 0.4
    masks[:, 0] = False
    check(client, inputs, outputs, [normal(8, 3, 4), normal(8, 5, 2), masks])


@pytest.mark.usefixtures("quick_initializers")
def test_attention_and_masks(client):
    inputs = [keras.Input((4,), dtype="int32"), keras.Input((4,), dtype="int32")]
    query, value = embed(inputs[0]), embed(inputs[1])
    key, plain = L.Dense(4)(value), query * 2
    scored = L.Attention(True, "concat")([query, value, key], return_attention_scores=True)
    outputs = [
        L.Attention()([plain, value * 1]),
        L.Attention(use_scale=True)([query, value, key], use_causal_mask=True),
        L.Attention(score_mode="concat")([plain, value]),
        L.Attention()([plain, plain], mask=[inputs[0] > 4, inputs[1] > 0]),
        L.AdditiveAttention()([query, value]),
        L.AdditiveAttention(use_scale=False)([plain, value, key], use_causal_mask=True),
        scored[0],
        scored[1] * 1,
        MHA(2, 2)(embed(inputs[0]), embed(inputs[1]), use_causal_mask=True),
        MHA(2, 2)(plain, plain, plain, key_mask=inputs[1] > 0),
    ]
    check(client, inputs, outputs, [padded_ids(8, 4), padded_ids(8, 4, seed=1)])


@pytest.mark.usefixtures("quick_initializers")
def test_a_transformer_encoder(client):
    ids = keras.Input((5,), dtype="int32")
    x = L.Dense(8)(embed(ids))
    for _ in range(2):
        x = L.LayerNormalization()(L.Add()([x, MHA(2, 4)(x, x)]))
        x = L.LayerNormalization()(L.Add()([x, L.Dense(8)(L.Dense(12, "gelu")(x))]))
    model = keras.Model(ids, [L.Dense(2)(L.GlobalAveragePooling1D()(x)), L.Dense(1)(x)])
    unsettle(model)
    model.compile(keras.optimizers.SGD(0.02, momentum=0.5), "mse")
    assert_parity(client, model, padded_ids(14, 5))


@pytest.mark.parametrize("kind", ["heads", "plain"])
def test_dropout_drops_its_share_of_the_scores_in_training_only(client, kind):
    """Every score is 1/200 and every value 1, so an output is the share of its scores that stay."""
    inputs = keras.Input((200, 1))
    if kind == "heads":
        y = MHA(1, 1, dropout=0.3, kernel_initializer="ones", trainable=False)(inputs, inputs)
    else:
        y = L.Attention(dropout=0.3)([inputs, inputs])
    model = keras.Model(inputs, L.Dense(1, kernel_initializer="ones")(y))
    model.compile(keras.optimizers.SGD(0.0), "mse")
    ones = np.ones((16, 200, 1), "float32")
    _, history, _ = fit_on_server(client, model, ones, ones, validation_data=(ones, ones), seed=1)
    assert history["loss"][0] == pytest.approx(0.3 / 0.7 / 200, rel=0.1)
    assert history["val_loss"][0] < 1e-10


def test_kernels_start_at_the_scale_that_keras_gives_their_axes(client):
    x = {"class_name": "__keras_tensor__", "config": {"keras_history": ["x", 0, 0]}}
    attention = layer("MultiHeadAttention", [{"args": [x, x]}], name="y", num_heads=8, key_dim=20)
    model = functional([layer("InputLayer", name="x", shape=[2, 40]), attention], "x", "y")
    zeros = np.zeros((1, 2, 40))
    returned = fit_on_server(client, model, zeros, zeros, optimizer="sgd", loss="mse", seed=1)[2]
    for kernel in returned.get_weights()[::2]:
        assert np.abs(kernel).max() == pytest.approx(np.sqrt(6 / (40 + 8 * 20)), rel=0.01)
