"""The program: its flags and log, how it stops, and what it finds when it starts again."""

import os
import random
import re
import resource
import signal
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import grpc
import numpy as np
import pytest

import wire
from fitd.v1 import job_pb2, predict_pb2
from harness import BIN, ROOT
from wire import CLASSIFIER, Code, blobs, fails, layer, sequential


def run(*arguments, **env):
    command = [BIN / "fitd", *map(str, arguments)]
    return subprocess.run(
        command, env={**os.environ, **env}, capture_output=True, text=True, timeout=60, check=False
    )


def test_help_and_the_manual_list_the_same_flags():
    in_help = set(re.findall(r"^  (--[a-z-]+)", run("--help").stdout, re.MULTILINE))
    manual = (ROOT / "docs/server.md").read_text()
    assert "--listen" in in_help
    assert in_help == set(re.findall(r"^\| `(--[a-z-]+)", manual, re.MULTILINE))
    assert re.fullmatch(r"fitd \d+\.\d+\.\d+\n", run("--version").stdout)


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        (["--listne", "x"], {}, "no option --listne"),
        (["--workers"], {}, "--workers: it needs a value"),
        (["--workers=0"], {}, "from 1 to"),
        (["--workers", "2K"], {}, "not a whole number"),
        (["--memory-limit", "8 gigabytes"], {}, "not a size"),
        (["--memory-limit", "99999999999T"], {}, "from 1 to"),
        (["--device", "cp"], {}, "auto|cpu|cuda"),
        ([], {"FITD_LOG_LEVEL": "loud"}, "FITD_LOG_LEVEL"),
        (["--listen", "50051"], {}, "HOST:PORT"),
        (["--listen", "127.0.0.1:65536"], {}, "HOST:PORT"),
        (["--listen", "0.0.0.0:0"], {}, "--insecure"),
        (["--listen", "[::]:0"], {"FITD_INSECURE": "false"}, "--insecure"),
    ],
)
def test_a_bad_flag_is_refused_before_anything_is_made(tmp_path, arguments, env, words):
    result = run("--data-dir", tmp_path / "data", *arguments, **env)
    assert result.returncode == 2
    assert words in result.stderr
    assert not (tmp_path / "data").exists()


def test_the_environment_sets_what_the_flags_do_not(start_server):
    env = {"FITD_WORKERS": "3", "FITD_MEMORY_LIMIT": "1G"}
    assert "3 workers, 512 MiB" in start_server("--memory-limit=512m", env=env).log


def test_a_users_text_stays_on_its_line_of_the_log(server):
    name = "a\nb\x1b[2J\x85é"
    wire.fit(server, model={"json": sequential([4], layer("Dense", units=3), name=name)})
    assert r"a\x0ab\x1b[2J\xc2\x85é" in server.log


def test_a_second_server_gets_neither_the_directory_nor_the_port(server, tmp_path):
    same_directory = run("--listen", "127.0.0.1:0", "--data-dir", server.data_dir)
    assert same_directory.returncode == 1
    assert "another server is using it" in same_directory.stderr
    same_port = run("--listen", server.address, "--data-dir", tmp_path / "a" / "b")
    assert same_port.returncode == 1
    assert f"cannot listen on {server.address}" in same_port.stderr


@pytest.mark.parametrize(
    ("pragma", "words"), [("user_version = 99", "newer fitd"), ("application_id = 1", "not fitd's")]
)
def test_a_database_of_another_format_is_left_alone(start_server, pragma, words):
    server = start_server()
    model = wire.upload_model(server, CLASSIFIER)
    server.stop()
    with closing(sqlite3.connect(server.data_dir / "fitd.db")) as database:
        database.executescript(f"DELETE FROM models; PRAGMA {pragma}")
    result = run("--listen", "127.0.0.1:0", "--data-dir", server.data_dir)
    assert result.returncode == 1
    assert words in result.stderr
    assert wire.stored_files(server) == {model.id}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly_with_calls_of_every_kind_open(start_server, number):
    server = start_server()
    job = wire.submit_endless(server)
    events = wire.watch(server, job.id)
    next(event for event in events if event.HasField("batch"))
    health = server.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"")
    assert next(health) == b"\x08\x01"
    over = threading.Event()

    def stalling():
        yield from wire.dataset_messages(*blobs(), chunk=100)[:2]
        over.wait()

    upload = server.datasets.UploadDataset.future(stalling())
    wire.eventually(lambda: wire.stored_files(server, "incoming"))

    server.process.send_signal(number)
    assert next(health) == b"\x08\x02"
    with fails(Code.UNAVAILABLE, job.id):
        list(events)
    assert upload.exception() is not None
    over.set()
    assert server.process.wait() == 0
    assert wire.stored_files(server, "incoming") == set()


