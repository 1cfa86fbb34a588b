"""Requests and small models for tests that speak to the server through its raw stubs."""

import json
import time
from contextlib import contextmanager

import grpc
import numpy as np
import pytest

from fitd.v1 import dataset_pb2, job_pb2, model_pb2, predict_pb2, tensor_pb2

Code = grpc.StatusCode
MIB = 1 << 20
ENDLESS = 10**9  # epochs


def layer(kind, **config):
    return {"class_name": kind, "config": config}


def sequential(shape, *layers, name="net"):
    first = layer("InputLayer", batch_shape=[None, *shape])
    return json.dumps(layer("Sequential", name=name, layers=[first, *layers]))


IDENTITY = sequential([1], layer("Dense", units=1, use_bias=False, kernel_initializer="ones"))
STANDSTILL = {"optimizer": json.dumps(layer("SGD", learning_rate=0.0)), "loss": "mae"}
CLASSIFIER = sequential(
    [4],
    layer("Dense", units=16, activation="relu"),
    layer("Dropout", rate=0.25),
    layer("Dense", units=3, activation="softmax"),
)
CLASSIFYING = {
    "optimizer": "adam",
    "loss": "sparse_categorical_crossentropy",
    "metrics": ["accuracy"],
}


def blobs(rows=96, seed=0):
    """Three classes that CLASSIFIER can tell apart."""
    random = np.random.default_rng(seed)
    y = random.integers(0, 3, rows)
    return (3 * np.eye(3, 4)[y] + random.normal(size=(rows, 4))).astype("float32"), y


def spec(array, name=""):
    return {"name": name, "dtype": f"DATA_TYPE_{array.dtype.name.upper()}", "shape": array.shape}


def tensor(array, name=""):
    return {**spec(array, name), "data": array.tobytes()}


def inline(x, y=None):
    return {"tensors": {"x": [tensor(x)], "y": [] if y is None else [tensor(y)]}}


def to_array(message):
    dtype = tensor_pb2.DataType.Name(message.dtype).removeprefix("DATA_TYPE_").lower()
    return np.frombuffer(message.data, dtype).reshape(message.shape)


def pieces(content, size):
    return [content[at : at + size] for at in range(0, len(content), size)]


def dataset_messages(x, y=None, chunk=MIB, **first):
    arrays = [x] if y is None else [x, y]
    header = {"raw": {"x": [spec(x)], "y": [spec(array) for array in arrays[1:]]}}
    content = b"".join(array.tobytes() for array in arrays)
    rest = [dataset_pb2.UploadDatasetRequest(chunk=piece) for piece in pieces(content, chunk)]
    return [dataset_pb2.UploadDatasetRequest(header=header, **first), *rest]


def upload_dataset(server, x, y=None, **options):
    return server.datasets.UploadDataset(iter(dataset_messages(x, y, **options))).dataset


def model_messages(content, chunk=MIB, **first):
    content = content.encode() if isinstance(content, str) else content
    rest = [model_pb2.UploadModelRequest(chunk=piece) for piece in pieces(content, chunk)]
    return [model_pb2.UploadModelRequest(size_bytes=len(content), **first), *rest]


def upload_model(server, content, **options):
    return server.models.UploadModel(iter(model_messages(content, **options))).model


def download(server, model_id, offset=0):
    request = model_pb2.DownloadModelRequest(model_id=model_id, offset=offset)
    return b"".join(response.chunk for response in server.models.DownloadModel(request))


def fit_request(**changes):
    fields = {"model": {"json": CLASSIFIER}, "compile": CLASSIFYING, "data": inline(*blobs())}
    return job_pb2.FitRequest(**{**fields, **changes})


def fit(server, **changes):
    """The events of a whole fit."""
    return [response.event for response in server.jobs.Fit(fit_request(**changes))]


def submit(server, **changes):
    return server.jobs.SubmitJob(job_pb2.SubmitJobRequest(fit=fit_request(**changes))).job


def submit_endless(server, **changes):
    """A fit that only a cancel ends, with epochs that take long enough not to flood the disk."""
    long = {"data": inline(*blobs(2000)), "batch_size": 1, "epochs": ENDLESS}
    return submit(server, **{**long, **changes})


def watch(server, job_id, after=0):
    call = server.jobs.WatchJob(job_pb2.WatchJobRequest(job_id=job_id, after_sequence=after))
    try:
        yield from (response.event for response in call)
    finally:
        call.cancel()


def watch_until(server, job_id, kind, count=1):
    """The job's events, up to the `count`th of that kind."""
    events = []
    for event in watch(server, job_id):
        events.append(event)
        count -= event.HasField(kind)
        if count == 0:
            return events
    raise AssertionError(f"the job ended early: {events[-1]}")


def wait(server, job_id):
    return final(list(watch(server, job_id)))


def get_job(server, job_id):
    return server.jobs.GetJob(job_pb2.GetJobRequest(job_id=job_id)).job


def cancel(server, job_id):
    server.jobs.CancelJob(job_pb2.CancelJobRequest(job_id=job_id))
    return wait(server, job_id)


def delete_job(server, job_id):
    server.jobs.DeleteJob(job_pb2.DeleteJobRequest(job_id=job_id))


def predict(server, model, x, **options):
    request = predict_pb2.PredictRequest(model=model, data=inline(x), **options)
    (output,) = server.predictions.Predict(request).outputs
    return to_array(output)


def of_kind(events, kind):
    return [getattr(event, kind) for event in events if event.HasField(kind)]


def final(events):
    return events[-1].state.job


def states(events):
    names = [job_pb2.JobState.Name(event.job.state) for event in of_kind(events, "state")]
    return [name.removeprefix("JOB_STATE_") for name in names]


def logs(message):
    return {metric.name: metric.value for metric in message.logs}


def history(events):
    return [logs(epoch) for epoch in of_kind(events, "epoch")]


def stored_files(server, folder="files"):
    return {path.name for path in (server.data_dir / folder).iterdir()}


def eventually(condition):
    """pytest's time-out ends the wait if the condition never holds."""
    while not condition():
        time.sleep(0.01)


@contextmanager
def fails(code, *words):
    with pytest.raises(grpc.RpcError) as caught:
        yield
    details = caught.value.details()
    assert caught.value.code() == code, details
    for word in words:
        assert word in details


def narrow_channel(server):
    """A connection of its own, which takes in only a little more than its client has read."""
    options = {"use_local_subchannel_pool": 1, "http2.bdp_probe": 0, "http2.lookahead_bytes": 1024}
    return grpc.insecure_channel(server.address, [(f"grpc.{k}", v) for k, v in options.items()])
