"""Uploading, reading, listing and predicting."""

import hashlib
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import pytest

import wire
from fitd.v1 import dataset_pb2, job_pb2, model_pb2, model_pb2_grpc, predict_pb2, predict_pb2_grpc
from wire import CLASSIFIER, IDENTITY, MIB, Code, blobs, fails, inline, layer, sequential

DTYPES = ["float16", "float32", "float64", "bool"]
DTYPES += [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def test_a_dataset_is_named_by_its_content(server):
    x, y = blobs(seed=7)
    dataset = wire.upload_dataset(server, x, y)
    assert (dataset.rows, dataset.size_bytes) == (96, x.nbytes + y.nbytes)
    assert dataset_pb2.RawTensors(x=dataset.x, y=dataset.y) == dataset_pb2.RawTensors(
        x=[wire.spec(x)], y=[wire.spec(y)]
    )
    request = dataset_pb2.GetDatasetRequest(dataset_id=dataset.id)
    assert server.datasets.GetDataset(request).dataset == dataset
    assert wire.upload_dataset(server, x, y, chunk=7) == dataset
    assert wire.upload_dataset(server, x.reshape(96, 2, 2), y).id != dataset.id


def test_the_format_of_a_dataset_file_stays_as_it_is(server):
    x, y = np.array([[1, 2, 3]], "uint8"), np.array([0.5], "float32")
    description = (
        b'{"x":[{"name":"","dtype":"uint8","shape":[1,3]}],'
        b'"y":[{"name":"","dtype":"float32","shape":[1]}]}'
    )
    header = b"fitddata" + np.array([1, len(description)], "<u4").tobytes() + description
    expected = header.ljust(256, b"\0") + x.tobytes().ljust(256, b"\0") + y.tobytes()
    dataset = wire.upload_dataset(server, x, y)
    assert dataset.id == hashlib.sha256(expected).hexdigest()
    assert (server.data_dir / "files" / dataset.id).read_bytes() == expected


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_arrives_as_bytes_as_values_and_from_a_file(server, dtype):
    x = np.array([[0], [1], [100], [127]]).astype(dtype)
    by_value = {"tensors": {"x": [{**wire.spec(x), "values": x.astype(float).ravel()}]}}
    for data in (inline(x), by_value, {"dataset_id": wire.upload_dataset(server, x).id}):
        request = predict_pb2.PredictRequest(model={"json": IDENTITY}, data=data, as_values=True)
        (output,) = server.predictions.Predict(request).outputs
        assert (output.shape, output.data) == ([4, 1], b"")
        assert output.values == list(x.astype(float).ravel())


def test_a_model_comes_back_as_it_was_sent_from_any_offset(server):
    content = CLASSIFIER.encode().ljust(5 * MIB + 3)
    model = wire.upload_model(server, content)
    assert model.id == hashlib.sha256(content).hexdigest()
    assert (model.name, model.size_bytes) == ("net", len(content))
    assert server.models.GetModel(model_pb2.GetModelRequest(model_id=model.id)).model == model

    with grpc.insecure_channel(server.address) as stock:  # takes replies of at most 4 MiB
        request = model_pb2.DownloadModelRequest(model_id=model.id)
        responses = list(model_pb2_grpc.ModelServiceStub(stock).DownloadModel(request))
    assert [response.size_bytes for response in responses] == [len(content), 0, 0, 0, 0, 0]
    assert b"".join(response.chunk for response in responses) == content
    for offset in (9, len(content)):
        assert wire.download(server, model.id, offset) == content[offset:]
    for offset in (-1, len(content) + 1):
        with fails(Code.OUT_OF_RANGE, str(offset)):
            wire.download(server, model.id, offset)


def test_a_check_gives_the_ports_or_every_problem(server):
    def check(model, **options):
        request = model_pb2.CheckModelRequest(model={"json": model}, **options)
        return server.models.CheckModel(request)

    good = check(CLASSIFIER)
    assert not good.problems
    assert [list(port.shape) for port in (*good.inputs, *good.outputs)] == [[-1, 4], [-1, 3]]
    assert "nonsense" in check(CLASSIFIER, compile={"loss": "nonsense"}).problems[0].message

    layers = [layer("Mystery", name="a"), layer("Dense", name="b", units=2, activation="odd")]
    bad = check(sequential([4], *layers))
    assert [(p.layer, p.field) for p in bad.problems] == [("a", "class_name"), ("b", "activation")]
    assert ([list(port.shape) for port in bad.inputs], list(bad.outputs)) == ([[-1, 4]], [])


def test_listings_are_paged_newest_first(start_server):
    server = start_server()
    evaluation = job_pb2.SubmitJobRequest(
        evaluate={
            "model": {"json": CLASSIFIER},
            "compile": wire.CLASSIFYING,
            "data": inline(*blobs()),
        }
    )
    kinds = {
        "datasets": (
            server.datasets.ListDatasets,
            dataset_pb2.ListDatasetsRequest,
            [wire.upload_dataset(server, *blobs(seed=i)).id for i in range(6)],
        ),
        "models": (
            server.models.ListModels,
            model_pb2.ListModelsRequest,
            [wire.upload_model(server, CLASSIFIER + " " * i).id for i in range(6)],
        ),
        "jobs": (
            server.jobs.ListJobs,
            job_pb2.ListJobsRequest,
            [server.jobs.SubmitJob(evaluation).job.id for _ in range(6)],
        ),
    }
    for field, (call, request, ids) in kinds.items():
        for size, lengths in [(0, [6]), (3, [3, 3]), (4, [4, 2]), (10**6, [6])]:
            pages = [call(request(page_size=size))]
            while token := pages[-1].next_page_token:
                pages.append(call(request(page_size=size, page_token=token)))
            assert [len(getattr(page, field)) for page in pages] == lengths
            assert [item.id for page in pages for item in getattr(page, field)] == ids[::-1]
        with fails(Code.INVALID_ARGUMENT, "page_token"):
            call(request(page_token="the next one"))
        with fails(Code.INVALID_ARGUMENT, "page_size"):
            call(request(page_size=-1))


def test_a_temporary_upload_goes_when_it_is_old_and_nothing_holds_it(start_server):
    server = start_server("--temporary-ttl", 1)
    wire.upload_model(server, IDENTITY, temporary=True)
    wire.upload_dataset(server, *blobs(seed=1), temporary=True)
    wire.upload_dataset(server, *blobs(seed=2), temporary=True)
    kept = {
        wire.upload_dataset(server, *blobs(seed=2)).id,
        wire.upload_model(server, CLASSIFIER).id,
    }
    model = wire.upload_model(server, CLASSIFIER, temporary=True).id
    needed = wire.upload_dataset(server, *blobs(2000), temporary=True).id
    job = wire.submit_endless(server, model={"id": model}, data={"dataset_id": needed})

    time.sleep(2)
    wire.upload_model(server, CLASSIFIER)  # an upload clears out the old ones
    assert wire.stored_files(server) == {*kept, needed}
    latest = wire.cancel(server, job.id).result_model_id
    assert wire.stored_files(server) == {*kept, latest}


@pytest.mark.parametrize("kind", ["model", "dataset"])
def test_a_broken_upload_leaves_nothing(start_server, kind):
    server = start_server()
    if kind == "model":
        call, messages = server.models.UploadModel, wire.model_messages(CLASSIFIER, chunk=100)
    else:
        call, messages = server.datasets.UploadDataset, wire.dataset_messages(*blobs(), chunk=100)
    for sent, words in [
        ([], "empty"),
        (messages[:3], "cut off after 200 "),
        (messages[1:], "first"),
    ]:
        with fails(Code.INVALID_ARGUMENT, words):
            call(iter(sent))
    with fails(Code.INVALID_ARGUMENT, "more than"):
        call(iter(messages + messages[1:2]))
    assert wire.stored_files(server, "incoming") == set()

    over = threading.Event()

    def stalling():
        yield from messages[:3]
        over.wait()

    future = call.future(stalling())
    wire.eventually(lambda: wire.stored_files(server, "incoming"))
    future.cancel()
    over.set()
    wire.eventually(lambda: not wire.stored_files(server, "incoming"))
    assert wire.stored_files(server) == set()


def test_a_short_prediction_has_its_own_rows_whatever_the_steps_per_execution(server):
    compiled = {"compile_config": {**wire.CLASSIFYING, "steps_per_execution": 100}}
    model = {"json": json.dumps({**json.loads(CLASSIFIER), **compiled})}
    assert wire.final(wire.fit(server, model=model)).execution.steps_per_execution == 100
    x, _ = blobs(100)
    whole = wire.predict(server, model, x, batch_size=7)
    short = wire.predict(server, model, x[:2])
    assert (short.shape, whole.shape) == ((2, 3), (100, 3))
    np.testing.assert_allclose(short, whole[:2], rtol=1e-5)


def test_large_tensors_travel_in_one_request_and_stream_back(start_server):
    server = start_server("--max-message-size", "6M")
    images = np.random.default_rng(0).random((7, 224, 224, 3), "float32")
    doubling = {"json": sequential([224, 224, 3], layer("Rescaling", scale=2.0))}
    np.testing.assert_array_equal(wire.predict(server, doubling, images), 2 * images)

    more = np.concatenate([images, images])
    with fails(Code.RESOURCE_EXHAUSTED, str(6 * MIB)):
        wire.predict(server, doubling, more)
    fields = {"model": doubling, "data": {"dataset_id": wire.upload_dataset(server, more).id}}
    with fails(Code.RESOURCE_EXHAUSTED, "--max-message-size", "StreamPredictions"):
        server.predictions.Predict(predict_pb2.PredictRequest(**fields))
    with grpc.insecure_channel(server.address) as stock:
        stub = predict_pb2_grpc.PredictionServiceStub(stock)
        request = predict_pb2.StreamPredictionsRequest(**fields)
        responses = list(stub.StreamPredictions(iter([request])))
    assert [len(response.outputs) for response in responses] == [1] + [0] * 8
    assert tuple(responses[0].outputs[0].shape) == more.shape
    assert b"".join(response.chunk for response in responses) == (2 * more).tobytes()


def test_predictions_get_their_own_answers_while_the_only_worker_trains(start_server):
    server = start_server("--workers", 1)
    wire.watch_until(server, wire.submit_endless(server).id, "batch")
    inputs = [np.full((i, 1), i, "float32") for i in range(1, 41)]
    with ThreadPoolExecutor(8) as threads:
        outputs = list(threads.map(lambda x: wire.predict(server, {"json": IDENTITY}, x), inputs))
    for x, output in zip(inputs, outputs, strict=True):
        np.testing.assert_array_equal(output, x)


def test_a_prediction_that_waits_for_memory_holds_up_no_smaller_one(start_server):
    server = start_server("--memory-limit", "24M", "--workers", 1)
    wide = sequential([4], *[layer("Dense", units=n) for n in (1000, 1000, 1)])
    job = wire.submit_endless(server, model={"json": wide}, compile=wire.STANDSTILL)
    wire.watch_until(server, job.id, "batch")
    many = inline(np.zeros((4_000_000, 1), "uint8"))
    request = predict_pb2.PredictRequest(model={"json": IDENTITY}, data=many, batch_size=4096)
    large = server.predictions.Predict.future(request)
    for _ in range(20):
        assert wire.predict(server, {"json": IDENTITY}, np.full((1, 1), 2, "float32")) == 2
    assert not large.done()
    large.cancel()


def test_an_initializer_that_would_hold_a_worker_for_hours_is_refused(server):
    layers = [layer("Dense", units=n, kernel_initializer="orthogonal") for n in (4096, 4096)]
    with fails(Code.RESOURCE_EXHAUSTED, "orthogonal matrix of shape"):
        wire.predict(server, {"json": sequential([1], *layers)}, np.zeros((1, 1), "float32"))


def test_a_prediction_ends_with_its_call(start_server):
    server = start_server("--workers", 1)
    hours_of_work = predict_pb2.PredictRequest(
        model={"json": sequential([1], *[layer("Dense", units=n) for n in (2048, 2048, 1)])},
        data=inline(np.zeros((4_000_000, 1), "uint8")),
        batch_size=1,
    )
    with fails(Code.DEADLINE_EXCEEDED):
        server.predictions.Predict(hours_of_work, timeout=0.5)
    assert wire.final(wire.fit(server)).state == job_pb2.JOB_STATE_SUCCEEDED
