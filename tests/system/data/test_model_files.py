"""`.keras` files that h5py and zipfile make, well or badly, through the server."""

import io
import json
import os
import random
import zipfile
from functools import partial

import grpc
import h5py
import ml_dtypes
import numpy as np
import pytest

import fitd
import samples

INVALID, EXHAUSTED = grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.RESOURCE_EXHAUSTED
CONFIG = json.dumps(
    {
        "class_name": "Sequential",
        "config": {
            "layers": [
                {"class_name": "InputLayer", "config": {"batch_shape": [None, 3]}},
                {"class_name": "Dense", "config": {"name": "named", "units": 2}},
            ]
        },
    }
)
PATH = "layers/dense/vars/0"
KERNEL = np.array([[1, -2], [3, 4], [-5, 6]], "float32")
EYE = np.eye(3, dtype="float32")
zipped = partial(samples.zipped, compression=zipfile.ZIP_STORED)  # As Keras writes them.


def plain_kernel(file):
    file[PATH] = KERNEL


def weights(add_kernel=plain_kernel, **options):
    image = io.BytesIO()
    with h5py.File(image, "w", **options) as file:
        file["layers/dense/vars/1"] = np.zeros(2, "float32")
        add_kernel(file)
    return image.getvalue()


def members(hdf5, version="3.15.1"):
    metadata = json.dumps({"keras_version": version})
    return {"metadata.json": metadata, "config.json": CONFIG, "model.weights.h5": hdf5}


@pytest.fixture
def save(tmp_path):
    def write(content):
        (tmp_path / "model.keras").write_bytes(content)
        return tmp_path / "model.keras"

    return write


@pytest.fixture
def kernel_of(client, save):
    """The kernel that the server finds in a file."""
    return lambda content: client.predict(save(content), EYE, verbose=0)


@pytest.fixture
def refused(kernel_of):
    def check(content, code, pattern):
        with pytest.raises(fitd.Error, match=pattern) as caught:
            kernel_of(content)
        assert caught.value.code == code

    return check


@pytest.mark.parametrize(
    "options",
    [
        {"dtype": "float16"},
        {"dtype": ">f4"},
        {"dtype": "float64"},
        {"chunks": (2, 2), "compression": "gzip", "shuffle": True, "fletcher32": True},
    ],
    ids=str,
)
def test_any_float_storage(kernel_of, options):
    hdf5 = weights(lambda file: file.create_dataset(PATH, data=KERNEL, **options), libver="latest")
    np.testing.assert_array_equal(kernel_of(zipped(members(hdf5))), KERNEL)


def test_bfloat16_as_keras_stores_it(kernel_of):
    def add(file):
        file.create_dataset(PATH, data=KERNEL.astype(ml_dtypes.bfloat16)).attrs["dtype"] = (
            "bfloat16"
        )

    np.testing.assert_array_equal(kernel_of(zipped(members(weights(add)))), KERNEL)


def test_deflated_members_a_bom_and_a_cycle_of_groups(kernel_of):
    def add(file):
        plain_kernel(file)
        file["layers/dense/vars/loop"] = file["layers"]

    content = members(weights(add)) | {"config.json": "\ufeff" + CONFIG}
    np.testing.assert_array_equal(
        kernel_of(zipped(content, compression=zipfile.ZIP_DEFLATED)), KERNEL
    )


def test_written_file(client, save, tmp_path):
    def train(source, name):
        job = client.submit(source, EYE, KERNEL, optimizer="adam", loss="mse", seed=1, verbose=0)
        job.wait()
        return job.download(tmp_path / name)

    def read(path):
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}

    source = save(zipped(members(weights(), version="3.14.0")))
    first = train(source, "first.keras")
    assert first.read_bytes() == train(source, "again.keras").read_bytes()
    content = read(first)
    assert list(content) == ["metadata.json", "config.json", "model.weights.h5"]
    assert list(json.loads(content["metadata.json"])) == ["keras_version", "date_saved"]

    # A count of steps is read from an integer of any width.
    image = io.BytesIO(content["model.weights.h5"])
    with h5py.File(image, "r+") as file:
        assert (file["optimizer/vars/0"].shape, file["optimizer/vars/0"][()]) == ((), 1)
        del file["optimizer/vars/0"]
        file["optimizer/vars/0"] = np.array(41, ">u8")
    job = client.submit(save(zipped(content | {"model.weights.h5": image.getvalue()})), EYE, KERNEL)
    job.wait()
    with h5py.File(io.BytesIO(read(job.download(first))["model.weights.h5"])) as file:
        assert file["optimizer/vars/0"][()] == 42


def external_storage(file, other):
    file.create_dataset(PATH, (3, 2), "float32", external=[(other, 0, 24)])


def virtual_dataset(file, other):
    layout = h5py.VirtualLayout((3, 2), "float32")
    layout[:] = h5py.VirtualSource(other, "kernel", (3, 2))
    file.create_virtual_dataset(PATH, layout)


def external_link(file, other):
    file[PATH] = h5py.ExternalLink(other, "kernel")


def unused_external_group(file, other):
    plain_kernel(file)
    file["a/b/c/d"] = h5py.ExternalLink(other, "/")


