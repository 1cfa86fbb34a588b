"""Fits and evaluations: their events, their results, and what can be done to a job."""

import itertools
import zipfile
from io import BytesIO

import numpy as np
import pytest

import wire
from fitd.v1 import dataset_pb2, job_pb2, job_pb2_grpc, model_pb2
from wire import CLASSIFIER, CLASSIFYING, IDENTITY, STANDSTILL, Code, blobs, fails, inline


def test_a_fit_streams_its_events_in_order_and_learns(server):
    events = wire.fit(server, epochs=30, batch_size=8, validation_split=0.25, execution={"seed": 1})
    job = wire.final(events)

    assert wire.states(events) == ["QUEUED", "RUNNING", "SUCCEEDED"]
    assert all(a.sequence < b.sequence for a, b in itertools.pairwise(events))
    assert {event.job_id for event in events} == {job.id}
    epochs = wire.of_kind(events, "epoch")
    assert [(e.epoch, e.epochs, e.batches) for e in epochs] == [(i, 30, 9) for i in range(30)]
    first, *_, last = wire.history(events)
    assert set(last) == {"loss", "accuracy", "val_loss", "val_accuracy"}
    assert last["loss"] < first["loss"] / 2
    assert any("steps_per_execution" in log.message for log in wire.of_kind(events, "log"))

    assert job == wire.get_job(server, job.id)
    assert (job.kind, job.model_name, wire.logs(job)) == (job_pb2.JOB_KIND_FIT, "net", last)
    assert (job.progress.epoch, job.progress.batch) == (29, 8)
    assert job.device and job.execution.threads and job.execution.steps_per_execution
    times = [time.ToNanoseconds() for time in (job.create_time, job.start_time, job.end_time)]
    assert 0 < times[0] <= times[1] <= times[2]
    archive = zipfile.ZipFile(BytesIO(wire.download(server, job.result_model_id)))
    assert {"config.json", "model.weights.h5"} <= set(archive.namelist())


def test_an_evaluation_agrees_with_validation_and_with_predictions(server):
    x, y = blobs(50, seed=1)
    fitted = wire.final(wire.fit(server, epochs=2, validation_data=inline(x, y)))
    request = job_pb2.EvaluateRequest(model={"job_id": fitted.id}, data=inline(x, y))
    job = wire.final([response.event for response in server.jobs.Evaluate(request)])

    assert (job.kind, job.result_model_id) == (job_pb2.JOB_KIND_EVALUATE, "")
    assert wire.logs(job)["loss"] == pytest.approx(wire.logs(fitted)["val_loss"], rel=1e-6)
    chances = wire.predict(server, {"id": fitted.result_model_id}, x)
    loss = -np.log(chances[np.arange(50), y]).mean()
    accuracy = (chances.argmax(1) == y).mean()
    assert wire.logs(job) == pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-5)

    queued = server.jobs.SubmitJob(job_pb2.SubmitJobRequest(evaluate=request)).job
    assert wire.logs(wire.wait(server, queued.id)) == wire.logs(job)
    with fails(Code.FAILED_PRECONDITION, job.id, "no trained model"):
        wire.predict(server, {"job_id": job.id}, x)


def test_the_reported_options_repeat_a_fit_and_stored_inputs_match_inline_ones(server):
    first, other = wire.final(wire.fit(server)), wire.final(wire.fit(server))
    again = wire.fit(
        server,
        model={"id": wire.upload_model(server, CLASSIFIER).id},
        data={"dataset_id": wire.upload_dataset(server, *blobs(), chunk=101).id},
        execution=first.execution,
    )
    assert wire.final(again).result_model_id == first.result_model_id != other.result_model_id


def test_shuffling_is_on_unless_it_is_turned_off(server):
    def result(**options):
        return wire.final(wire.fit(server, execution={"seed": 0}, **options)).result_model_id

    assert result() == result(shuffle=True) != result(shuffle=False)


