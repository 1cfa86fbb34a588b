"""The Augment call and a fit's `augment`. tests/parity compares the layers with Keras's."""

import json
import subprocess

import numpy as np
import pytest
from PIL import Image

import fitd
from harness import BIN
from samples import encoded, folder
from wire import Code, layer, sequential

IMAGES = np.random.default_rng(0).integers(0, 256, (20, 8, 10, 3), np.uint8)
LABELS = np.arange(20) % 4
CHAIN = ["RandomFlip", layer("RandomRotation", factor=0.2), layer("RandomContrast", factor=0.3)]
EVERYTHING = [*CHAIN, "RandAugment", "RandomErasing", "RandomGaussianBlur", "Equalization"]
MODEL = sequential([6, 6, 3], layer("Flatten"), layer("Dense", units=1))
TRAINING = {"optimizer": "adam", "loss": "mse", "verbose": 0, "threads": 1}


def refusal(call, *arguments, **options):
    with pytest.raises(fitd.Error) as caught:
        call(*arguments, **options)
    assert caught.value.code == Code.INVALID_ARGUMENT
    return caught.value.message


def photos(path):
    files = {f"{'ab'[i % 2]}/{i}.png": encoded(Image.fromarray(IMAGES[i]), "PNG") for i in range(6)}
    return folder(path, files)


def test_each_image_gets_its_own_crop(client):
    ramp = np.tile(np.arange(16, dtype="float32").reshape(4, 4, 1), (16, 1, 1, 1))
    crops = client.augment([layer("RandomCrop", height=2, width=2)], ramp, seed=1)[..., 0]
    assert len(np.unique(crops, axis=0)) > 4
    assert np.all(crops - crops[:, :1, :1] == [[0, 1], [4, 5]])


def test_the_seed_and_the_row_decide_a_draw_and_the_batch_does_not(client):
    first = client.augment(EVERYTHING, IMAGES, seed=1)
    assert np.array_equal(client.augment(EVERYTHING, IMAGES, seed=1), first)
    np.testing.assert_allclose(
        client.augment(CHAIN, IMAGES, seed=1, batch_size=3)[:5],
        client.augment(CHAIN, IMAGES[:5], seed=1),
        atol=1e-3,
    )
    for other in (client.augment(EVERYTHING, IMAGES, seed=2), client.augment(EVERYTHING, IMAGES)):
        assert (other != first).any((1, 2, 3)).all()
    assert not np.array_equal(client.augment(CHAIN, IMAGES), client.augment(CHAIN, IMAGES))


def test_fifty_calls_compile_once_and_so_does_a_bucket(start_server):
    client = start_server().client
    for seed in range(50):
        client.augment(CHAIN, IMAGES[:16], seed=seed)
    assert client.status().compiles == 1
    for count in range(9, 16):
        assert len(client.augment(CHAIN, IMAGES[:count])) == count
    assert client.status().compiles == 1
    for image in IMAGES:
        assert client.augment(CHAIN, image).shape == image.shape
    assert client.status().compiles == 2
    for count in range(9, 17):
        client.augment(["MixUp"], IMAGES[:count], LABELS[:count], class_count=4)
    assert client.status().compiles == 3


def test_every_dtype_gives_the_same_images(client):
    expected = client.augment(CHAIN, IMAGES, seed=1)
    for dtype in ("int16", "int64", "float16", "float32", "float64"):
        np.testing.assert_allclose(
            client.augment(CHAIN, IMAGES.astype(dtype), seed=1), expected, atol=1e-3
        )


def test_a_large_result_comes_whole_with_its_labels(client):
    x = np.random.default_rng(1).integers(0, 256, (5, 200, 300, 3), np.uint8)
    images, labels = client.augment([layer("RandomInvert", factor=[1, 1])], x, np.arange(5))
    assert np.array_equal(images, 255 - x)
    assert labels.tolist() == [0, 1, 2, 3, 4]


def test_a_folders_classes_are_mixed_as_one_hot_labels(client, tmp_path):
    data = client.upload(photos(tmp_path), image_size=(8, 10))
    assert client.augment("CutMix", data).shape == (6, 8, 10, 3)
    labels = client.augment("CutMix", data, return_labels=True, seed=1)[1]
    assert labels.shape == (6, 2)
    np.testing.assert_allclose(labels.sum(1), 1, atol=1e-6)
    options = {**TRAINING, "loss": "categorical_crossentropy", "metrics": ["accuracy"]}
    model = sequential([8, 10, 3], layer("Flatten"), layer("Dense", units=2, activation="softmax"))
    assert client.fit(model, data, augment=["MixUp"], **options).history["loss"][0] > 0


def test_a_fit_draws_anew_in_each_epoch_and_the_same_for_a_seed(client):
    options = {**TRAINING, "optimizer": layer("SGD", learning_rate=0.0), "shuffle": False}
    options |= {"augment": [*CHAIN, layer("RandomCrop", height=6, width=6)], "seed": 1}
    options |= {"epochs": 3, "validation_split": 0.2, "batch_size": 5}
    history = client.fit(MODEL, IMAGES, LABELS, **options).history
    assert len(set(history["loss"])) == 3
    assert len(set(history["val_loss"])) == 1
    assert client.fit(MODEL, IMAGES, LABELS, steps_per_execution=3, **options).history == history


