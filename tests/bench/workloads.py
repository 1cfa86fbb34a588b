"""The work that every speed figure refers to. To add one, write a function and list it below.

Each function takes the keras module, so that listing the workloads loads no framework.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass
class Workload:
    model: Any
    x: NDArray[Any]
    y: NDArray[Any]
    batch_size: int
    loss: str = "sparse_categorical_crossentropy"
    sparse_adam: bool = False
    name: str = ""  # Its key in WORKLOADS, which trainers.py fills in.

    @property
    def steps(self) -> int:
        """In an epoch. Where steps are short, a multiple of the peers' 32 per execution."""
        return len(self.x) // self.batch_size

    def compile(self, **settings: Any) -> None:
        self.model.compile(optimizer="adam", loss=self.loss, metrics=["accuracy"], **settings)


def _images(rows: int, shape: tuple[int, ...], classes: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """Noise, since zeros can be faster to compute with than real data."""
    random = np.random.default_rng(0)
    return random.random((rows, *shape), np.float32), random.integers(0, classes, rows, np.int32)


def mlp(keras: Any) -> Workload:
    """A step so short that overhead decides."""
    layers = keras.layers
    hidden = [layers.Flatten(), layers.Dense(128, activation="relu")]
    model = keras.Sequential([keras.Input((28, 28)), *hidden, layers.Dense(10, "softmax")])
    return Workload(model, *_images(1024 * 32, (28, 28), 10), batch_size=32)


def convnet(keras: Any) -> Workload:
    """Two convolutions on 28x28 images."""
    layers = keras.layers
    stack = [keras.Input((28, 28, 1))]
    for filters in (32, 64):
        stack += [layers.Conv2D(filters, 3, activation="relu"), layers.MaxPooling2D()]
    stack += [layers.Flatten(), layers.Dropout(0.5), layers.Dense(10, "softmax")]
    return Workload(keras.Sequential(stack), *_images(64 * 128, (28, 28, 1), 10), batch_size=128)


def mobilenet(keras: Any) -> Workload:
    """One 224x224 image a step, through many small kernels."""
    shape, classes = (224, 224, 3), 120
    model = keras.applications.MobileNet(input_shape=shape, weights=None, classes=classes)
    x, labels = _images(32, shape, classes)
    one_hot = np.identity(classes, np.float32)[labels]
    return Workload(model, x, one_hot, batch_size=1, loss="categorical_crossentropy")


def _text(keras: Any, recurrent: Any) -> Workload:
    """Sentiment classification at the sizes of Keras's IMDB example."""
    layers, rows, length, words = keras.layers, 32 * 32, 80, 20_000
    stack = [layers.Embedding(words, 128), recurrent(128), layers.Dense(1, "sigmoid")]
    model = keras.Sequential([keras.Input((length,), dtype="int32"), *stack])
    random = np.random.default_rng(0)
    x, y = random.integers(0, words, (rows, length), np.int32), random.integers(0, 2, (rows, 1))
    return Workload(model, x, y.astype(np.float32), batch_size=32, loss="binary_crossentropy")


def embedding(keras: Any, sparse_adam: bool = False) -> Workload:
    """A table of a million rows, of which a step uses 0.5%."""
    layers, rows, length, words = keras.layers, 16 * 256, 20, 1_000_000
    stack = [keras.Input((length,), dtype="int32"), layers.Embedding(words, 64)]
    stack += [layers.GlobalAveragePooling1D(), layers.Dense(64, "relu"), layers.Dense(1, "sigmoid")]
    random = np.random.default_rng(0)
    x, y = random.integers(0, words, (rows, length), np.int32), random.integers(0, 2, (rows, 1))
    model = keras.Sequential(stack)
    return Workload(model, x, y.astype(np.float32), 256, "binary_crossentropy", sparse_adam)


def transfer(keras: Any) -> Workload:
    """A new head on a frozen ResNet50, which every step computes again."""
    layers, shape = keras.layers, (224, 224, 3)
    backbone = keras.applications.ResNet50(weights=None, include_top=False, pooling="avg")
    backbone.trainable = False
    head = [layers.Dense(512, "relu"), layers.Dense(10, "softmax")]
    model = keras.Sequential([keras.Input(shape), backbone, *head])
    return Workload(model, *_images(2 * 32, shape, 10), batch_size=32)


def transformer(keras: Any) -> Workload:
    """Two encoder blocks of width 64 with 4 heads, on 64 tokens."""
    layers, rows, length, words, width = keras.layers, 32 * 32, 64, 8000, 64
    inputs = [keras.Input((length,), dtype="int32") for _ in ("tokens", "positions")]
    x = layers.Embedding(words, width)(inputs[0]) + layers.Embedding(length, width)(inputs[1])
    for _ in range(2):
        attended = layers.MultiHeadAttention(4, width // 4)(x, x)
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(attended))
        fed = layers.Dense(width)(layers.Dense(4 * width, "relu")(x))
        x = layers.LayerNormalization()(x + layers.Dropout(0.1)(fed))
    outputs = layers.Dense(4, "softmax")(layers.GlobalAveragePooling1D()(x))
    both = keras.Input((2, length), dtype="int32")
    model = keras.Model(both, keras.Model(inputs, outputs)([both[:, 0], both[:, 1]]))
    random = np.random.default_rng(0)
    tokens = random.integers(0, words, (rows, length), np.int32)
    pairs = np.stack(np.broadcast_arrays(tokens, np.arange(length, dtype=np.int32)), axis=1)
    return Workload(model, pairs, random.integers(0, 4, rows, np.int32), batch_size=32)


def resnet(keras: Any) -> Workload:
    """Three residual blocks on 32x32 images, which are flipped and shifted at random."""
    layers, shape = keras.layers, (32, 32, 3)

    def normalized(x: Any, filters: int, size: int, stride: int) -> Any:
        conv = layers.Conv2D(filters, size, stride, "same", use_bias=False)
        return layers.BatchNormalization()(conv(x))

    inputs = keras.Input(shape)
    x = layers.RandomTranslation(0.125, 0.125)(layers.RandomFlip("horizontal")(inputs))
    x = layers.ReLU()(normalized(x, 16, 3, 1))
    for filters, stride in ((16, 1), (32, 2), (64, 2)):
        y = normalized(layers.ReLU()(normalized(x, filters, 3, stride)), filters, 3, 1)
        x = layers.ReLU()(y + (x if stride == 1 else normalized(x, filters, 1, stride)))
    outputs = layers.Dense(10, "softmax")(layers.GlobalAveragePooling2D()(x))
    return Workload(keras.Model(inputs, outputs), *_images(32 * 64, shape, 10), batch_size=64)


WORKLOADS: dict[str, Callable[[Any], Workload]] = {
    "mlp": mlp,
    "convnet": convnet,
    "mobilenet": mobilenet,
    "lstm": lambda keras: _text(keras, keras.layers.LSTM),
    "gru": lambda keras: _text(keras, keras.layers.GRU),
    "embedding": embedding,
    "sparse-embedding": lambda keras: embedding(keras, sparse_adam=True),
    "transfer": transfer,
    "transformer": transformer,
    "resnet": resnet,
}
