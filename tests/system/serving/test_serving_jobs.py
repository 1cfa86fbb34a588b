"""Predictions as jobs, and serving from the command line."""

import json
import re

import numpy as np
import pytest

import fitd
from fitd.v1 import job_pb2, predict_pb2
from harness import ROOT
from served import column, times, two_heads, words
from team import add_team, fitctl, user
from wire import Code, fails, inline, stored_files, submit_endless, watch_until


def test_a_prediction_waits_its_turn_and_outlives_crashes(start_server):
    server = start_server("--workers", "1")
    client = server.client
    client.publish(times(client, 2), "double")
    x = np.arange(400_000, dtype="float32").reshape(-1, 1)  # More than one chunk.
    data = client.upload(x)
    ahead = submit_endless(server)
    watch_until(server, ahead.id, "batch")
    job = client.submit_predict("double", data, 4096, verbose=0, priority=-1)
    assert (job.kind, job.state) == ("predict", "queued")
    with fails(Code.FAILED_PRECONDITION, "has no predictions"):
        request = predict_pb2.DownloadPredictionsRequest(job_id=job.id)
        next(server.predictions.DownloadPredictions(request))
    client.unpublish("double")  # The job keeps the model that the name had.

    server.kill()
    client = server.start().client
    client.job(ahead.id).cancel()
    client.job(job.id).wait(0)
    server.kill()
    job = server.start().client.job(job.id)
    np.testing.assert_array_equal(job.predictions(), 2 * x)
    files = stored_files(server)
    job.delete()
    assert len(files - stored_files(server)) == 1


def test_a_job_gives_what_predict_gives(server, client):
    x = {"a": column(1, 2), "b": column(10, 20)}
    got = client.submit_predict(two_heads(client), x, verbose=0).predictions()
    assert {key: y.ravel().tolist() for key, y in got.items()} == {"sum": [11, 22], "twice": [2, 4]}

    model = words(client)
    job = client.submit_predict(model, np.array([[0] * 4, [3] * 4]), verbose=0)
    with pytest.raises(fitd.Error, match="INVALID_ARGUMENT: row 1"):
        job.predictions()
    with pytest.raises(fitd.Error, match=r"INVALID_ARGUMENT.*takes shape"):
        client.submit_predict(model, np.zeros((1, 5)))

    fields = {"model": {"job_id": model.id}, "data": inline(np.zeros((1, 4))), "request_id": "p"}
    request = job_pb2.SubmitJobRequest(predict=fields)
    assert server.jobs.SubmitJob(request).job.id == server.jobs.SubmitJob(request).job.id


def test_fitctl_publishes_rolls_back_and_predicts(start_server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokens = add_team(tmp_path / "tokens")
    server = start_server("--tokens", tmp_path / "tokens")
    with user(server, tokens["alice"]).client as client:
        job = times(client, 2)
        times(client, 3).download("three.keras")
    np.save("x.npy", column(1, 2))
    (tmp_path / "cats").mkdir()  # As where the photos are.

    def run(*arguments, by="alice", status=0):
        return fitctl(server, *arguments, status=status, FITD_TOKEN=tokens[by])

    assert run("publish", job.id, "cats") == "Serving cats:1\n"
    assert run("publish", "three.keras", "cats") == "Serving cats:2\n"
    for by in ("alice", "app"):
        assert run("predict", "cats", "x.npy", by=by).split() == ["3", "6"]
    assert "not a published name" in run("predict", "dogs", "x.npy", by="app", status=1)
    assert run("predict", "cats:1", "x.npy").split() == ["2", "4"]
    assert run("rollback", "cats") == "Serving cats:1\n"
    assert re.findall(r"(?m)^cats +(\d(?: \(current\))?)", run("published", "cats")) == [
        "2",
        "1 (current)",
    ]
    (cats,) = json.loads(run("published", "--json", by="app"))
    assert (cats["current_version"], cats["versions"][1]["job_id"]) == (1, job.id)

    detached = run("predict", "cats", "x.npy", "--detach").strip()
    run("logs", "-f", detached)
    run("download", detached, "-o", "y.npy")
    assert np.load("y.npy").tolist() == [[2], [4]]
    assert "version from 1 up" in run("unpublish", "cats:0", status=1)
    assert run("rollback", "cats:2") == "Serving cats:2\n"
    run("unpublish", "cats")
    assert "cats" not in run("published")


def test_the_example_of_the_manual(server, client, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page = (ROOT / "docs/serving.md").read_text().replace("127.0.0.1:50051", server.address)
    names = {"job": times(client, 2), "x": column(1, 2)}
    times(client, 3).download("better.keras")
    for example in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        exec(example, names)
        assert names.pop("y").tolist() == [[2], [4]]
    names["client"].close()
    names["remote"].close()
