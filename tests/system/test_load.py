"""Many clients at once, each on a connection of its own, with every answer checked."""

import functools
import json
import random
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import grpc
import numpy as np
import pytest

import wire
from fitd.v1 import job_pb2, job_pb2_grpc, predict_pb2, predict_pb2_grpc
from harness import BIN
from wire import Code, blobs, inline, layer, sequential

SEEDS = range(4)
DOUBLING = sequential([1], layer("Rescaling", scale=2.0))
YIELDS = ["YIELD_EVERY_AUTO", "YIELD_EVERY_BATCH", "YIELD_EVERY_EPOCH"]


class Client(SimpleNamespace):
    """It stands in for the server in wire.py's functions."""

    def connect(self):
        self.channel = grpc.insecure_channel(self.address, [("grpc.use_local_subchannel_pool", 1)])
        self.jobs = job_pb2_grpc.JobServiceStub(self.channel)
        self.predictions = predict_pb2_grpc.PredictionServiceStub(self.channel)

    def reconnect(self):
        self.channel.close()
        self.connect()

    def options(self):
        self.seed = self.random.choice(SEEDS)
        how = {"yield_every": self.random.choice(YIELDS), "priority": self.random.randrange(3)}
        return fit_options(self.seed, **how)

    def check_and_delete(self, events):
        job = wire.final(events)
        assert (wire.history(events), job.result_model_id) == self.expected[self.seed]
        wire.delete_job(self, job.id)


def fit_options(seed, **execution):
    return {"epochs": 3, "batch_size": 2, "execution": {"seed": seed, "threads": 1, **execution}}


def fit(client):
    client.check_and_delete(wire.fit(client, **client.options()))


def fit_and_disconnect(client):
    call = client.jobs.Fit(wire.fit_request(**client.options()))
    job_id = next(call).event.job_id
    client.reconnect()
    client.check_and_delete(list(wire.watch(client, job_id)))


def fit_with_a_pause(client):
    job_id = wire.submit(client, **client.options()).id
    client.jobs.PauseJob(job_pb2.PauseJobRequest(job_id=job_id))
    predict_with_json(client)
    client.jobs.ResumeJob(job_pb2.ResumeJobRequest(job_id=job_id))
    client.check_and_delete(list(wire.watch(client, job_id)))


def cancel(client):
    job = wire.submit_endless(client, execution={"threads": 1, "priority": 3})
    if client.random.random() < 0.5:
        wire.watch_until(client, job.id, "batch")
    assert wire.cancel(client, job.id).state == job_pb2.JOB_STATE_CANCELLED
    wire.delete_job(client, job.id)


def predict_with_json(client):
    x = np.full((client.random.randint(1, 40), 1), client.random.random(), "float32")
    np.testing.assert_array_equal(wire.predict(client, {"json": DOUBLING}, x), 2 * x)


def predict_with_a_stored_model(client):
    rows = client.random.sample(range(96), client.random.randint(1, 8))
    answer = wire.predict(client, {"id": client.expected[0][1]}, blobs()[0][rows])
    np.testing.assert_allclose(answer, client.chances[rows], rtol=1e-5)


def abandon_a_prediction(client):
    data = inline(np.zeros((200_000, 1), "uint8"))
    request = predict_pb2.PredictRequest(model={"json": DOUBLING}, data=data, batch_size=1)
    call = client.predictions.Predict.future(request, timeout=client.random.uniform(0.001, 0.05))
    if client.random.random() < 0.5:
        client.reconnect()
    assert call.code() in (Code.OK, Code.CANCELLED, Code.DEADLINE_EXCEEDED)


ACTIONS = [fit, fit_and_disconnect, fit_with_a_pause, cancel, abandon_a_prediction]
ACTIONS += [predict_with_json, predict_with_a_stored_model] * 2


def act(seed, count, **facts):
    client = Client(random=random.Random(seed), **facts)
    client.connect()
    for action in client.random.choices(ACTIONS, k=count):
        action(client)
    client.channel.close()


def resident_mib(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"RssAnon:\s*(\d+)", status)[1]) / 1024


@pytest.mark.parametrize(
    ("clients", "rounds", "actions"), [(16, 2, 3), pytest.param(200, 8, 3, marks=pytest.mark.full)]
)
def test_no_wrong_answer_and_flat_memory(start_server, clients, rounds, actions):
    server = start_server()
    expected = {}
    for seed in SEEDS:
        events = wire.fit(server, **fit_options(seed))
        expected[seed] = wire.history(events), wire.final(events).result_model_id
    chances = wire.predict(server, {"id": expected[0][1]}, blobs()[0])
    files = wire.stored_files(server)
    facts = {"address": server.address, "expected": expected, "chances": chances}

    def is_idle():
        status = server.client.status()
        held = status.metrics["fitd_serving_memory_bytes"]
        busy = status.queued_jobs + status.running_jobs + status.metrics["fitd_cores_used"]
        return not busy and status.memory_used_bytes == held

    memory = []
    with ThreadPoolExecutor(clients) as threads:
        for first in range(0, rounds * clients, clients):
            work = functools.partial(act, count=actions, **facts)
            list(threads.map(work, range(first, first + clients)))
            wire.eventually(is_idle)
            memory.append(resident_mib(server))
    assert wire.stored_files(server) == files
    print("MiB after each round:", json.dumps([round(mib, 1) for mib in memory]))
    # A sanitizer keeps freed memory back, and finds leaks by itself.
    if BIN.parent.name not in ("sanitized", "threads"):
        assert memory[-1] < memory[(rounds - 1) // 2] + 16, memory
