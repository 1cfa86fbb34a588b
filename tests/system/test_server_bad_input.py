"""Each kind of bad request gets its code and a message that names the cause, and stores nothing."""

import grpc
import numpy as np
import pytest

import wire
from fitd.v1 import dataset_pb2, job_pb2, model_pb2
from wire import CLASSIFIER, CLASSIFYING, Code, blobs, fails, inline, layer, sequential

X, Y = blobs()


def model(*layers):
    return {"model": {"json": sequential([4], *layers)}}


def x_is(**fields):
    return {"data": {"tensors": {"x": [fields], "y": [wire.tensor(Y[:1])]}}}


def data_is(x, y):
    return {"data": {"tensors": {"x": x, "y": y}}}


INVALID = {
    "no model": ({"model": None}, "model is missing"),
    "no data": ({"data": None}, "data is missing"),
    "empty validation data": ({"validation_data": {}}, "validation_data is missing"),
    "empty id": ({"model": {"id": ""}}, "id is missing"),
    "broken JSON": ({"model": {"json": CLASSIFIER[:-9]}}, "JSON"),
    "NUL in a string": ({"model": {"json": CLASSIFIER + "\0 more"}}, "NUL"),
    "unknown layer": (model(layer("Mystery", name="odd")), "Mystery"),
    "bad field": (model(layer("Dense", units=-3)), "units"),
    "unknown loss": ({"compile": {**CLASSIFYING, "loss": "regret"}}, "regret"),
    "unknown optimizer": ({"compile": {**CLASSIFYING, "optimizer": "eve"}}, "eve"),
    "no loss": ({"compile": None}, "loss"),
    "wrong input shape": ({"data": inline(X[:, :3], Y)}, "3)"),
    "wrong target shape": ({"data": inline(X, X)}, "4)"),
    "no targets": ({"data": inline(X)}, "target"),
    "no inputs": (data_is([], [wire.tensor(Y)]), "no input"),
    "unequal rows": ({"data": inline(X, Y[:5])}, "y[0]: it has 5 rows, and x[0] has 96"),
    "no rows": ({"data": inline(X[:0], Y[:0])}, "positive"),
    "a name twice": (data_is([wire.tensor(X, "a")] * 2, []), '"a" is used twice'),
    "too many tensors": (data_is([{"shape": [1], "values": [1]}] * 1025, []), "1024"),
    "no shape": (x_is(values=[1]), "x[0]: it needs a shape"),
    "negative size": (x_is(shape=[1, -4]), "-4"),
    "rank 9": (x_is(shape=[1] * 9), "rank 9"),
    "overflowing shape": (x_is(shape=[1, 2**40, 2**40]), "too large"),
    "unknown dtype": (x_is(shape=[1, 4], dtype=99), "dtype 99"),
    "short data": (x_is(shape=[1, 4], data=bytes(15)), "15 bytes"),
    "short values": (x_is(shape=[1, 4], values=[1]), "1 values"),
    "data and values": (x_is(shape=[1, 1], data=bytes(4), values=[1]), "both"),
    "fraction": (x_is(shape=[1], dtype="DATA_TYPE_INT32", values=[0.5]), "int32 cannot hold"),
    "too high": (x_is(shape=[1], dtype="DATA_TYPE_UINT8", values=[256]), "uint8 cannot hold"),
    "too large": (x_is(shape=[1], values=[1e39]), "float32 cannot hold"),
    "bad bool": (x_is(shape=[1], dtype="DATA_TYPE_BOOL", data=b"\2"), "0 or 1"),
    "negative epochs": ({"epochs": -1}, "epochs"),
    "huge batch": ({"batch_size": 2**40}, "batch_size"),
    "negative threads": ({"execution": {"threads": -1}}, "threads"),
    "split of 1": ({"validation_split": 1}, "validation_split"),
    "split of NaN": ({"validation_split": np.nan}, "validation_split"),
    "two validations": ({"validation_split": 0.5, "validation_data": inline(X, Y)}, "not both"),
}
MISSING = {
    "model": {"model": {"id": "../fitd.db"}},
    "job": {"model": {"job_id": "../fitd.db"}},
    "dataset": {"data": {"dataset_id": "../fitd.db"}},
}


def contents(server):
    jobs = server.jobs.ListJobs(job_pb2.ListJobsRequest(page_size=1)).jobs
    drafts = wire.stored_files(server, "incoming")
    return [job.id for job in jobs], wire.stored_files(server), drafts


@pytest.fixture
def unchanged(server):
    before = contents(server)
    yield server
    assert contents(server) == before


@pytest.mark.parametrize("case", INVALID)
def test_an_invalid_fit(unchanged, case):
    changes, words = INVALID[case]
    for call in (wire.fit, wire.submit):
        with fails(Code.INVALID_ARGUMENT, words):
            call(unchanged, **changes)


@pytest.mark.parametrize("noun", MISSING)
def test_an_unknown_id(unchanged, noun):
    with fails(Code.NOT_FOUND, f'no {noun} "../fitd.db"'):
        wire.fit(unchanged, **MISSING[noun])