def outcome(server, steps, unrolled, **options):
    execution = {"seed": 5, "steps_per_execution": steps, "unrolled_steps_per_execution": unrolled}
    events = wire.fit(server, execution=execution, **options)
    return wire.history(events), wire.final(events).result_model_id


def test_any_steps_per_execution_and_unrolling_give_the_same_bits(server):
    options = {"epochs": 2, "batch_size": 6, "validation_split": 0.2}  # 12 batches and 4 rows
    expected = outcome(server, 1, 1, **options)
    for pair in itertools.product([0, 2, 5, 13, 100], [0, 1, 3, 4, 50]):
        assert outcome(server, *pair, **options) == expected, pair


def test_executions_stop_at_the_epoch_boundary(server):
    options = {
        "data": inline(*blobs(28)),
        "validation_data": inline(*blobs(12, seed=1)),
        "batch_size": 4,
        "epochs": 2,
    }
    expected = outcome(server, 2, 0, **options)
    assert outcome(server, 7, 0, **options) == outcome(server, 100, 0, **options) == expected

    # Each update takes the kernel down by exactly the rate, so the kernel counts them.
    counting = {"optimizer": '{"class_name": "SGD", "config": {"learning_rate": 0.0625}}'}
    ones = np.ones((7, 1), "float32")
    for steps in (2, 7, 100):
        _, model = outcome(
            server,
            steps,
            0,
            model={"json": IDENTITY},
            compile={**STANDSTILL, **counting},
            data=inline(ones, -ones),
            validation_data=inline(ones[:3], ones[:3]),
            batch_size=1,
            epochs=2,
        )
        assert wire.predict(server, {"id": model}, ones[:1]) == 1 - 14 * 0.0625


def test_the_last_execution_runs_the_steps_that_are_left(server):
    x = np.arange(10, dtype="float32").reshape(10, 1)
    events = wire.fit(
        server,
        model={"json": IDENTITY},
        compile=STANDSTILL,
        data=inline(x, 0 * x),
        batch_size=1,
        shuffle=False,
        execution={"steps_per_execution": 4, "yield_every": "YIELD_EVERY_BATCH"},
    )
    batches = [(b.batch + 1, wire.logs(b)["loss"]) for b in wire.of_kind(events, "batch")]
    assert batches == [(4, 1.5), (8, 3.5), (10, 4.5)]


def test_a_watcher_replays_from_any_sequence_number(server):
    job = wire.submit(server, epochs=3)
    assert job.state == job_pb2.JOB_STATE_QUEUED
    stored = [event for event in wire.watch(server, job.id) if not event.HasField("batch")]
    for seen, event in enumerate(stored, 1):
        rest = wire.watch(server, job.id, after=event.sequence)
        assert [e for e in rest if not e.HasField("batch")] == stored[seen:]


def test_a_watcher_that_stops_reading_holds_nothing_up_and_misses_no_epoch(server):
    x = np.ones((1000, 1), "float32")
    request = wire.fit_request(
        model={"json": IDENTITY},
        compile=STANDSTILL,
        data=inline(x, x),
        batch_size=1,
        epochs=100,
        execution={"yield_every": "YIELD_EVERY_BATCH"},
    )
    with wire.narrow_channel(server) as channel:
        call = job_pb2_grpc.JobServiceStub(channel).Fit(request)
        events = [next(call).event]
        assert wire.wait(server, events[0].job_id).state == job_pb2.JOB_STATE_SUCCEEDED
        events += [response.event for response in call]

    assert [epoch.epoch for epoch in wire.of_kind(events, "epoch")] == list(range(100))
    assert all(a.sequence < b.sequence for a, b in itertools.pairwise(events))
    assert events[-1].sequence > 100_000
    assert len(wire.of_kind(events, "batch")) < 1000