def soft_link(file, other):
    file["elsewhere"] = KERNEL
    file[PATH] = h5py.SoftLink("/elsewhere")


@pytest.mark.parametrize(
    ("add", "pattern"),
    [
        (external_storage, "external storage"),
        (virtual_dataset, "virtual dataset"),
        (external_link, "external link"),
        (unused_external_group, "a/b/c/d.* external link"),
        (soft_link, "soft link"),
    ],
)
def test_outside_references(refused, tmp_path, add, pattern):
    other = tmp_path / "other.h5"
    hdf5 = weights(lambda file: add(file, str(other)))
    os.mkfifo(other)  # Whoever opened it to read would hang, and never give this message.
    refused(zipped(members(hdf5)), INVALID, pattern)


@pytest.mark.parametrize(
    ("options", "code", "pattern"),
    [
        ({"shape": (2**20, 2**20), "dtype": "f4"}, EXHAUSTED, r"\(1048576, 1048576\).* limit"),
        ({"shape": (2**40, 2**40), "dtype": "f4", "chunks": (1, 1)}, EXHAUSTED, "limit"),
        ({"shape": (2**14, 2**14), "dtype": "f4"}, INVALID, "does not hold its data"),
        ({"shape": (3, 2), "dtype": "f4", "chunks": (1, 1)}, INVALID, "does not hold its data"),
        ({"data": np.zeros((1,) * 9)}, INVALID, "rank 9"),
        ({"data": h5py.Empty("f4")}, INVALID, "no shape"),
        ({"data": "text"}, INVALID, "does not hold numbers"),
        ({"data": np.array([2**31])}, INVALID, "32 bits"),
        ({"data": KERNEL, "compression": "lzf"}, INVALID, "unknown filter"),
    ],
)
def test_impossible_weights(refused, options, code, pattern):
    hdf5 = weights(lambda file: file.create_dataset(PATH, **options))
    refused(zipped(members(hdf5)), code, pattern)


def test_one_array_under_many_names(refused):
    def add(file):
        file[PATH] = np.zeros(1 << 18, "float32")
        for i in range(100):
            file[f"copies/{i}"] = file[PATH]

    refused(zipped(members(weights(add))), INVALID, "does not hold its data")


def test_members_that_inflate(refused):
    large = members(weights()) | {"config.json": CONFIG + " " * (33 << 20)}
    refused(
        zipped(large, compression=zipfile.ZIP_DEFLATED),
        EXHAUSTED,
        "config.json .* limit is 33554432",
    )

    lying = bytearray(zipped(members(weights() + bytes(8 << 20)), compression=zipfile.ZIP_DEFLATED))
    size = lying.rindex(b"PK\1\2") + 24
    lying[size : size + 4] = (1000).to_bytes(4, "little")
    refused(bytes(lying), INVALID, "model.weights.h5 is cut off or damaged")


def test_names_are_not_paths(server, client, save, tmp_path):
    strays = {"../marker": "x", "assets/../../marker": "x", str(tmp_path / "marker"): "x"}
    source = save(zipped(members(weights()) | strays))
    client.fit(source, EYE, KERNEL, optimizer="sgd", loss="mse", verbose=0)
    config = CONFIG.replace("named", "../marker")
    with pytest.raises(fitd.Error, match="slash"):
        client.predict(save(zipped(members(weights()) | {"config.json": config})), EYE, verbose=0)
    assert not list(server.data_dir.parent.parent.rglob("marker"))


@pytest.mark.parametrize(
    ("content", "pattern"),
    [
        (weights(), r"legacy \.h5 .* \.weights\.h5 .*model\.save"),
        (zipped({"m/saved_model.pb": "x"}), r"SavedModel.*model\.save"),
        (zipped({"m/config.json": CONFIG}), "zip of a model's folder"),
        (zipped({"config.json": CONFIG}), "no model.weights.h5"),
        (zipped({"x.npy": "x"}), "NumPy"),
        (zipped(members(weights()))[:-30], "cut off"),
        (zipped(members(weights()[:1000])), "model.weights.h5: .*damaged"),
        (zipped(members(b"")), "model.weights.h5: .*damaged"),
        (zipped(members(weights()) | {"metadata.json": "["}), "metadata.json"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_files_are_named(refused, content, pattern):
    refused(content, INVALID, pattern)


@pytest.mark.parametrize("count", [15, pytest.param(500, marks=pytest.mark.full)])
def test_damage_inside_hdf5_is_the_files_fault(kernel_of, count):
    intact, chance, codes = weights(), random.Random(1), []
    in_use = [i for i, byte in enumerate(intact) if byte]
    for _ in range(count):
        hdf5 = bytearray(intact)
        for place in chance.sample(in_use, 3):
            hdf5[place] = chance.randrange(256)
        try:
            kernel_of(zipped(members(bytes(hdf5))))
        except fitd.Error as error:
            codes.append(error.code)
    assert codes
    assert set(codes) <= {INVALID, EXHAUSTED}
    np.testing.assert_array_equal(kernel_of(zipped(members(intact))), KERNEL)