def test_other_calls_on_a_job(unchanged):
    for call in (wire.get_job, wire.cancel, wire.wait, wire.delete_job):
        with fails(Code.NOT_FOUND, "nothing"):
            call(unchanged, "nothing")
    with fails(Code.INVALID_ARGUMENT, "after_sequence"):
        list(wire.watch(unchanged, "nothing", after=-1))
    with fails(Code.INVALID_ARGUMENT, "fit, evaluate or predict"):
        unchanged.jobs.SubmitJob(job_pb2.SubmitJobRequest())


def test_an_invalid_prediction(unchanged):
    with fails(Code.INVALID_ARGUMENT, "3)"):
        wire.predict(unchanged, {"json": CLASSIFIER}, X[:, :3])
    with fails(Code.INVALID_ARGUMENT, "batch_size"):
        wire.predict(unchanged, {"json": CLASSIFIER}, X, batch_size=-1)


@pytest.mark.parametrize("content", [b"{", b"[]", b"PK\3\4 and no more", b"\xff\xfe\0"])
def test_an_upload_that_is_no_model(unchanged, content):
    with fails(Code.INVALID_ARGUMENT):
        wire.upload_model(unchanged, content)


def test_an_upload_past_the_limit_is_refused_at_its_first_message(unchanged):
    with fails(Code.RESOURCE_EXHAUSTED, "--max-upload-size"):
        unchanged.models.UploadModel(iter([model_pb2.UploadModelRequest(size_bytes=2**41)]))
    header = {"raw": {"x": [{"shape": [2**20, 2**20]}]}}
    with fails(Code.RESOURCE_EXHAUSTED, "--max-upload-size"):
        unchanged.datasets.UploadDataset(iter([dataset_pb2.UploadDatasetRequest(header=header)]))


@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_fails_the_job_and_names_its_row(server, label):
    y = Y.copy()
    y[41] = label
    with fails(Code.INVALID_ARGUMENT, "row 41"):
        wire.fit(server, data=inline(X, y))
    job = wire.wait(server, wire.submit(server, data=inline(X, y)).id)
    assert (job.state, job.error.code, job.result_model_id) == (job_pb2.JOB_STATE_FAILED, 3, "")
    assert "row 41" in job.error.message


@pytest.mark.parametrize(
    ("request_bytes", "code", "words"),
    [
        pytest.param(b"\x0a\x7f", Code.INVALID_ARGUMENT, "not a valid fitd.v1.GetJob", id="cut"),
        pytest.param(b"\x0a\x02\xc0\x80", Code.INVALID_ARGUMENT, "UTF-8", id="overlong"),
        pytest.param(b"\x0a\x03\xed\xa0\x80", Code.INVALID_ARGUMENT, "UTF-8", id="surrogate"),
        pytest.param(b"\x78\x01", Code.INVALID_ARGUMENT, "no field 15", id="newer"),
        pytest.param(b"\x78\x01" * 2**20, Code.RESOURCE_EXHAUSTED, "too many fields", id="flood"),
    ],
)
def test_bytes_that_are_no_request(server, request_bytes, code, words):
    with fails(code, words):
        server.channel.unary_unary("/fitd.v1.JobService/GetJob")(request_bytes)


def test_calls_that_fit_no_method(server):
    with fails(Code.UNIMPLEMENTED, "/fitd.v1.JobService/Fi"):
        server.channel.unary_unary("/fitd.v1.JobService/Fi")(b"")
    with fails(Code.INVALID_ARGUMENT, "no request"):
        server.channel.stream_unary("/fitd.v1.JobService/GetJob")(iter([]))
    with fails(Code.UNIMPLEMENTED, "gzip"):
        request = job_pb2.GetJobRequest(job_id="a" * 10_000)
        server.jobs.GetJob(request, compression=grpc.Compression.Gzip)


@pytest.mark.parametrize("character", ["a", "%", "é", "🙂"])
def test_a_long_error_is_cut_to_what_a_stock_client_takes(server, character):
    request = job_pb2.GetJobRequest(job_id=character * 50_000).SerializeToString()
    with grpc.insecure_channel(server.address) as stock, fails(Code.NOT_FOUND, f"{character}..."):
        stock.unary_unary("/fitd.v1.JobService/GetJob")(request)


def test_the_limits_on_a_model_follow_their_flags(start_server):
    server = start_server("--max-json-size", "2K", "--max-json-depth", 9, "--max-nodes", 5)
    for text, limit in [
        (CLASSIFIER.ljust(2049), "2048"),
        ("[" * 10 + "]" * 10, "9"),
        (sequential([4], *[layer("Dense", units=3)] * 6), "5"),
    ]:
        with fails(Code.RESOURCE_EXHAUSTED, limit):
            wire.fit(server, model={"json": text})
    assert wire.final(wire.fit(server)).state == job_pb2.JOB_STATE_SUCCEEDED