def test_cancelling_ends_a_running_job_and_a_queued_one(start_server):
    server = start_server("--workers", 1)
    call = server.jobs.Fit(wire.fit_request(data=inline(*blobs(2000)), epochs=wire.ENDLESS))
    running = next(response.event.job_id for response in call if response.event.HasField("batch"))
    queued = wire.submit(server, execution={"priority": -1})
    assert wire.get_job(server, running).progress.batches == 63

    assert wire.cancel(server, queued.id).state == job_pb2.JOB_STATE_CANCELLED
    assert wire.states(list(wire.watch(server, queued.id))) == ["QUEUED", "CANCELLED"]
    assert wire.get_job(server, running).state == job_pb2.JOB_STATE_RUNNING
    assert wire.cancel(server, running).state == job_pb2.JOB_STATE_CANCELLED
    with fails(Code.CANCELLED, running):
        list(call)

    finished = wire.final(wire.fit(server))
    assert wire.cancel(server, finished.id) == finished


def test_a_job_outlives_its_call(server):
    call = server.jobs.Fit(wire.fit_request(epochs=50))
    job_id = next(call).event.job_id
    call.cancel()
    assert wire.wait(server, job_id).state == job_pb2.JOB_STATE_SUCCEEDED


def test_what_a_job_needs_cannot_be_deleted(start_server):
    server = start_server()
    model = wire.upload_model(server, CLASSIFIER).id
    dataset = wire.upload_dataset(server, *blobs(2000)).id
    job = wire.submit_endless(server, model={"id": model}, data={"dataset_id": dataset})
    deletions = [
        lambda: server.models.DeleteModel(model_pb2.DeleteModelRequest(model_id=model)),
        lambda: server.datasets.DeleteDataset(dataset_pb2.DeleteDatasetRequest(dataset_id=dataset)),
        lambda: wire.delete_job(server, job.id),
    ]
    for delete in deletions:
        with fails(Code.FAILED_PRECONDITION, job.id, "unfinished"):
            delete()

    wire.cancel(server, job.id)
    for delete in deletions:
        delete()
        with fails(Code.NOT_FOUND):
            delete()
    assert wire.stored_files(server) == set()


def test_deleting_a_job_removes_the_files_that_nothing_else_holds(start_server):
    server = start_server()
    twins = [wire.final(wire.fit(server, execution={"seed": 1})) for _ in range(2)]
    result = twins[0].result_model_id
    assert len(wire.stored_files(server)) == 3  # the JSON, the tensors and the result
    with fails(Code.FAILED_PRECONDITION, "result of job"):
        server.models.DeleteModel(model_pb2.DeleteModelRequest(model_id=result))

    wire.delete_job(server, twins[0].id)
    content = wire.download(server, result)
    wire.delete_job(server, twins[1].id)
    assert wire.stored_files(server) == set()
    with fails(Code.NOT_FOUND, result):
        wire.download(server, result)
    with fails(Code.NOT_FOUND, twins[1].id):
        list(wire.watch(server, twins[1].id))

    job = wire.final(wire.fit(server, execution={"seed": 1}))
    assert wire.upload_model(server, content).id == result
    wire.delete_job(server, job.id)
    assert wire.stored_files(server) == {result}


def test_a_job_keeps_the_result_that_it_starts_from(start_server):
    server = start_server()
    first = wire.final(wire.fit(server))
    second = wire.submit_endless(server, model={"job_id": first.id})
    wire.delete_job(server, first.id)
    assert first.result_model_id in wire.stored_files(server)
    wire.cancel(server, second.id)
    assert first.result_model_id not in wire.stored_files(server)


def test_a_full_queue_refuses_a_job(start_server):
    server = start_server("--max-jobs", 1)
    wire.submit_endless(server)
    with fails(Code.RESOURCE_EXHAUSTED, "--max-jobs"):
        wire.submit(server)


def test_a_job_that_can_never_fit_fails_with_both_figures(start_server):
    server = start_server("--memory-limit", "1M")
    wide = wire.sequential([4], wire.layer("Dense", units=100_000, activation="softmax"))
    with fails(Code.RESOURCE_EXHAUSTED, "needs", str(wire.MIB)):
        wire.fit(server, model={"json": wide}, compile=CLASSIFYING)
