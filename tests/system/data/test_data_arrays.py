"""Arrays in .npy, .npz and IDX files, and files that are made to do harm."""

import gzip
import struct
import tarfile
import zlib

import numpy as np
import pytest
from PIL import Image

import fitd
import wire
from samples import EXHAUSTED, INVALID, encoded, idx, noise, plain, refused, tarred, written, zipped

X = np.arange(7 * 3 * 5).reshape(7, 3, 5) % 100
Y = np.arange(7)


@pytest.mark.parametrize("order", "CF")
def test_every_numeric_dtype_in_either_byte_order(client, order):
    for code in "?bBhHiIlLefdg":
        for byte_order in "<>":
            x = X.astype(byte_order + code, order=order)
            data = client.upload(written(np.save, x))
            native = x.astype("f8" if code == "g" else code)
            np.testing.assert_array_equal(data.head(9)[0], native, strict=True)
            assert data == client.upload(native)


@pytest.mark.parametrize("shape", [(700, 41, 43), (2, 1100, 1000)])
def test_fortran_order_beyond_one_tile(client, shape):
    x = np.arange(np.prod(shape), dtype=">i4").reshape(shape)
    assert client.upload(written(np.save, np.asfortranarray(x))) == client.upload(x)


def test_npz_names(client):
    expected = client.upload(X, Y)
    for save in (np.savez, np.savez_compressed):
        assert client.upload(written(save, x=X, y=Y)) == expected
    assert client.upload(written(np.savez, X, Y)) == expected
    assert client.upload(written(np.savez, x=X, y=Y, sample_weight=Y)) == client.upload(X, Y, Y)
    named = written(np.savez, images=X, labels=Y, other=Y)
    assert client.upload(named, features="images", target="labels") == expected
    with refused("no array named x", '"images", "labels"'):
        client.upload(named)
    with refused('no array "label"'):
        client.upload(named, features="images", target="label")

    parts = written(np.savez, X_train=X[:5], y_train=Y[:5], X_test=X[5:], y_test=Y[5:])
    training, testing = client.upload(parts), client.upload(parts, subset="test")
    assert (training.rows, training.skipped) == (5, ["X_test", "y_test"])
    np.testing.assert_array_equal(testing.head()[1], Y[5:])
    assert client.upload(parts, inputs_only=True).head()[1] is None


@pytest.mark.parametrize("dtype", ["u1", "i1", "i2", "i4", "f4", "f8"])
def test_idx_plain_and_gzipped(client, dtype):
    x, y = X.astype(dtype), Y.astype("u1")
    in_two_members = gzip.compress(idx(x)[:50]) + gzip.compress(idx(x)[50:])
    for files in ((idx(x), idx(y)), (in_two_members, gzip.compress(idx(y)))):
        assert client.upload(*files) == client.upload(x, y)


def npy(shape, descr="<f4"):
    header = f"{{'descr': '{descr}', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\1\0" + struct.pack("<H", len(header)) + header + bytes(64)


def png_header(width, height):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(bytes(9)))


def patched(content, at, replacement):
    return content[:at] + replacement + content[at + len(replacement) :]


def test_bad_files_are_refused_with_their_cause(client):
    jpeg, bmp = plain("red", "JPEG"), plain("red", "BMP")
    nested = idx(Y.astype("u1"))
    for _ in range(5):
        nested = gzip.compress(nested)
    for content, words in [
        (b"", "empty"),
        (bytes(range(1, 200)), "not .npy"),
        (written(np.save, X)[:-1], "cut off"),
        (written(np.save, X) + b"!", "more than one array"),
        (written(np.save, X[:0]), "empty"),
        (written(np.save, 1), "single number"),
        (written(np.save, ["\ud800"]), "not Unicode"),
        (written(np.save, [None]), "Python objects"),
        (written(np.save, [1j]), "complex"),
        (written(np.save, np.zeros(2, "f4,i4")), "named fields"),
        (npy((2**20, 2**20)), "cut off"),
        (npy((2**62, 2**62)), "too large"),
        (npy((10**30,)), "too large"),
        (npy((1,) * 9), "rank"),
        (npy("(-1, 4)"), "damaged"),
        (b"\0\0\x08\x03" + b"\xff" * 12, "too large"),
        (b"\0\0\x08\xff", "rank"),
        (gzip.compress(idx(X.astype("i4")))[:-9], "cut off"),
        (nested, "too many times"),
        (written(np.savez, x=X)[:-30], "cut off"),
        (patched(written(np.savez, x=X), 400, b"!"), 'array "x": it is cut off or damaged'),
        (written(np.savez, x=X, y=Y[:2]), "2 rows"),
        (tarred({"a/b.png": plain("red")})[:600], "cut off"),
        (zipped({"xl/workbook.xml": b""}), "Excel"),
        (zipped({"notes.md": b"hello"}), "no JPEG"),
        (png_header(60000, 60000), "--max-image-pixels"),
        (png_header(2**31 - 1, 1), "--max-image-pixels"),
        (patched(jpeg, jpeg.index(b"\xff\xc0") + 5, b"\xf0\0\xf0\0"), "--max-image-pixels"),
        (patched(bmp, 18, struct.pack("<ii", 2**31 - 1, -(2**31))), "--max-image-pixels"),
        (patched(bmp, 18, struct.pack("<ii", 1000, 1000)), "cut off"),
    ]:
        with refused(words):
            client.upload(content)
    with refused("target does not apply to one array"):
        client.upload(written(np.save, X), target="y")
    with refused("image_height does not apply to a table"):
        client.upload(b"a\n1\n", image_size=8)
    with refused("--max-image-pixels"):
        client.upload(plain("red"), image_size=2**30)


