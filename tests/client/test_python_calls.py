"""The client's calls with no Keras object: forms of models and data, jobs, and errors."""

import json
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from grpc import StatusCode

import fitd
from fitd.v1 import dataset_pb2, model_pb2
from python_models import assert_close, dense_config, labelled_rows

X, Y = labelled_rows()
LARGE_ROWS = 100_000  # Too many to travel inside a request.
ENDLESS = 10**9
IDENTITY = {
    "class_name": "Sequential",
    "config": {"layers": [{"class_name": "Activation", "config": {"activation": "linear"}}]},
}


def dataset_ids(server):
    request = dataset_pb2.ListDatasetsRequest(page_size=1000)
    return {dataset.id for dataset in server.datasets.ListDatasets(request).datasets}


def test_an_evaluation_leaves_no_job(start_server):
    client = start_server().client
    assert client.evaluate(IDENTITY, X, X + 2, loss="mae", verbose=0) == pytest.approx(2)
    assert list(client.jobs()) == []


def test_every_form_of_model_and_data_trains_alike(client, tmp_path):
    text, path = json.dumps(dense_config()), tmp_path / "model.json"
    path.write_text(text)
    dataset = client.upload(X, Y)
    assert dataset.rows == len(X) and client.dataset(dataset.id) == dataset

    def losses(model, *data):
        return client.fit(model, *data, epochs=2, seed=3).history["loss"]

    expected = losses(dense_config(), X, Y)
    for model in (text, text + " " * (1 << 20), path, str(path)):
        assert losses(model, X, Y) == expected
    for data in ([dataset], [[X], [Y]], [X.tolist(), Y.tolist()]):
        assert losses(text, *data) == expected


def test_a_job_is_a_model(client, tmp_path):
    history = client.fit(dense_config(), X, Y, validation_data=(X[:9], Y[:9]))
    job = client.job(history.job.id)
    assert client.evaluate(job, X[:9], Y[:9])[0] == pytest.approx(history.history["val_loss"][0])
    path = job.download(tmp_path / "out.keras")
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_equal(client.predict(job, X), client.predict(path, X))


def test_compile_arguments_complete_a_bare_model(client):
    options = {
        "optimizer": {"class_name": "SGD", "config": {"learning_rate": 0.5}},
        "loss": "sparse_categorical_crossentropy",
        "metrics": ["accuracy"],
    }
    history = client.fit(dense_config(compiled=False), X, Y, epochs=20, seed=1, **options)
    assert history.history["accuracy"][-1] > 0.8


@pytest.mark.parametrize("rows", [5, LARGE_ROWS])
@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(np.float16),
        lambda x: x > 50,
        np.asfortranarray,
        lambda x: x[::-1, ::2],
    ],
)
def test_arrays_arrive_whatever_their_layout(client, rows, form):
    x = form(np.random.default_rng(0).integers(0, 100, (rows, 12)))
    result = client.predict(IDENTITY, x)
    assert result.dtype == np.float32
    np.testing.assert_equal(result, x.astype(np.float32))


def test_a_row_may_be_larger_than_a_message(client):
    x = labelled_rows(2, 300_000)[0]
    np.testing.assert_equal(client.predict(IDENTITY, x), x)


def test_threads_share_a_client(client):
    inputs = [X + i for i in range(8)]
    with ThreadPoolExecutor(4) as pool:
        assert_close(list(pool.map(lambda x: client.predict(IDENTITY, x), inputs)), inputs)


def test_events_tell_the_whole_story_and_resume(client):
    job = client.submit(dense_config(), X, Y, epochs=3)
    events = [event for event in job.events() if event.kind != "batch"]
    epochs = [event for event in events if event.kind == "epoch"]
    assert [event.epoch for event in epochs] == [0, 1, 2]
    assert [event.logs["loss"] for event in epochs] == job.wait().history["loss"]
    assert (events[-1].kind, events[-1].state, job.state) == ("state", "succeeded", "succeeded")
    rest = [event for event in job.events(after=epochs[0].sequence) if event.kind != "batch"]
    assert rest == events[events.index(epochs[0]) + 1 :]


