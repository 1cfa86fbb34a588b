"""TensorBoard's files and profiles. tests/parity compares them with those that Keras writes."""

import io
import json
import sqlite3
import subprocess
from contextlib import closing

import numpy as np
import pytest
from PIL import Image

import wire
from board import read_run, scalars
from fitd.v1 import job_pb2
from harness import BIN
from wire import Code, layer

ONE_THREAD = {"threads": 1, "seed": 1}


def tensorboard(**config):
    return json.dumps(layer("TensorBoard", **config))


def pieces(server, job_id, after=0):
    request = job_pb2.DownloadTensorBoardRequest(job_id=job_id, after_number=after)
    return list(server.jobs.DownloadTensorBoard(request))


def saved(server, events, directory):
    return server.client.job(events[0].job_id).download_tensorboard(directory)


def by_epoch(history, name):
    return [(i, float(np.float32(logs[name]))) for i, logs in enumerate(history) if name in logs]


@pytest.mark.parametrize("callbacks", [[], ["TensorBoard"]])
def test_every_fit_has_its_scalars(server, tmp_path, callbacks):
    options = {"validation_split": 0.25, "validation_freq": 2, "execution": ONE_THREAD}
    events = wire.fit(server, epochs=4, callbacks=callbacks, **options)
    history, job_id = wire.history(events), events[0].job_id
    train, validation = (
        scalars(saved(server, events, tmp_path) / run) for run in ("train", "validation")
    )
    for name in ("loss", "accuracy"):
        assert train[f"epoch_{name}"] == by_epoch(history, name)
        assert validation[f"epoch_{name}"] == by_epoch(history, f"val_{name}")
    assert len(validation["epoch_loss"]) == 2

    everything = pieces(server, job_id)
    assert [piece.number for piece in everything] == list(range(1, len(everything) + 1))
    for after in range(len(everything) + 2):
        assert pieces(server, job_id, after) == everything[after:]

    wire.delete_job(server, job_id)
    with wire.fails(Code.NOT_FOUND):
        pieces(server, job_id)
    with closing(sqlite3.connect(f"file:{server.data_dir}/fitd.db?mode=ro", uri=True)) as database:
        assert not database.execute("SELECT 1 FROM summaries WHERE job = ?", [job_id]).fetchall()


def test_a_profile_has_the_steps_asked_for_and_changes_no_bit(server, tmp_path):
    execution = {**ONE_THREAD, "steps_per_execution": 4}
    options = {"epochs": 3, "batch_size": 20, "validation_split": 0.1, "execution": execution}
    plain = wire.fit(server, **options)
    board = tensorboard(profile_batch="4,7", histogram_freq=1, update_freq=3, write_images=True)
    events = wire.fit(server, callbacks=[board], **options)
    assert wire.final(events).result_model_id == wire.final(plain).result_model_id
    assert wire.history(events) == wire.history(plain)

    stem = saved(server, events, tmp_path) / "profile" / events[0].job_id
    trace = json.loads(stem.with_suffix(".trace.json").read_text())["traceEvents"]
    steps = [event for event in trace if event.get("cat") == "step"]
    ops = [event for event in trace if event.get("cat") == "op"]
    assert [step["name"] for step in steps] == ["step 4", "step 5", "step 6", "step 7"]
    for step in steps:
        inside = [op for op in ops if 0 <= op["ts"] - step["ts"] <= step["dur"]]
        assert {"dense", "dense_1", "loss", "optimizer"} <= {op["args"]["layer"] for op in inside}
        assert 0 < sum(op["dur"] for op in inside) <= step["dur"] + 1e-3

    head, *rows, total = map(str.split, stem.with_suffix(".layers.txt").read_text().splitlines())
    assert (head[0], total[0], float(total[3])) == ("LAYER", "total", len(ops) / 4)
    times = {row[0]: float(row[1]) for row in rows}
    assert list(times.values()) == sorted(times.values(), reverse=True)
    assert set(times) == {op["args"]["layer"] for op in ops}
    for name, milliseconds in times.items():
        traced = sum(op["dur"] for op in ops if op["args"]["layer"] == name) / 4e3
        assert milliseconds == pytest.approx(traced, abs=1e-4)
    assert any("profiled steps 4 to 7" in log.message for log in wire.of_kind(events, "log"))
    assert [step for step, _ in scalars(tmp_path / "train")["batch_loss"]] == [3, 6, 9, 12, 15]


@pytest.mark.parametrize(
    ("batches", "words"),
    [(2, "steps 2 to 2"), ([2, 9], "steps 2 to 3"), (4, "no profile")],
)
def test_a_profile_at_the_end_of_a_fit(server, batches, words):
    board = tensorboard(profile_batch=batches)
    events = wire.fit(server, callbacks=[board], execution=ONE_THREAD)
    assert any(words in log.message for log in wire.of_kind(events, "log"))


def test_a_long_profile_keeps_its_first_steps_and_comes_in_pieces(server, tmp_path):
    board = tensorboard(profile_batch=[1, 10**9])
    options = {"data": wire.inline(*wire.blobs(8000)), "batch_size": 1, "execution": ONE_THREAD}
    events = wire.fit(server, callbacks=[board], **options)
    assert any("all that fit" in log.message for log in wire.of_kind(events, "log"))
    job_id = events[0].job_id
    command = [BIN / "fitctl", "--server", server.address, "tensorboard", "-f", job_id]
    subprocess.run([*command, "-o", tmp_path], check=True, capture_output=True)
    trace = tmp_path / "profile" / f"{job_id}.trace.json"
    assert trace.stat().st_size > 4 * wire.MIB
    assert len(json.loads(trace.read_text())["traceEvents"]) > 60000