def test_it_stops_cleanly_among_calls_that_end_at_any_moment(start_server):
    server = start_server()
    prediction = predict_pb2.PredictRequest(
        model={"json": CLASSIFIER}, data=wire.inline(blobs()[0])
    )
    upload = wire.dataset_messages(*blobs(), chunk=200)
    calls = [
        lambda timeout: list(server.jobs.Fit(wire.fit_request(epochs=3), timeout=timeout)),
        lambda timeout: server.predictions.Predict(prediction, timeout=timeout),
        lambda timeout: server.datasets.UploadDataset(iter(upload), timeout=timeout),
    ]
    codes, over = [], threading.Event()

    def client(seed):
        chance = random.Random(seed)
        while not over.is_set():
            try:
                chance.choice(calls)(10 ** chance.uniform(-3.5, 0))
                codes.append(Code.OK)
            except grpc.RpcError as error:
                codes.append(error.code())

    with ThreadPoolExecutor(6) as threads:
        clients = [threads.submit(client, seed) for seed in range(6)]
        try:
            wire.eventually(lambda: len(codes) > 200 and Code.OK in codes)
            server.process.terminate()
            assert server.process.wait() == 0
        finally:
            over.set()
    for finished in clients:
        finished.result()
    assert set(codes) <= {Code.OK, Code.DEADLINE_EXCEEDED, Code.CANCELLED, Code.UNAVAILABLE}
    assert wire.stored_files(server, "incoming") == set()


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_unfinished_jobs_go_on_with_the_same_results(start_server, end):
    server = start_server("--workers", 1)
    finished = wire.fit(server)
    result = wire.download(server, wire.final(finished).result_model_id)
    running, queued = wire.submit_endless(server), wire.submit(server, epochs=2)
    before = wire.watch_until(server, running.id, "epoch", 3)
    getattr(server, end)()
    server.start()

    assert wire.get_job(server, finished[0].job_id) == wire.final(finished)
    assert wire.download(server, wire.final(finished).result_model_id) == result
    after = []
    for event in wire.watch(server, running.id, after=before[-1].sequence):
        after.append(event)
        if event.HasField("epoch") and wire.states(after):
            break
    assert wire.states(after) == ["QUEUED", "RUNNING"]
    assert "restarted" in wire.of_kind(after, "log")[0].message
    job = wire.cancel(server, running.id)
    assert job.execution == wire.of_kind(before, "state")[-1].job.execution

    events = list(wire.watch(server, running.id))
    epochs = [epoch.epoch for epoch in wire.of_kind(events, "epoch")]
    assert epochs == list(range(len(epochs)))
    numbers = {event.sequence: event for event in before}
    assert all(numbers.get(event.sequence, event) == event for event in events)
    same = {"epochs": len(epochs), "execution": job.execution}
    unbroken = list(wire.watch(server, wire.submit_endless(server, **same).id))
    assert wire.history(events) == wire.history(unbroken)

    queued = wire.wait(server, queued.id)
    again = wire.final(wire.fit(server, epochs=2, execution=queued.execution))
    assert queued.result_model_id == again.result_model_id != ""


def test_a_cancel_that_was_acknowledged_survives_a_crash(start_server):
    server = start_server()
    job = wire.submit_endless(server)
    server.jobs.CancelJob(job_pb2.CancelJobRequest(job_id=job.id))
    server.kill()
    assert wire.wait(server.start(), job.id).state == job_pb2.JOB_STATE_CANCELLED


def test_a_start_removes_what_a_crash_left_and_nothing_else(start_server):
    server = start_server()
    model = wire.upload_model(server, CLASSIFIER)
    server.kill()
    for name in ("incoming/draft-abcdef", "incoming/notes", "files/" + "0" * 64, "files/notes"):
        (server.data_dir / name).write_text("half")
    server.start()
    assert wire.stored_files(server) == {model.id, "notes"}
    assert wire.stored_files(server, "incoming") == {"notes"}


def test_a_damaged_dataset_fails_its_call(start_server):
    server = start_server()
    dataset = wire.upload_dataset(server, np.ones((9, 1), "float32"))
    path = server.data_dir / "files" / dataset.id
    whole = path.read_bytes()
    request = predict_pb2.PredictRequest(
        model={"json": wire.IDENTITY}, data={"dataset_id": dataset.id}
    )
    for damaged in (b"", whole[:20], whole[:-1], whole + b"!", whole.replace(b"[9,1]", b"[9,9]")):
        path.write_bytes(damaged)
        with fails(Code.DATA_LOSS, "damaged"):
            server.predictions.Predict(request)


def test_a_write_that_fails_costs_only_its_own_call(start_server):
    server = start_server()
    resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (2 * wire.MIB, 2 * wire.MIB))
    x, y = blobs(200_000)
    with fails(Code.RESOURCE_EXHAUSTED, "cannot write"):
        wire.upload_dataset(server, x, y)
    with fails(Code.RESOURCE_EXHAUSTED, "cannot write"):
        wire.submit(server, data=wire.inline(x, y))
    assert wire.stored_files(server) == wire.stored_files(server, "incoming") == set()
    assert wire.final(wire.fit(server)).state == job_pb2.JOB_STATE_SUCCEEDED


def test_the_server_takes_all_the_descriptors_that_it_may(start_server):
    _, hard = before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard - 1, hard))
    try:
        server = start_server()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE) == (hard, hard)
