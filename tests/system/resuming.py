"""Jobs that are interrupted at places of the test's choosing, since they wait there for it."""

import json
import sqlite3
from contextlib import closing

import numpy as np

import wire
from fitd.v1 import job_pb2
from wire import layer, sequential

ALWAYS = ("--checkpoint-interval", 1e-9)


def configured(kind, **config):
    return json.dumps(layer(kind, **config))


def every_kind_of_state(**changes):
    """A fit with frozen, carried and moving variables, and callbacks that all have work to do."""
    random = np.random.default_rng(0)
    x, y = random.normal(size=(48, 3, 2)).astype("f"), random.integers(0, 2, (48, 1)).astype("f")
    layers = [
        layer("InputLayer", batch_shape=[4, 3, 2]),
        layer("Dense", units=4, trainable=False),
        layer("GRU", units=4, stateful=True),
        layer("BatchNormalization"),
        layer("Dropout", rate=0.3),
        layer("Dense", units=1, activation="sigmoid"),
    ]
    never_better = {"monitor": "val_loss", "min_delta": 9}
    fields = {
        "model": {"json": json.dumps(layer("Sequential", layers=layers))},
        "compile": {
            "optimizer": configured("Adam", learning_rate=0.05, use_ema=True),
            "loss": "binary_crossentropy",
            "metrics": ["accuracy", "auc"],
        },
        "data": wire.inline(x, y),
        "batch_size": 4,
        "epochs": 9,
        "steps_per_epoch": 6,
        "validation_split": 0.25,
        "execution": {"seed": 1, "threads": 1, "steps_per_execution": 2},
        "callbacks": [
            configured("ReduceLROnPlateau", patience=2, **never_better),
            configured("ModelCheckpoint", save_freq=7),
            configured("ClientCallback", batches=True),
            configured("EarlyStopping", patience=3, restore_best_weights=True, **never_better),
        ],
    }
    return fields | changes


def with_frozen_layers():
    x = np.random.default_rng(0).normal(size=(1003, 64)).astype("f")
    stack = [layer("Dense", units=64, trainable=False), layer("Dropout", rate=0.2)]
    return {
        "model": {"json": sequential([64], *stack, layer("Dense", units=3, activation="softmax"))},
        "data": wire.inline(x, np.arange(len(x)) % 3),
        "batch_size": 16,
        "epochs": 2,
        "validation_split": 0.3,
        "execution": {"seed": 1, "threads": 1, "steps_per_execution": 7},
        "callbacks": [configured("ClientCallback", batches=True)],
    }


def dense(units):
    return {"json": sequential([4], layer("Dense", units=units), layer("Dense", units=3))}


def follow(server, job_id, interrupt=None, after=0):
    """Answers the job's calls and gives its events. `interrupt(call)` may restart the server."""
    events = []
    while not events or not wire.final(events).HasField("end_time"):
        for event in wire.watch(server, job_id, events[-1].sequence if events else after):
            events.append(event)
            if not event.HasField("call"):
                continue
            process = server.process
            if interrupt:
                interrupt(event.call)
            answer(server, event)
            if server.process is not process:
                break
    return events


def answer(server, event, **fields):
    request = job_pb2.AnswerCallRequest(job_id=event.job_id, sequence=event.sequence, **fields)
    server.jobs.AnswerCall(request)


def follow_to_epoch(server, job_id, epoch):
    """Answers the calls before that epoch, and gives the event of its first one."""
    for event in wire.watch(server, job_id):
        if event.HasField("call") and event.call.progress.epoch == epoch:
            return event
        if event.HasField("call"):
            answer(server, event)
    raise AssertionError("the job ended before that epoch")


def lines(events):
    return [log.message for log in wire.of_kind(events, "log")]


def resumes(events):
    return [line for line in lines(events) if line.startswith("resuming")]


def story(events):
    """All that a job tells and gives that a restart must not change."""

    def place(kind):
        return [
            (e.hook, e.progress.epoch, e.progress.batch, wire.logs(e.progress), e.model_id)
            for e in wire.of_kind(events, kind)
        ]

    assert wire.final(events).state == job_pb2.JOB_STATE_SUCCEEDED, wire.final(events).error
    return {
        "epochs": [(e.epoch, wire.logs(e), e.callbacks) for e in wire.of_kind(events, "epoch")],
        "saved": place("checkpoint"),
        "calls": place("call"),
        "said": [line for line in lines(events) if line[0].isupper()],
        "result": wire.final(events).result_model_id,
    }


def checkpoints(server):
    """Newest first."""
    with closing(sqlite3.connect(server.data_dir / "fitd.db")) as database:
        rows = database.execute("SELECT file FROM checkpoints ORDER BY number DESC").fetchall()
    return [server.data_dir / "files" / name for (name,) in rows]
