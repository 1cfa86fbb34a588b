"""Every layer and option against Keras. A new one is a line in a list of CASES, or a new list."""

import keras
import numpy as np
import pytest
from keras import constraints, initializers, regularizers
from keras import layers as L

from parity import assert_parity, fit_on_server, layer, normal, sequential, side_by_side

FIRST = {"data_format": "channels_first"}

ACTIVATIONS = """elu exponential gelu hard_sigmoid hard_silu hard_swish leaky_relu linear
    log_softmax mish relu relu6 selu sigmoid silu softmax softplus softsign swish tanh"""

# A case is the shape of a row, and branches: each a layer, or a list of layers in turn.
CASES = {
    "dense": lambda: [
        (3, 5),
        L.Dense(4),
        L.Dense(1, use_bias=False, activation=None),
        [L.Flatten(), L.Dense(3, activation="relu"), L.Dense(2)],
        L.Dense(3, activation=L.LeakyReLU(0.1)),
        L.Dense(2, trainable=False, kernel_regularizer="l2"),
        L.Dense(2, kernel_regularizer=regularizers.L1(0.1), bias_regularizer="l2"),
        L.Dense(2, kernel_regularizer=regularizers.L1L2(0.1, 0.2), activity_regularizer="l2"),
        L.Dense(3, kernel_constraint=constraints.MaxNorm(0.8), bias_constraint="non_neg"),
        L.Dense(3, kernel_constraint=constraints.MaxNorm(1, axis=[0, 1])),
    ],
    "activation functions": lambda: [
        (6,),
        *(
            [L.Rescaling(0.5 if name == "exponential" else 3), L.Activation(name, name=name)]
            for name in ACTIVATIONS.split()
        ),
    ],
    "activation layers": lambda: [
        (3, 4),
        L.ReLU(),
        L.ReLU(max_value=0.7),
        L.ReLU(max_value=0),
        L.ReLU(negative_slope=0.2),
        L.ReLU(threshold=0.3),
        L.ReLU(max_value=1, negative_slope=0.2, threshold=0.3),
        L.LeakyReLU(),
        L.Softmax(),
        L.Softmax(axis=1),
        L.Softmax(axis=[1, 2]),
    ],
    "convolution 1D": lambda: [
        (9, 4),
        L.Conv1D(3, 3, strides=2, padding="same"),
        L.Conv1D(3, 3, dilation_rate=2, padding="causal"),
        L.Conv1D(2, 2, **FIRST),
        L.DepthwiseConv1D(3, depth_multiplier=2),
    ],
    "convolution 2D": lambda: [
        (7, 8, 4),
        L.Conv2D(5, 3, activation="relu"),
        L.Conv2D(3, (2, 3), strides=2, padding="same", use_bias=False),
        L.Conv2D(2, 3, dilation_rate=(2, 1), padding="same"),
        L.Conv2D(6, 1, strides=(3, 2), groups=2),
        L.Conv2D(3, 2, activation="softmax", **FIRST),
        L.DepthwiseConv2D(3, strides=2, padding="same", activation="relu6"),
        L.DepthwiseConv2D((2, 3), depth_multiplier=3, dilation_rate=2, use_bias=False),
        L.DepthwiseConv2D(2, depthwise_regularizer="l2", **FIRST),
    ],
    "convolution and pooling 3D": lambda: [
        (4, 5, 4, 2),
        L.Conv3D(3, (2, 3, 1), strides=(1, 2, 1), padding="same"),
        L.MaxPooling3D(),
        L.AveragePooling3D(3, strides=2, padding="same"),
        L.GlobalMaxPooling3D(),
        L.GlobalAveragePooling3D(**FIRST),
        L.ZeroPadding3D((1, 0, 2)),
    ],
    "pooling 1D": lambda: [
        (7, 3),
        L.MaxPooling1D(3, strides=2, padding="same"),
        L.AveragePooling1D(2),
        L.GlobalMaxPooling1D(keepdims=True),
        L.GlobalAveragePooling1D(),
    ],
    "pooling 2D": lambda: [
        (7, 6, 3),
        L.MaxPooling2D(),
        L.MaxPooling2D((3, 2), strides=(2, 1), padding="same"),
        L.MaxPooling2D(2, **FIRST),
        L.AveragePooling2D(2, strides=3),
        L.AveragePooling2D((2, 3), strides=2, padding="same"),
        L.GlobalMaxPooling2D(**FIRST),
        L.GlobalAveragePooling2D(),
        L.GlobalAveragePooling2D(keepdims=True, **FIRST),
    ],
    "batch normalization": lambda: [
        (3, 4, 5),
        L.BatchNormalization(),
        L.BatchNormalization(axis=1, momentum=0.5, epsilon=0.1),
        L.BatchNormalization(center=False, gamma_regularizer="l2"),
        L.BatchNormalization(scale=False),
        L.BatchNormalization(trainable=False),
        [L.Conv2D(4, 1, use_bias=False), L.BatchNormalization(momentum=0.8), L.ReLU(1.5)],
        [L.Flatten(), L.BatchNormalization(center=False, scale=False, epsilon=0.5)],
    ],
    "reshaping and rescaling": lambda: [
        (2, 4, 3),
        L.Flatten(),
        L.Flatten(**FIRST),
        L.Reshape((-1, 2, 3)),
        L.ZeroPadding2D(),
        L.ZeroPadding2D((1, 2)),
        L.ZeroPadding2D(((0, 1), (2, 0)), **FIRST),
        [L.Reshape((8, 3)), L.ZeroPadding1D((1, 2))],
        L.Rescaling(0.5, offset=-1),
        L.Rescaling([1, 0.5, 2], offset=np.array([0.1, 0.2, 0.3])),
        L.Dropout(0),
    ],
}