def test_cancel_then_delete(client, tmp_path):
    job = client.submit(dense_config(), *labelled_rows(20_000), batch_size=1, epochs=ENDLESS)
    assert client.jobs()[0].id == job.id
    with pytest.raises(fitd.Error, match="no trained model"):
        job.download(tmp_path / "out.keras")
    assert not list(tmp_path.iterdir())
    job.cancel()
    with pytest.raises(fitd.Error) as raised:
        job.wait()
    assert (raised.value.code, job.state) == (StatusCode.CANCELLED, "cancelled")
    job.delete()
    with pytest.raises(fitd.Error, match="NOT_FOUND"):
        client.job(job.id)


def test_jobs_lists_past_the_first_page(start_server):
    client = start_server().client
    ids = [client.submit(dense_config(), X[:1], Y[:1]).id for _ in range(101)]
    assert [job.id for job in client.jobs()] == ids[::-1]


def test_ctrl_c_cancels_a_fit(client, monkeypatch):
    def interrupt(*arguments):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    monkeypatch.setattr("fitd._progress.Progress.update", interrupt)
    with pytest.raises(KeyboardInterrupt):
        client.fit(dense_config(), *labelled_rows(20_000), batch_size=1, epochs=ENDLESS)
    assert list(client.jobs()[0].events())[-1].state == "cancelled"


def test_a_watcher_outlasts_a_restart(start_server):
    server = start_server()
    with fitd.connect(server.address) as client:
        job = client.submit(dense_config(), *labelled_rows(20_000), batch_size=1, epochs=ENDLESS)
        events = job.events()
        seen = [next(events)]
        server.kill()
        server.start().client.job(job.id).cancel()
        seen += events
    sequences = [event.sequence for event in seen]
    assert sequences == sorted(set(sequences))
    assert seen[-1].state == server.client.job(job.id).state


def test_a_cancelled_watch_goes_on_unless_the_client_was_closed(server, monkeypatch):
    with fitd.connect(server.address) as client:
        job = client.submit(dense_config(), *labelled_rows(20_000), batch_size=1, epochs=ENDLESS)
        streams, watch = [], client._connection.jobs.WatchJob

        def remember(request):
            streams.append(watch(request))
            return streams[-1]

        monkeypatch.setattr(client._connection.jobs, "WatchJob", remember)
        events = job.events()
        first = next(events)
        streams[0].cancel()
        assert next(events).sequence > first.sequence
    with pytest.raises(fitd.Error, match="CANCELLED"):
        list(events)
    server.client.job(job.id).cancel()


def test_a_bad_model_is_found_before_data_is_uploaded(server, client):
    bad, before = dense_config(activation="no_such"), dataset_ids(server)
    assert client.check(dense_config()) == []
    assert [(p.layer, p.field) for p in client.check(bad)] == [("head", "activation")]
    x, y = labelled_rows(LARGE_ROWS, seed=7)
    for call, message in [
        (lambda: client.fit(bad, x, y), r"head.*no_such"),
        (lambda: client.evaluate(bad, x, y), r"head.*no_such"),
        (lambda: client.predict(bad, x), r"head.*no_such"),
        (lambda: client.submit_predict(bad, x), r"head.*no_such"),
        (lambda: client.fit(dense_config(), x, y, optimizer="no_such"), "no_such"),
        (lambda: client.fit(dense_config(compiled=False), x, y), "compile"),
    ]:
        with pytest.raises(fitd.Error, match=message):
            call()
    assert dataset_ids(server) == before


def test_a_calls_own_uploads_expire_unless_someone_keeps_them(start_server, tmp_path):
    server = start_server("--temporary-ttl", 2)
    path = tmp_path / "model.json"
    path.write_text(json.dumps(dense_config()))
    kept_before, kept_after, unkept = (labelled_rows(LARGE_ROWS, seed=i)[0] for i in range(3))
    kept = {server.client.upload(kept_before).id}
    for x in (kept_before, kept_after, unkept):
        server.client.predict(path, x)
    kept.add(server.client.upload(kept_after).id)
    time.sleep(3)
    server.restart()
    assert dataset_ids(server) == kept
    assert not server.models.ListModels(model_pb2.ListModelsRequest()).models


