"""Uploads that resume or send nothing, batches that stream, and data that outgrows memory."""

import hashlib
import itertools
import os
import re
import threading
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import fitd
import wire
from fitd import _dataset
from fitd.v1 import dataset_pb2
from samples import colors, encoded, folder, refused, written, zipped
from wire import MIB, Code, fails

CONTENT = written(np.save, np.arange(1000))


def first(content=CONTENT, **fields):
    header = {"file": {"size_bytes": len(content)}}
    return {"header": header, "sha256": hashlib.sha256(content).hexdigest(), **fields}


def prepare(server, **fields):
    return server.datasets.PrepareUpload(dataset_pb2.PrepareUploadRequest(**first(**fields)))


def send(server, chunk, offset=0):
    request = dataset_pb2.UploadDatasetRequest(**first(offset=offset, chunk=chunk))
    return server.datasets.UploadDataset(iter([request])).dataset


def test_an_upload_goes_on_after_a_break_and_a_kill(start_server):
    server = start_server()
    with fails(Code.ABORTED, "PrepareUpload"):
        send(server, CONTENT[100:], offset=100)
    with fails(Code.INVALID_ARGUMENT, "cut off"):
        send(server, CONTENT[:3000])
    server.kill()
    server.start()
    assert prepare(server).offset == 3000
    dataset = send(server, CONTENT[2000:], offset=2000)
    assert dataset.id == server.client.upload(np.arange(1000)).id
    assert prepare(server).dataset == dataset
    assert wire.stored_files(server, "incoming") == set()

    server.client.dataset(dataset.id).delete()
    assert prepare(server) == dataset_pb2.PrepareUploadResponse()
    with fails(Code.INVALID_ARGUMENT, "sha256"):
        send(server, CONTENT[:-1] + b"!")
    with fails(Code.INVALID_ARGUMENT, "cut off"):
        send(server, b"wrong")
    assert server.client.upload(CONTENT).id == dataset.id

    with fails(Code.INVALID_ARGUMENT, "cut off"):
        send(server, CONTENT[:9])
    (stale,) = (server.data_dir / "incoming").iterdir()
    os.utime(stale, (0, 0))
    assert wire.stored_files(server.restart(), "incoming") == set()


@pytest.fixture
def offsets(monkeypatch):
    """Where each call of UploadDataset has started."""
    seen, stream = [], _dataset.stream

    def spy(connection, request, pieces):
        seen.append(request.offset)
        return stream(connection, request, pieces)

    monkeypatch.setattr(_dataset, "stream", spy)
    return seen


def test_the_client_resumes_by_itself(start_server, offsets, monkeypatch):
    server = start_server()
    x, in_chunks = np.arange(MIB), _dataset._in_chunks
    incoming = server.data_dir / "incoming"

    def breaking(pieces, skip):
        for i, chunk in enumerate(in_chunks(pieces, skip)):
            if i == 3 and len(offsets) == 1:
                wire.eventually(
                    lambda: sum(p.stat().st_size for p in incoming.iterdir()) == 3 * MIB
                )
                server.kill()
                server.start()
            yield chunk

    monkeypatch.setattr(_dataset, "_in_chunks", breaking)
    with fitd.connect(server.address) as client:
        data = client.upload(x)
        np.testing.assert_array_equal(data.head(MIB)[0], x)
    assert offsets == [0, 3 * MIB]


def test_what_the_server_holds_is_not_sent_again(start_server, offsets, tmp_path):
    server = start_server()
    x, photos = np.arange(9), folder(tmp_path, colors())
    stored = [server.client.upload(x), server.client.upload(photos, image_size=4)]
    os.utime(photos / "red/0.png", (0, 0))
    client = server.restart().client
    assert [client.upload(x), client.upload(photos, image_size=4)] == stored
    assert (len(offsets), client.datasets()) == (2, stored[::-1])
    assert client.upload(photos, image_size=5) not in stored


