"""The image layers' draws have streams of their own, so they are held to Keras's distributions."""

import jax
import keras
import numpy as np
import pytest
from keras import layers as L

from parity import assert_close

COUNT = 1500
IMAGE = np.random.default_rng(0).integers(0, 256, (6, 7, 3), np.uint8)
# It sums up an image in a few numbers, of which each depends on all the draws.
PROBES = np.random.default_rng(1).normal(size=(IMAGE.size, 3))


def assert_same_distribution(ours, theirs, what):
    """Kolmogorov and Smirnov's test, which equal distributions fail once in 100,000 times."""
    ours, theirs = np.sort(ours), np.sort(theirs)
    noise = 1e-4 * np.abs(theirs).max()  # Rounding must not part equal outcomes.
    for first, second in ((ours, theirs), (theirs, ours)):
        ahead = np.arange(1, len(first) + 1) / len(first)
        behind = np.searchsorted(second, first + noise, "right") / len(second)
        assert (ahead - behind).max() < 2.5 * np.sqrt(1 / len(ours) + 1 / len(theirs)), what


def assert_same_images(ours, theirs, what):
    ours, theirs = (np.reshape(each, (len(each), -1)) @ PROBES for each in (ours, theirs))
    for i in range(PROBES.shape[1]):
        assert_same_distribution(ours[:, i], theirs[:, i], what)


LAYERS = {
    "flip": L.RandomFlip,
    "rotation": lambda: L.RandomRotation(0.2),
    "zoom": lambda: L.RandomZoom(0.4),
    "zoom both ways": lambda: L.RandomZoom((0.1, 0.5), 0.3),
    "translation": lambda: L.RandomTranslation(0.3, (0, 0.2)),
    "shear": lambda: L.RandomShear((0.1, 0.4), 0.2),
    "brightness": lambda: L.RandomBrightness(0.4),
    "contrast": lambda: L.RandomContrast(0.5),
    "contrast both ways": lambda: L.RandomContrast((0.2, 0.6)),
    "saturation": lambda: L.RandomSaturation(0.7),
    "hue": lambda: L.RandomHue(0.6),
    "jitter": lambda: L.RandomColorJitter((0, 255), 0.2, 0.4, (0.3, 0.6), 0.2),
    "degeneration": lambda: L.RandomColorDegeneration(0.8),
    "grayscale": lambda: L.RandomGrayscale(0.3),
    "invert": lambda: L.RandomInvert(0.6),
    "posterization": lambda: L.RandomPosterization(5),
    "solarization": lambda: L.Solarization(0.3, 0.9),
    "sharpness": lambda: L.RandomSharpness(0.9),
    "blur": lambda: L.RandomGaussianBlur(0.8, sigma=(0.7, 0.7)),
    "erasing": L.RandomErasing,
}


QUICK = ["flip", "jitter", "solarization", "erasing"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.full) for name in LAYERS]
)
def test_the_images_have_the_distribution_of_keras(client, name):
    keras.utils.set_random_seed(0)
    layer, x = LAYERS[name](), np.tile(IMAGE, (COUNT, 1, 1, 1))
    theirs = layer(x.astype("float32"), training=True)
    assert_same_images(client.augment([layer], x, seed=1, batch_size=512), theirs, name)


@pytest.mark.full
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "make",
    [
        lambda: L.RandomGaussianBlur((1.0, 1.0), (3, 5), (0.2, 1.0)),
        lambda: L.RandAugment(num_ops=2, factor=0.5),
    ],
)
def test_what_keras_draws_once_for_a_batch_is_drawn_for_each_image(client, make):
    keras.utils.set_random_seed(0)
    layer = make()
    if isinstance(layer, L.RandAugment):  # Its 256 bins take long to compile, for each channel.
        equalize = jax.jit(layer.equalization.transform_images)
        layer.equalization.transform_images = equalize
    theirs = [layer(IMAGE[None].astype("float32"), training=True)[0] for _ in range(300)]
    ours = client.augment([layer], np.tile(IMAGE, (COUNT, 1, 1, 1)), seed=1, batch_size=512)
    assert_same_images(ours, np.array(theirs), layer.name)


def test_rand_augment_gives_each_image_one_of_its_eleven_layers(client):
    layer = L.RandAugment(num_ops=1, factor=(0.2, 0.2), interpolation="nearest")
    ours = client.augment([layer], np.tile(IMAGE, (COUNT, 1, 1, 1)), seed=1, batch_size=512)
    assert layer.random_contrast.factor == (0.2, 0.2)  # From 0.8 to 1.2, so it is still free.
    unexplained = np.ones(COUNT, bool)
    for name in set(layer._AUGMENT_LAYERS) - {"random_contrast"}:
        part = getattr(layer, name)
        outcomes = np.unique(client.augment([part], np.tile(IMAGE, (16, 1, 1, 1)), seed=1), axis=0)
        matches = (np.abs(ours[:, None] - outcomes).max((2, 3, 4)) < 1e-2).any(1)
        assert matches.mean() == pytest.approx(1 / 11, abs=0.03), name
        unexplained &= ~matches
    assert unexplained.mean() == pytest.approx(1 / 11, abs=0.03)


@pytest.mark.full
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype int64")
@pytest.mark.parametrize(
    "make", [lambda: L.MixUp(0.2), lambda: L.MixUp(3.0), lambda: L.CutMix((0.7, 0.7))]
)
def test_mixed_images_and_labels(client, make):
    keras.utils.set_random_seed(0)
    layer, count = make(), 600
    x = np.arange(count, dtype="float32")[:, None, None, None] * np.ones((1, 6, 7, 3), "float32")
    options = {"seed": 1, "batch_size": 1024, "class_count": count}  # The batch is padded.
    images, labels = client.augment([layer], x, np.arange(count), **options)
    theirs = layer({"images": x, "labels": np.eye(count, dtype="float32")}, training=True)

    assert_same_distribution(labels.diagonal(), np.diagonal(theirs["labels"]), "shares")
    assert_same_images(images - x, theirs["images"] - x, "images")
    assert_close(labels.sum(1), np.ones(count))
    partners = (labels - np.diag(labels.diagonal())).argmax(1)
    mixed = labels.diagonal() < 0.999
    assert len(set(partners[mixed])) == mixed.sum()
    if isinstance(layer, L.MixUp):
        assert_close(images[:, 0, 0, 0], labels @ np.arange(count))
    else:
        assert np.all((images == x) | (images == partners[:, None, None, None]))