def test_grey_images_need_no_axis_for_their_channel(client):
    model = sequential([8, 10], layer("Flatten"), layer("Dense", units=1))
    client.fit(model, IMAGES[..., 0], LABELS, augment=CHAIN, **TRAINING)
    grey = client.augment(CHAIN, client.upload(IMAGES[..., 0]), seed=1)
    np.testing.assert_allclose(grey, client.augment(CHAIN, IMAGES, seed=1)[..., 0], atol=1e-3)


def test_the_log_says_that_mixing_in_a_model_leaves_the_labels(client):
    model = sequential([8, 10, 3], layer("MixUp"), layer("Flatten"), layer("Dense", units=1))
    job = client.submit(model, IMAGES, LABELS, **TRAINING)
    assert any("not their labels" in e.message for e in job.events() if e.kind == "log")


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ([], "layers is empty"),
        (["RandomSwirl"], '"RandomSwirl" is unknown'),
        (["{"], "augment[0]: the layer is not valid JSON"),
        (["RandomFlip", "[1]"], "augment[1] must be a layer's name"),
        (["RandomFlip"] * 257, "the limit is 256"),
        (["RandomRotation"], "factor: is required"),
        ([layer("RandomRotation", factor=2)], "from -1 to 1"),
        ([layer("RandomZoom", height_factor=[1, 2, 3])], "a list of two"),
        ([layer("RandomFlip", mode="diagonal")], '"diagonal" is not among'),
        ([layer("RandomFlip", speed=1)], "speed: this field is unknown"),
        ([layer("Solarization", value_range=[1, 1])], "two different numbers"),
        ([layer("RandomGaussianBlur", kernel_size=4)], "must be odd"),
        ([layer("RandomErasing", fill_value=[1, 2])], "one for each of 3 channels"),
        ([layer("Equalization", bins=10**6)], "from 1 to 8192"),
        ([layer("Pipeline", layers=[layer("Dense", units=1)])], "belongs in the model"),
        ([layer("IntegerLookup", vocabulary=[1, 2])], "a lookup belongs in the model"),
    ],
)
def test_bad_layers_are_refused(client, layers, message):
    assert message in refusal(client.augment, layers, IMAGES)


def test_data_that_does_not_suit_is_refused(client):
    assert "has none" in refusal(client.augment, CHAIN, IMAGES[:, 0, 0])
    assert "and has 2" in refusal(client.augment, CHAIN, [IMAGES, IMAGES[:, :4]])
    assert "3 channels" in refusal(client.augment, "RandomGrayscale", IMAGES[..., :2])
    assert "needs class_count" in refusal(client.augment, "MixUp", IMAGES, LABELS)
    assert "row 3: a label" in refusal(client.augment, "MixUp", IMAGES, LABELS, class_count=3)
    assert "one column of labels" in refusal(client.augment, CHAIN, IMAGES, return_labels=True)

    message = refusal(client.fit, MODEL, IMAGES, LABELS, augment=CHAIN, **TRAINING)
    assert "takes shape (None, 6, 6, 3), but was given (None, 8, 10, 3)" in message
    pixelwise = sequential([8, 10, 3], layer("Dense", units=3))
    message = refusal(client.fit, pixelwise, IMAGES, IMAGES, augment=["CutMix"], **TRAINING)
    assert "a label for each image" in message
    options = {**TRAINING, "loss": "sparse_categorical_crossentropy", "augment": ["MixUp"]}
    bad = np.where(np.arange(20) == 7, 4, LABELS)
    classifier = sequential([6, 6, 3], layer("Flatten"), layer("Dense", units=4))
    assert "row 7" in refusal(client.fit, classifier, IMAGES[:, :6, :6], bad, **options)


def test_fitctl_draws_a_sheet_and_saves_images(server, client, tmp_path):
    def fitctl(*arguments):
        command = [BIN / "fitctl", "--server", server.address, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False, cwd=tmp_path)

    np.save(tmp_path / "x.npy", IMAGES)
    layers = ["--augment", "RandomFlip", "--augment", json.dumps(CHAIN[1]), "--seed", 5]
    assert fitctl("augment", "x.npy", *layers, "--rows", 3, "-o", "sheet.png").returncode == 0
    sheet = np.array(Image.open(tmp_path / "sheet.png"))
    assert sheet.shape == (4 + 3 * 84, 4 + 8 * 104, 3)  # Each pixel is 10 wide, and a gap 4.
    cells = sheet[4:, 4:].reshape(3, 84, 8, 104, 3)[:, :80:10, :, :100:10]
    assert np.array_equal(cells[:, :, 0], IMAGES[:3])
    assert np.abs(cells[:, :, 2] - client.augment(CHAIN[:2], IMAGES[:3], seed=6)).max() < 0.51

    assert fitctl("augment", "x.npy", *layers, "-o", "all.npy").returncode == 0
    assert np.array_equal(np.load(tmp_path / "all.npy"), client.augment(CHAIN[:2], IMAGES, seed=5))

    assert "must name a .png" in fitctl("augment", "x.npy", *layers).stderr
    assert "at least one layer" in fitctl("augment", "x.npy", "-o", "no.png").stderr
    assert "Swirl" in fitctl("augment", "x.npy", "--augment", "Swirl", "-o", "no.png").stderr
    assert not (tmp_path / "no.png").exists()

    np.save(tmp_path / "y.npy", LABELS)
    (tmp_path / "model.json").write_text(MODEL)
    fit = ["fit", "model.json", "x.npy", "--y", "y.npy", "--optimizer=adam", "--loss=mse"]
    crop = json.dumps(layer("RandomCrop", height=6, width=6))
    assert fitctl(*fit, *layers, "--augment", crop, "--compose-geometry").returncode == 0
