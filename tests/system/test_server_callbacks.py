"""Callbacks as any language has them, and jobs that wait for their client."""

import json
import subprocess

import pytest

import wire
from fitd.v1 import job_pb2, model_pb2
from harness import BIN
from wire import Code, fails, layer

GOES_ON = "so the job goes on without the client's callbacks"


def callback(kind, **config):
    return json.dumps(layer(kind, **config))


def submit_waiting(server, epochs=2, **config):
    """The job, once it waits for its first answer, and that call's event."""
    job = wire.submit(server, epochs=epochs, callbacks=[callback("ClientCallback", **config)])
    return job, wire.watch_until(server, job.id, "call")[-1]


def answer(server, event, **fields):
    request = job_pb2.AnswerCallRequest(job_id=event.job_id, sequence=event.sequence, **fields)
    server.jobs.AnswerCall(request)


def warnings(events):
    return [
        log.message for log in wire.of_kind(events, "log") if log.level == job_pb2.LOG_LEVEL_WARNING
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("RemoteMonitor", '"RemoteMonitor" is unknown'),
        ("{", "not valid JSON"),
        ("", "is unknown"),
        ('{"config": {}}', "class_name"),
        (callback("EarlyStopping", patiense=1), "patiense: this field is unknown"),
        (callback("EarlyStopping", patience=-1), "patience: must be an integer"),
        (callback("EarlyStopping", monitor="score"), "mode: must be min or max"),
        (callback("ReduceLROnPlateau", factor=1), "factor: must be below 1"),
        (callback("ModelCheckpoint", filepath="/tmp/a.keras"), "filepath: this field is unknown"),
        (callback("ModelCheckpoint", save_freq=0), "save_freq"),
        (callback("LearningRateScheduler", learning_rates=[0.1, 0.1]), "each of the 1 epochs"),
        (callback("LearningRateScheduler", learning_rates=["fast"]), "list of numbers"),
        (callback("ClientCallback", timeout=0), "timeout"),
    ],
)
def test_a_bad_callback_is_refused_by_name(server, text, message):
    with fails(Code.INVALID_ARGUMENT, "callbacks[1]", message):
        wire.submit(server, callbacks=["TerminateOnNaN", text])


def test_callbacks_are_limited(server):
    with fails(Code.INVALID_ARGUMENT, "65 callbacks"):
        wire.submit(server, callbacks=["TerminateOnNaN"] * 65)
    with fails(Code.INVALID_ARGUMENT, "longer than"):
        wire.submit(server, callbacks=["a" * (wire.MIB + 1)])


def test_checkpoints_go_with_their_job(start_server):
    server = start_server()
    callbacks = [
        callback("ModelCheckpoint", save_freq=4),
        callback("ModelCheckpoint", overwrite=True),
    ]
    events = wire.fit(server, epochs=3, callbacks=callbacks)
    saved = [
        (c.callback, c.progress.epoch, c.progress.batch) for c in wire.of_kind(events, "checkpoint")
    ]
    assert saved == [(1, 0, 2), (0, 1, 0), (1, 1, 2), (0, 2, 1), (1, 2, 2)]
    ids = [checkpoint.model_id for checkpoint in wire.of_kind(events, "checkpoint")]
    server.restart()
    kept = {model.id for model in server.models.ListModels(model_pb2.ListModelsRequest()).models}
    assert kept == {ids[1], ids[3], ids[4], wire.final(events).result_model_id}
    assert wire.predict(server, {"id": ids[1]}, wire.blobs(2)[0]).shape == (2, 3)
    with fails(Code.FAILED_PRECONDITION, "a checkpoint of job"):
        server.models.DeleteModel(model_pb2.DeleteModelRequest(model_id=ids[1]))
    wire.delete_job(server, wire.final(events).id)
    assert not wire.stored_files(server)


def test_answers_steer_the_job(server):
    request = wire.fit_request(epochs=9, callbacks=[callback("ClientCallback", model=True)])
    events = []
    for response in server.jobs.Fit(request):
        events.append(event := response.event)
        if event.call.hook == job_pb2.HOOK_EPOCH_BEGIN:
            with fails(Code.INVALID_ARGUMENT, "only at an epoch's end"):
                answer(server, event, logs=[{"name": "score", "value": 1}])
            with fails(Code.INVALID_ARGUMENT, "finite"):
                answer(server, event, learning_rate=float("nan"))
            answer(server, event, learning_rate=0.25)
        elif event.call.hook == job_pb2.HOOK_EPOCH_END:
            assert event.call.learning_rate == 0.25
            assert wire.download(server, event.call.model_id).startswith(b"PK")
            last = event.call.progress.epoch == 1
            answer(server, event, stop_training=last, logs=[{"name": "score", "value": 7}])
            with fails(Code.FAILED_PRECONDITION, "does not wait"):
                answer(server, event)
    assert [logs["score"] for logs in wire.history(events)] == [7, 7]
    assert not warnings(events)
    with fails(Code.NOT_FOUND):
        wire.download(server, wire.of_kind(events, "call")[1].model_id)


def test_a_waiting_job_lends_its_worker_and_takes_it_back(start_server):
    server = start_server("--workers", 1)
    job, call = submit_waiting(server, epochs=1)
    assert wire.history(wire.fit(server))
    endless = wire.submit_endless(server)
    wire.watch_until(server, endless.id, "batch")
    answer(server, call)
    answer(server, wire.watch_until(server, job.id, "call", 2)[-1])
    assert wire.wait(server, job.id).state == job_pb2.JOB_STATE_SUCCEEDED
    assert wire.cancel(server, endless.id).state == job_pb2.JOB_STATE_CANCELLED