@pytest.mark.parametrize(("place", "scale"), [("augment", 1), ("model", 1 / 255)])
def test_sample_images_are_those_that_the_model_sees(server, tmp_path, place, scale):
    images = np.random.default_rng(0).integers(0, 256, (10, 4, 6, 3)).astype("uint8")
    flip = [layer("RandomFlip", mode="horizontal")]
    head = [layer("BatchNormalization"), layer("Flatten"), layer("Dense", units=1)]
    model = wire.sequential(images.shape[1:], *(flip if place == "model" else []), *head)
    options = {"optimizer": "sgd", "loss": "mse", "shuffle": False, "verbose": 0, **ONE_THREAD}
    options["augment"] = flip if place == "augment" else None
    arguments = model, (images * scale).astype("float32"), np.zeros(10), 10, 3
    job = server.client.fit(*arguments, callbacks=["TensorBoard"], **options).job
    plain = server.client.fit(*arguments, **options).job
    assert job._message.result_model_id == plain._message.result_model_id

    points = read_run(job.download_tensorboard(tmp_path) / "train")["augmented"]
    assert [point[:2] for point in points] == [(0, "images"), (1, "images"), (2, "images")]
    flipped = []
    for _, _, (width, height, *files) in points:
        assert (width, height) == (b"6", b"4")
        shown = np.array([Image.open(io.BytesIO(file)) for file in files])
        mirrored = (shown == images[:8, :, ::-1]).all(axis=(1, 2, 3))
        assert (mirrored ^ (shown == images[:8]).all(axis=(1, 2, 3))).all()
        flipped.append(tuple(mirrored))
    assert len(set(flipped)) > 1


def test_histograms_of_equal_and_of_lost_weights(server, tmp_path):
    y = np.zeros((4, 1), "float32")
    options = {"model": {"json": wire.IDENTITY}, "callbacks": [tensorboard(histogram_freq=1)]}
    for x, count in [(1, 1), (np.nan, 0)]:
        events = wire.fit(server, data=wire.inline(y + x, y), compile=wire.STANDSTILL, **options)
        run = read_run(saved(server, events, tmp_path / str(count)) / "train")
        ((_, _, buckets),) = run["dense/kernel/histogram"]
        assert buckets.tolist() == [[count, count, 0]] * 29 + [[count, count, count]]


@pytest.mark.parametrize("ending", ["kill", "stop"])
def test_a_restart_repeats_and_skips_nothing(start_server, tmp_path, ending):
    server = start_server()
    board = tensorboard(histogram_freq=1, update_freq=700, profile_batch=3)
    job = wire.submit_endless(server, callbacks=[board], execution=ONE_THREAD)
    wire.watch_until(server, job.id, "epoch", 3)
    before = pieces(server, job.id)
    getattr(server, ending)()
    server.start()
    known = sum(b"epoch_loss" in piece.chunk for piece in pieces(server, job.id))
    wire.watch_until(server, job.id, "epoch", known + 3)
    wire.cancel(server, job.id)

    assert pieces(server, job.id)[: len(before)] == before
    events = list(wire.watch(server, job.id))
    history = wire.history(events)
    train = saved(server, events, tmp_path) / "train"
    points, run = scalars(train), read_run(train)
    assert points["epoch_loss"] == by_epoch(history, "loss")
    assert [step for step, *_ in run["dense/bias/histogram"]] == list(range(len(history)))
    steps = [step for step, _ in points["batch_loss"]]
    assert steps == [700 * (i + 1) for i in range(len(steps))]
    assert len(steps) >= 2000 * len(history) // 700
    assert len(run["keras"]) == 1
    assert json.loads((tmp_path / "profile" / f"{job.id}.trace.json").read_text())


def test_what_is_refused(server):
    for callbacks, words in [
        ([tensorboard(profile_batch="4,3")], "profile_batch"),
        ([tensorboard(profile_batch="3;4")], "profile_batch"),
        ([tensorboard(profile_batch=[1, 2, 3])], "profile_batch"),
        ([tensorboard(profile_batch=-1)], "profile_batch"),
        ([tensorboard(update_freq="step")], "update_freq"),
        ([tensorboard(update_freq=0)], "update_freq"),
        ([tensorboard(embeddings_freq=1)], "embeddings_freq"),
        ([tensorboard(log_dir="logs")], "log_dir"),
        ([tensorboard(histogram=1)], "histogram"),
        (["TensorBoard", "TensorBoard"], "only one"),
    ]:
        with wire.fails(Code.INVALID_ARGUMENT, words):
            wire.submit(server, callbacks=callbacks)

    fit = wire.fit_request()
    evaluate = job_pb2.EvaluateRequest(model=fit.model, compile=fit.compile, data=fit.data)
    job_id = list(server.jobs.Evaluate(evaluate))[-1].event.job_id
    with wire.fails(Code.FAILED_PRECONDITION, "not a fit"):
        pieces(server, job_id)
    with wire.fails(Code.INVALID_ARGUMENT, "after_number"):
        pieces(server, job_id, -1)
