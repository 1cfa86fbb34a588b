"""Times the augmentation of 24 images of 224 x 224 x 3, from uint8 to float32, beside its peers.

Both sides pass over the same four batches again and again. The engine's time is that of a fit's
whole step, with a model that reads one pixel of each image.
The chain is flip, rotation, zoom, contrast and brightness.
"""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import cv2
import jax
import keras
import numpy as np
from numpy.typing import NDArray

import fitd
from support import figure, fresh_server, parser_for, print_table, ratio, with_spread

BATCH_SIZE, STEPS, EPOCHS = 24, 4, 12
Images = NDArray[Any]
Work = Callable[[Any], object]
L = keras.layers


def make_images(side: int) -> Images:
    """Smooth shapes under a little noise, since neighbours are alike in photographs too."""
    random = np.random.default_rng(0)
    coarse = random.uniform(30, 220, (STEPS * BATCH_SIZE, 8, 8, 3)).astype("float32")
    smooth = np.stack([cv2.resize(image, (side, side)) for image in coarse])
    return np.asarray((smooth + random.normal(0, 4, smooth.shape)).clip(0, 255), np.uint8)


def batch_ms(work: Work, batches: Sequence[Any], passes: int = EPOCHS) -> float:
    """By the median pass, without the first, as for the engine's epochs."""
    spans = []
    for _ in range(passes):
        began = time.perf_counter()
        for batch in batches:
            work(batch)
        spans.append(time.perf_counter() - began)
    return 1e3 * statistics.median(spans[1:]) / len(batches)


def jitted(layer: Any) -> Work:
    def apply(x: Any, seed: Any) -> Any:
        x = x.astype("float32")
        return layer.transform_images(x, layer.get_random_transformation(x, seed=seed))

    compiled, seed = jax.jit(apply), jax.random.PRNGKey(0)
    return lambda x: compiled(x, seed).block_until_ready()


def opencv_equalization(images: Images, out: Images) -> None:
    for image, result in zip(images, out, strict=True):
        result[...] = cv2.merge([cv2.equalizeHist(plane) for plane in cv2.split(image)])


def opencv_chain(images: Images, out: Images) -> None:
    """One warp and one table for each image."""
    random, side = np.random.default_rng(0), images.shape[1]
    levels = np.arange(256, dtype="float32")[:, None, None]
    for image, result in zip(images, out, strict=True):
        turn, zoom, contrast, brightness = random.uniform(-1, 1, 4).tolist()
        matrix = cv2.getRotationMatrix2D(((side - 1) / 2,) * 2, 36 * turn, 1 + 0.2 * zoom)
        if random.random() < 0.5:
            matrix = matrix @ np.array([[-1, 0, side - 1], [0, 1, 0], [0, 0, 1]])
        warped = cv2.warpAffine(image, matrix, (side, side), borderMode=cv2.BORDER_REFLECT)
        mean = np.array(cv2.mean(warped)[:3], "float32")
        table = ((levels - mean) * (1.1 + 0.1 * contrast) + mean).clip(0, 255)
        cv2.LUT(warped, (table + 51 * brightness).clip(0, 255), dst=result)


def engine_ms(client: fitd.Client, data: fitd.Dataset, side: int, **options: Any) -> float:
    one_pixel = L.Cropping2D(((0, side - 1), (0, side - 1)))
    layers = [one_pixel, L.Flatten(), L.Dense(1)]
    configs = [keras.saving.serialize_keras_object(layer) for layer in layers]
    model = {"class_name": "Sequential", "config": {"layers": configs}}
    options |= {"optimizer": keras.optimizers.SGD(0.0), "loss": "mae", "steps_per_execution": STEPS}
    job = client.submit(model, data, None, BATCH_SIZE, EPOCHS, verbose=0, **options)
    job.wait()
    seconds = [event.seconds or 0.0 for event in job.events() if event.kind == "epoch"]
    return float(1e3 * statistics.median(seconds[1:]) / STEPS)


def main() -> None:
    parser = parser_for("augment", __doc__, rounds=5)
    parser.add_argument("--side", type=int, default=224, help="the images' height and width")
    arguments = parser.parse_args()
    images = make_images(arguments.side)
    batches = np.split(images, STEPS)
    out = np.empty(batches[0].shape, "float32")
    held = {"OpenCV": batches, "Keras on JAX": jax.device_put(batches)}
    solarization = L.Solarization(0.1, 0.8)
    chain = [L.RandomFlip("horizontal"), L.RandomRotation(0.1), L.RandomZoom(0.2)]
    chain += [L.RandomContrast(0.2), L.RandomBrightness(0.2)]
    equalizing, chained = (partial(f, out=out) for f in (opencv_equalization, opencv_chain))
    cases: list[tuple[str, list[Any], bool, str, Work, str]] = [
        ("Solarization", [solarization], False, "Keras on JAX", jitted(solarization), "3×"),
        ("Equalization", [L.Equalization()], False, "OpenCV", equalizing, "1.5×"),
        ("The chain, with `compose_geometry`", chain, True, "OpenCV", chained, "2×"),
        ("The chain", chain, False, "OpenCV", chained, ""),
    ]
    rows = []
    with fresh_server() as server:
        client = server.client
        data = client.upload(images, np.zeros(len(images)))
        for name, layers, compose, peer, work, target in cases:
            ours, theirs = [], []
            for _ in range(arguments.rounds):
                options = {"augment": layers, "compose_geometry": compose}
                ours.append(engine_ms(client, data, arguments.side, **options))
                theirs.append(batch_ms(work, held[peer]))
            call = batch_ms(partial(client.augment, layers, compose_geometry=compose), batches, 3)
            times = with_spread(ours), peer, with_spread(theirs)
            rows.append([name, *times, ratio(theirs, ours), target, figure(call)])
    print_table(
        "Milliseconds for a batch",
        ["Layers", "In the engine", "Peer", "Its time", "Speed-up", "Target", "The Augment call"],
        rows,
    )


if __name__ == "__main__":
    main()