def test_bombs_stop_at_the_limit_and_leave_nothing(start_server):
    server = start_server("--max-upload-size", "1M")
    large = written(np.save, np.zeros(3 << 20, "u1"))
    images = zipped({f"a/{i}.png": plain("red") for i in range(40)})
    for content in (zipped({"x.npy": large}), gzip.compress(large), images):
        with refused("--max-upload-size", code=EXHAUSTED):
            server.client.upload(content)
    liar = zipped({"x.npy": large})
    for size_field in (22, liar.rindex(b"PK\1\2") + 24):
        liar = patched(liar, size_field, struct.pack("<I", 1000))
    with refused("damaged"):
        server.client.upload(liar)
    with refused("not .npy"):
        server.client.upload(gzip.compress(bytes(3 << 20)))
    assert wire.stored_files(server) == wire.stored_files(server, "incoming") == set()


@pytest.mark.parametrize("pack", [zipped, tarred])
def test_paths_in_an_archive_are_only_text(start_server, pack, tmp_path):
    server = start_server()
    (tmp_path / "own.png").write_bytes(plain("red"))
    names = ["a/ok.png", "b/ok.png", "../marker.png", "a/../../../marker.png", f"{tmp_path}/m.png"]
    data = server.client.upload(pack(dict.fromkeys(names, plain("red"))), image_size=2)
    assert data.skipped == names[2:4]
    assert not list(server.data_dir.parent.parent.rglob("marker*"))
    assert not (tmp_path / "m.png").exists()

    link = tarfile.TarInfo("a/link.png")
    link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path / "own.png")
    data = server.client.upload(link.tobuf() + tarred({"a/ok.png": plain("red")}), image_size=2)
    assert (data.rows, data.skipped) == (1, ["a/link.png"])


def mutation_samples():
    pixels = noise(9, 7)
    exif = Image.Exif()
    exif[0x112] = 6
    images = [
        encoded(pixels, "JPEG", exif=exif),
        encoded(pixels, "JPEG", progressive=True),
        encoded(pixels, "PNG", exif=exif),
        encoded(pixels, "WEBP", exif=exif),
        encoded(pixels, "BMP"),
        patched(encoded(Image.fromarray(pixels).quantize(4), "BMP"), 30, b"\1"),
    ]
    table = 'title\n\na;"b ""c""";label\r\n1,5;1.200;"é\nx"\n-2e3;7;y\n'
    others = [
        written(np.save, np.asfortranarray(X[:2].astype(">i2"))),
        written(np.savez_compressed, x=X, y=Y),
        gzip.compress(idx(X.astype("i2"))),
        tarred({"é" * 60 + "/a.png": plain("red")})[:3072],
        table.encode(),
        table.encode("utf-16"),
    ]
    return images, others


@pytest.mark.parametrize("count", [25, pytest.param(400, marks=pytest.mark.full)])
def test_damage_anywhere_gives_a_dataset_or_a_refusal(start_server, count):
    server = start_server("--max-image-pixels", 10**6)
    random = np.random.default_rng(0)

    def damaged(content):
        changed = bytearray(content)
        for at in random.integers(0, min(len(content), random.choice([60, 700, 9999])), 2):
            changed[at] = random.choice([0, 1, 2, 34, 127, 255, random.integers(256)])
        return bytes(changed[: random.integers(len(content))] if random.random() < 0.3 else changed)

    images, others = mutation_samples()
    files = {f"a/{i}-{k}.jpg": damaged(c) for i, c in enumerate(images) for k in range(8 * count)}
    data = server.client.upload(zipped(files), image_size=4)
    assert data.rows + data.skipped_count == len(files)
    assert min(data.rows, data.skipped_count) > count
    for content in others * count:
        try:
            server.client.upload(damaged(content))
        except fitd.Error as error:
            assert error.code in (INVALID, EXHAUSTED), error.message
