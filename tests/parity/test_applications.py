"""keras.applications: the smallest member of each family, at its smallest input."""

import keras
import numpy as np
import pytest
from keras import applications as A
from keras import layers as L
from keras import ops
from keras.src.applications.convnext import LayerScale
from keras.src.applications.inception_resnet_v2 import CustomScaleLayer

import parity
from parity import (
    assert_close,
    assert_same_predictions,
    assert_same_steps,
    fit_on_server,
    layer,
    normal,
    sequential,
    unsettle,
)

pytestmark = pytest.mark.usefixtures("quick_initializers")

ROWS = 8
FAMILIES = {
    "ConvNeXtTiny": (32, {}),
    "DenseNet121": (32, {}),
    "EfficientNetB0": (32, {}),
    "EfficientNetV2B0": (32, {}),
    "InceptionResNetV2": (75, {}),
    "InceptionV3": (75, {}),
    "MobileNet": (32, {"alpha": 0.25}),
    "MobileNetV2": (32, {"alpha": 0.35}),
    "MobileNetV3Small": (32, {}),
    "NASNetMobile": (32, {}),
    "ResNet50": (32, {}),
    "ResNet50V2": (32, {}),
    "VGG16": (32, {}),
    "Xception": (71, {}),
}
WITH_GRADIENTS = {"EfficientNetB0", "MobileNetV2", "ResNet50"}


def condition(model):
    """Makes a model with random weights fit for a comparison.

    A deep stack of centred ReLUs is chaotic, so that rounding alone would fail it. With their
    inputs shifted up, few are off and few lie at the kink. The moving statistics become those of
    the last batch, without which the signal would vanish in inference.
    """
    for i, part in enumerate(model.layers):
        if isinstance(part, L.Dropout):
            part.rate = 0.0
        elif isinstance(part, LayerScale):
            part.gamma.assign(0.3 + 0.1 * normal(part.projection_dim, seed=i))
        elif isinstance(part, L.BatchNormalization):
            part.momentum = 0.0
            part.beta.assign(2.5 + 0.1 * normal(*part.beta.shape, seed=i))
    unsettle(model)


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", FAMILIES)
def test_family(client, monkeypatch, name):
    monkeypatch.setattr(parity, "OTHER_CLIENTS", {})  # They are too large for the simulator.
    size, options = FAMILIES[name]
    shape = (size, size, 3)
    model = getattr(A, name)(
        weights=None, input_shape=shape, classes=10, classifier_activation=None, **options
    )
    condition(model)
    tint = 3 if name == "Xception" else 1  # Its last pooling averages most of the noise away.
    x, y = normal(ROWS, *shape) + tint * normal(ROWS, 1, 1, 3), normal(ROWS, 10)
    if any(isinstance(part, L.Rescaling) for part in model.layers) or name == "ConvNeXtTiny":
        x = 128 + 50 * x

    model.compile(keras.optimizers.SGD(1e-6), "mse")
    _, history, trained = fit_on_server(client, model, x, y, epochs=2, shuffle=False)
    assert history["loss"][1] < history["loss"][0]
    expected = trained.predict_on_batch(x)
    assert expected.std(axis=0).mean() > 0.02 * np.abs(expected).mean() > 0, "the input matters"
    assert_close(client.predict(trained, x, verbose=0), expected, "prediction")
    if name in WITH_GRADIENTS:
        assert_same_steps(client, trained, x, y, batch_size=ROWS)


def test_private_layers_and_preprocessing(client):
    images = keras.Input((2, 2, 3), dtype="uint8")
    x = ops.cast(images, "float32")
    kinds = [A.resnet50, A.densenet, A.mobilenet_v2]
    caffe, torch, tf = (kind.preprocess_input(x) for kind in kinds)
    x = LayerScale(0.5, 3)(L.Dense(3)(caffe / 100))
    model = keras.Model(images, CustomScaleLayer(0.17)([x + tf, x * torch]))
    unsettle(model)
    pixels = np.random.default_rng(0).integers(0, 256, (8, 2, 2, 3), "uint8")
    assert_same_predictions(client, model, pixels)
    assert_same_steps(client, model, pixels)


def test_stochastic_depth_drops_whole_rows_in_training_only(client):
    """Keras cannot train it on JAX. A row's last element stays its greatest if none is dropped."""
    model = sequential(layer("LayerScale", init_values=2, projection_dim=4))
    model["config"]["layers"].append(layer("StochasticDepth", drop_path_rate=0.2))
    x = np.tile(np.float32([-4, -3, -2, -1]), (4000, 1))
    options = {"optimizer": layer("SGD", learning_rate=0.0), "loss": "mae", "seed": 1}
    metrics = ["categorical_accuracy"]
    history = fit_on_server(
        client, model, x, x, validation_data=(x, x), metrics=metrics, **options
    )[1]
    assert history["categorical_accuracy"][0] == pytest.approx(0.8, abs=0.025)
    assert history["loss"][0] == pytest.approx(2.5 * (0.2 + 0.8 * (2 / 0.8 - 1)), abs=0.04)
    assert history["val_loss"] == [2.5]
