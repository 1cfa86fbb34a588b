"""Checks folders and tf.data against Keras on TensorFlow, which only the benchmarks install.

Run it with `./run bench tf-data`.
"""

from __future__ import annotations

import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import fitd
from harness import Server

OPTIONS: list[dict[str, Any]] = [
    {},
    {"interpolation": "nearest"},
    {"crop_to_aspect_ratio": True},
    {"pad_to_aspect_ratio": True},
    {"color_mode": "rgba"},
    {"color_mode": "grayscale"},
]


def check_folder(client: fitd.Client, root: Path) -> None:
    random = np.random.default_rng(0)
    for i, folder in enumerate(["a", "a/m", "a b", "B"] * 10):
        pixels = random.integers(0, 256, (*random.integers(12, 90, 2), 3), dtype="uint8")
        (root / folder).mkdir(parents=True, exist_ok=True)
        (root / folder / f"{i}.png").write_bytes(tf.io.encode_png(pixels).numpy())
    for options in OPTIONS:
        theirs = keras.utils.image_dataset_from_directory(
            root, image_size=(33, 24), batch_size=99, shuffle=False, verbose=False, **options
        )
        ours = client.upload(root, image_size=(33, 24), **options)
        (x, y), (expected_x, expected_y) = ours.head(99), next(theirs.as_numpy_iterator())
        assert ours.class_names == theirs.class_names
        np.testing.assert_array_equal(y, expected_y)
        # fitd rounds to uint8. Before that, libpng truncates the luma that fitd rounds.
        slack = 0.501 + (options.get("color_mode") == "grayscale")
        np.testing.assert_allclose(x, expected_x, rtol=0, atol=slack)
        print(f"A folder with {options}: pixels differ by {abs(x - expected_x).max():.3f} at most")


def check_batches(client: fitd.Client) -> None:
    x = np.random.default_rng(0).normal(size=(24, 3)).astype("float32")
    rows = tf.data.Dataset.from_tensor_slices(({"x": x}, x.sum(axis=1)))
    endless = rows.repeat().batch(5)
    for name, data, options in [
        ("finite", rows.batch(5), {"validation_data": rows.batch(7)}),
        (
            "endless",
            endless,
            {"steps_per_epoch": 3, "validation_data": endless, "validation_steps": 2},
        ),
    ]:
        histories = []
        for fit in (client.fit, keras.Model.fit):
            given = keras.Input((3,), name="x")
            model = keras.Model(
                {"x": given}, keras.layers.Dense(1, kernel_initializer="zeros")(given)
            )
            model.compile("sgd", "mse")
            histories.append(fit(model, data, epochs=3, verbose=0, **options).history)
        np.testing.assert_allclose(histories[0]["loss"], histories[1]["loss"], rtol=1e-4)
        np.testing.assert_allclose(histories[0]["val_loss"], histories[1]["val_loss"], rtol=1e-4)
        print(f"A tf.data dataset that is {name} trains as in Keras")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, Server(Path(directory)) as server:
        check_folder(server.client, Path(directory, "photos"))
        check_batches(server.client)