@pytest.mark.parametrize("name", CASES)
def test_layers_train_as_in_keras(client, name):
    keras.utils.set_random_seed(1)
    shape, *branches = CASES[name]()
    model = side_by_side(shape, branches)
    model.compile(keras.optimizers.SGD(0.02), "mse")
    assert_parity(client, model)


INITIALIZERS = [
    *("zeros", "ones", "random_uniform", "random_normal", "truncated_normal", "variance_scaling"),
    *("glorot_uniform", "glorot_normal", "he_uniform", "he_normal"),
    *("lecun_uniform", "lecun_normal"),
    initializers.Constant(0.25),
    initializers.RandomUniform(1, 3),
    initializers.RandomNormal(-1, 0.5),
    initializers.TruncatedNormal(1, 2),
    initializers.VarianceScaling(3, "fan_out", "untruncated_normal"),
    initializers.VarianceScaling(2, "fan_avg", "uniform"),
]


def first_weights(client, layers, shape, seed=1):
    """The weights that the server starts a model with."""
    frozen = [{**entry, "config": {**entry["config"], "trainable": False}} for entry in layers]
    model = sequential(*frozen, layer("Flatten"), layer("Dense", units=1))
    x, y = np.zeros((1, *shape)), np.zeros(1)
    options = {"optimizer": "sgd", "loss": "mse", "seed": seed}
    return fit_on_server(client, model, x, y, **options)[2].get_weights()[:-2]


def test_initializers_draw_from_the_distributions_of_keras(client):
    configs = [i if isinstance(i, str) else initializers.serialize(i) for i in INITIALIZERS]
    options = {"kernel_size": 3, "padding": "same", "use_bias": False}
    layers = [
        layer("Conv1D", filters=[200, 50][i % 2], kernel_initializer=config, **options)
        for i, config in enumerate(configs)
    ]
    for initializer, ours in zip(INITIALIZERS, first_weights(client, layers, (1, 50)), strict=True):
        theirs = np.asarray(initializers.get(initializer)(ours.shape))
        levels = [0.01, 0.1, 0.3, 0.5, 0.7, 0.9, 0.99]
        error = np.abs(np.quantile(ours, levels) - np.quantile(theirs, levels))
        # The outer quantiles of 30,000 normal draws have a standard error of 0.022 deviations.
        assert error.max() <= 0.12 * theirs.std(), initializer


def test_orthogonal_and_identity_initializers(client):
    kinds = [(9, "Orthogonal"), (4, "Orthogonal"), (6, "Identity")]
    layers = [layer("Dense", units=n, kernel_initializer=layer(kind, gain=2)) for n, kind in kinds]
    wide, _, tall, _, identity, _ = first_weights(client, layers, (5,))
    np.testing.assert_allclose(wide @ wide.T, 4 * np.eye(5), atol=1e-5)
    np.testing.assert_allclose(tall.T @ tall, 4 * np.eye(4), atol=1e-5)
    np.testing.assert_array_equal(identity, 2 * np.eye(4, 6))


def test_only_an_initializer_with_a_seed_ignores_that_of_the_job(client):
    layers = [
        layer("Dense", units=4, use_bias=False, kernel_initializer=layer("HeNormal", seed=seed))
        for seed in (5, None)
    ]
    one, two = (first_weights(client, layers, (4,), seed) for seed in (1, 2))
    np.testing.assert_array_equal(one[0], two[0])
    assert not np.array_equal(one[1], two[1])


def dropout_factors(client, dropout, shape):
    """What one step multiplies each element of a row by, as the kernel's gradient shows it."""
    inputs = keras.Input(shape)
    head = L.Dense(1, use_bias=False, kernel_initializer="zeros")
    model = keras.Model(inputs, head(L.Flatten()(dropout(inputs))))
    model.compile(keras.optimizers.SGD(1.0), "mae")
    trained = fit_on_server(client, model, np.ones((1, *shape)), np.ones(1), seed=3)[2]
    return trained.get_weights()[0].reshape(shape)


def test_dropout_drops_its_share_although_its_node_says_not_training(client):
    factors = dropout_factors(client, L.Dropout(0.3), (200, 100))
    assert np.all((factors == 0) | np.isclose(factors, 1 / 0.7))
    dropped = factors == 0
    assert dropped.mean() == pytest.approx(0.3, abs=0.015)
    assert (dropped[:, 1:] & dropped[:, :-1]).mean() == pytest.approx(0.09, abs=0.01)


def test_dropout_shares_draws_along_its_noise_shape(client):
    factors = dropout_factors(client, L.Dropout(0.5, noise_shape=(None, 1, 100), seed=4), (5, 100))
    assert np.all(factors == factors[0])
    assert set(factors[0]) == {0, 2}


def test_dropout_is_off_outside_training(client):
    x = normal(5, 8)
    predicted = client.predict(sequential(layer("Dropout", rate=0.5)), x, verbose=0)
    np.testing.assert_array_equal(predicted, x)