@pytest.mark.parametrize(
    ("options", "code", "message"),
    [
        ({"callbacks": [object()]}, "INVALID_ARGUMENT", "callbacks"),
        ({"class_weight": {"cat": 2.0}}, "INVALID_ARGUMENT", "class_weight"),
        ({"class_weight": {0: np.nan}}, "INVALID_ARGUMENT", "class 0 the weight nan"),
        ({"class_weight": {0: 2}, "sample_weight": np.ones(50)}, "INVALID_ARGUMENT", "not both"),
        ({"sample_weight": np.ones(49)}, "INVALID_ARGUMENT", "sample_weight has 49 rows"),
        ({"validation_data": (X, Y, np.ones(5))}, "INVALID_ARGUMENT", "sample_weight has 5 rows"),
        ({"initial_epoch": -1}, "INVALID_ARGUMENT", "initial_epoch"),
        ({"steps_per_epoch": 0}, "INVALID_ARGUMENT", "steps_per_epoch"),
        ({"validation_steps": 2**40}, "INVALID_ARGUMENT", "validation_steps"),
        ({"validation_freq": [0]}, "INVALID_ARGUMENT", "validation_freq"),
        ({"shuffle": "rows"}, "INVALID_ARGUMENT", "shuffle"),
        ({"x": iter([X])}, "INVALID_ARGUMENT", "must be left out"),
        ({"epochs": 0}, "INVALID_ARGUMENT", "epochs"),
        ({"batch_size": 1.5}, "INVALID_ARGUMENT", "batch_size"),
        ({"seed": -1}, "INVALID_ARGUMENT", "seed"),
        ({"verbose": 3}, "INVALID_ARGUMENT", "verbose"),
        ({"validation_split": 1}, "INVALID_ARGUMENT", "validation_split"),
        ({"metrics": "accuracy"}, "INVALID_ARGUMENT", "metrics"),
        ({"y": Y[:-1]}, "INVALID_ARGUMENT", "x has 50 and y has 49"),
        ({"y": Y.astype(str)}, "INVALID_ARGUMENT", "y has dtype"),
        ({"x": [[1, 2], [3]]}, "INVALID_ARGUMENT", "x is not an array"),
        ({"x": X[:0]}, "INVALID_ARGUMENT", "at least one row"),
        ({"x": X[:, :3]}, "INVALID_ARGUMENT", "shape"),
        ({"model": 5}, "INVALID_ARGUMENT", "model must be"),
        ({"model": '{"class_name": '}, "INVALID_ARGUMENT", "JSON"),
        ({"model": "no/such.keras"}, "NOT_FOUND", "no/such.keras"),
    ],
)
def test_bad_arguments_are_named(client, options, code, message):
    with pytest.raises(fitd.Error, match=message) as raised:
        client.fit(**{"model": dense_config(), "x": X, "y": Y, **options})
    assert raised.value.code == StatusCode[code]


def test_no_call_ignores_an_argument(client):
    defaults = {"callbacks": [], "class_weight": None, "initial_epoch": 0, "validation_freq": 1}
    assert client.fit(dense_config(), X, Y, **defaults).epoch == [0]
    for call in (client.evaluate, client.predict):
        with pytest.raises(fitd.Error, match="steps must be at least 1"):
            call(dense_config(), X, steps=0)
    for call in (client.fit, client.submit, client.evaluate, client.predict):
        with pytest.raises(TypeError, match="epocs"):
            call(dense_config(), X, epocs=1)


def test_an_absent_server_is_named():
    with socket.socket() as reserved:  # Bound but not listening, so it refuses.
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with fitd.connect(address) as client, pytest.raises(fitd.Error, match=address) as raised:
            client.jobs()
    assert raised.value.code == StatusCode.UNAVAILABLE