def test_many_callers_upload_the_same_file_at_once(start_server):
    server, results = start_server(), []
    content = zipped(colors(count=60))

    def upload(size):
        results.append(server.client.upload(content, image_size=size).rows)

    threads = [threading.Thread(target=upload, args=(64 + i % 3,)) for i in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (results, len(server.client.datasets())) == ([180] * 8, 3)
    assert wire.stored_files(server, "incoming") == set()


def test_a_long_import_does_not_hold_up_a_stop(start_server):
    server = start_server()
    image = encoded(np.zeros((3000, 3000), "bool"))
    content = zipped({f"a/{i}.png": image for i in range(20000)})
    request = dataset_pb2.UploadDatasetRequest(**first(content, chunk=content))
    request.header.file.options.image_height = request.header.file.options.image_width = 1
    call = server.datasets.UploadDataset.future(iter([request]))
    wire.eventually(lambda: prepare(server, content=content).offset == len(content))
    server.stop()
    assert call.exception() is not None
    assert prepare(server.start(), content=content).offset == len(content)


def batches(x, y, size):
    return ((x[at : at + size], y[at : at + size]) for at in range(0, len(x), size))


def test_batches_are_the_same_data_as_arrays(client):
    x, y = wire.blobs(100)
    assert client.upload(batches(x, y, 7)) == client.upload(x, y)
    assert client.upload((a, b, a[:, 0]) for a, b in batches(x, y, 7)) == client.upload(
        x, y, x[:, 0]
    )
    named = [({"b": a > 0, "a": a.astype(">f8")}, [b, b]) for a, b in batches(x, y, 7)]
    data = client.upload(named)
    assert data == client.upload({"a": x.astype("f8"), "b": x > 0}, [y, y])
    np.testing.assert_array_equal(data.head(3)[0]["b"], x[:3] > 0)

    options = {"seed": 1, "verbose": 0, **wire.CLASSIFYING}
    theirs = client.fit(
        wire.CLASSIFIER, x, y, 7, 2, shuffle=False, validation_data=(x[:18], y[:18]), **options
    )
    endless = itertools.cycle(batches(x, y, 9))
    ours = client.fit(
        wire.CLASSIFIER,
        batches(x, y, 7),
        epochs=2,
        validation_data=endless,
        validation_steps=2,
        **options,
    )
    assert ours.history == {k: pytest.approx(v, rel=1e-5) for k, v in theirs.history.items()}
    predicted = client.predict(ours.job, itertools.cycle(batches(x, y, 9)), steps=3, verbose=0)
    np.testing.assert_array_equal(predicted, client.predict(ours.job, x[:27], verbose=0))


@pytest.mark.parametrize("initial_epoch", [0, 2])
def test_an_endless_source_gives_each_epoch_its_next_batches(client, initial_epoch):
    counter = itertools.count()
    source = ((np.full((2, 1), i, "float32"), np.zeros(2)) for i in counter)
    options = {"steps_per_epoch": 4, "initial_epoch": initial_epoch, **wire.STANDSTILL}
    history = client.fit(wire.IDENTITY, source, epochs=initial_epoch + 3, verbose=0, **options)
    assert history.history["loss"] == [1.5, 5.5, 9.5]
    assert next(counter) == 12


def test_bad_batches_store_nothing(start_server):
    server = start_server()
    client, (x, y) = server.client, wire.blobs()

    def failing():
        yield x, y
        raise KeyError("mine")

    with pytest.raises(KeyError, match="mine"):
        client.upload(failing())
    with refused("batch 1", "pad them"):
        client.upload(iter([(x, y), (x[:, :2], y)]))
    with refused("no batches"):
        client.upload(iter([]))
    with refused("endless", "steps_per_epoch"):
        client.fit(wire.CLASSIFIER, itertools.cycle([(x, y)]))
    with refused("batches of 7"):
        client.fit(wire.CLASSIFIER, batches(x, y, 7), batch_size=8)
    assert client.datasets() == []


def test_a_dataset_larger_than_the_memory_limit_streams_and_trains(start_server):
    server = start_server("--memory-limit", "16M")
    rows, width = 3072, 1 << 16  # 192 MiB
    source = (
        (np.full((32, width), i * 2 // 96, "uint8"), np.full(32, i * 2 // 96)) for i in range(96)
    )
    tracemalloc.start()
    data = server.client.upload(source)
    assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    tracemalloc.stop()
    assert (data.rows, data.size_bytes) == (rows, rows * (width + 8))

    zeros = wire.layer("Dense", units=1, use_bias=False, kernel_initializer="zeros")
    job = server.client.submit(
        wire.sequential([width], zeros),
        data,
        batch_size=8,
        verbose=0,
        steps_per_execution=4,
        **wire.STANDSTILL,
    )
    most = 0
    while job.state in ("queued", "running"):
        mappings = Path(f"/proc/{server.process.pid}/smaps").read_text()
        sizes = re.findall(rf"{data.id}\n(?:.*\n)*?Rss:\s+(\d+)", mappings)
        most = max(most, sum(map(int, sizes)) << 10)
    assert job.wait().history["loss"] == [pytest.approx(0.5)]
    assert 0 < most < data.size_bytes / 2