def test_a_woken_job_takes_its_cores_back(server):
    everything = {"execution": {"threads": 1024}}
    job = wire.submit(server, callbacks=["ClientCallback"], **everything)
    call = wire.watch_until(server, job.id, "call")[-1]
    endless = wire.submit_endless(server, **everything)
    wire.watch_until(server, endless.id, "batch")
    answer(server, call)
    answer(server, wire.watch_until(server, job.id, "call", 2)[-1])
    assert wire.wait(server, job.id).state == job_pb2.JOB_STATE_SUCCEEDED
    wire.cancel(server, endless.id)


def test_a_job_goes_on_after_the_time_out(server):
    job, call = submit_waiting(server, timeout=0.05)
    events = list(wire.watch(server, job.id))
    assert warnings(events) == [f"the client did not answer in time, {GOES_ON}"]
    assert (len(wire.history(events)), len(wire.of_kind(events, "call"))) == (2, 1)
    with fails(Code.FAILED_PRECONDITION, "does not wait"):
        answer(server, call, stop_training=True)


def test_a_job_goes_on_when_its_client_has_gone(server):
    stopping = callback("EarlyStopping", monitor="accuracy", min_delta=1, patience=2)
    stream = server.jobs.Fit(
        wire.fit_request(epochs=wire.ENDLESS, callbacks=["ClientCallback", stopping])
    )
    call = next(response.event for response in stream if response.event.HasField("call"))
    stream.cancel()
    events = list(wire.watch(server, call.job_id))
    assert warnings(events) == [f"the client has gone away, {GOES_ON}"]
    assert wire.of_kind(events, "epoch")[-1].callbacks[1].stopped_epoch == 2
    assert wire.states(events)[-1] == "SUCCEEDED"


def test_a_waiting_job_can_be_cancelled(server):
    job, call = submit_waiting(server)
    assert wire.cancel(server, job.id).state == job_pb2.JOB_STATE_CANCELLED
    with fails(Code.FAILED_PRECONDITION, "does not wait"):
        answer(server, call)
    wire.delete_job(server, job.id)
    with fails(Code.NOT_FOUND):
        answer(server, call)


@pytest.mark.parametrize("end", ["stop", "kill"])
def test_a_call_stays_open_through_a_restart_and_answers_are_remembered(start_server, end):
    def steer(server, restarts):
        callbacks = [
            callback("ClientCallback", model=True),
            callback("EarlyStopping", monitor="score", mode="min", patience=2),
        ]
        job = wire.submit(server, epochs=9, callbacks=callbacks, execution={"seed": 1})
        events, count = [], 0
        while not events or not wire.final(events).HasField("end_time"):
            events.append(next(wire.watch(server, job.id, events[-1].sequence if events else 0)))
            if not events[-1].HasField("call"):
                continue
            call, count = events[-1].call, count + 1
            if count in restarts:
                getattr(server, end)()
                server.start()
            logs = [{"name": "score", "value": count}] if call.model_id else []
            assert not logs or wire.download(server, call.model_id)
            answer(server, events[-1], learning_rate=0.1 / count, logs=logs)
        assert count == 6
        return wire.history(events), wire.final(events).result_model_id

    server = start_server("--max-crashes", 4)
    assert steer(server, restarts=(1, 4, 5)) == steer(server, restarts=())


def test_fitctl_passes_arguments_and_callbacks(server, tmp_path):
    def fitctl(*arguments):
        command = [BIN / "fitctl", "--server", server.address, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    model, data = (
        wire.upload_model(server, wire.CLASSIFIER).id,
        wire.upload_dataset(server, *wire.blobs()).id,
    )
    scheduler = callback("LearningRateScheduler", learning_rates=[0.5, 0.25])
    flags = "--optimizer sgd --loss sparse_categorical_crossentropy --seed 1 --batch-size 8"
    flags += " --epochs 4 --initial-epoch 1 --steps-per-epoch 3 --class-weight 0:2,2:0.5"
    flags += " --validation-split 0.25 --validation-steps 2 --validation-epochs 2,4"
    shown = fitctl(
        "fit", model, data, *flags.split(), "--callback", scheduler, "--callback", "ModelCheckpoint"
    )
    events = list(wire.watch(server, shown.split()[1]))
    expected = wire.fit(
        server,
        compile={"optimizer": "sgd", "loss": "sparse_categorical_crossentropy"},
        execution={"seed": 1},
        batch_size=8,
        epochs=4,
        initial_epoch=1,
        steps_per_epoch=3,
        class_weight={0: 2, 2: 0.5},
        validation_split=0.25,
        validation_steps=2,
        validation_epochs=[2, 4],
        callbacks=[scheduler],
    )
    assert wire.history(events) == wire.history(expected)
    assert [logs["learning_rate"] for logs in wire.history(events)] == [0.5, 0.25, 0.25]
    checkpoint = wire.of_kind(events, "checkpoint")[0].model_id
    assert f"Epoch 2/4 - checkpoint after batch 3: {checkpoint}" in shown
    fitctl("download", checkpoint, "-o", tmp_path / "saved.keras")
    assert (tmp_path / "saved.keras").read_bytes() == wire.download(server, checkpoint)
    assert (
        len(fitctl("predict", checkpoint, data, "--steps", 2, "--batch-size", 3).splitlines()) == 6
    )
