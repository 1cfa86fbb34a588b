"""The server's status, its log and its Prometheus metrics."""

import json
import os
import re
import subprocess
from http.client import HTTPConnection

import pytest

import fitd
import wire
from harness import ROOT, ServerError


def fetch(server, path="/metrics", method="GET"):
    address = re.search(r"metrics are at http://(\S+)/metrics", server.log)[1]
    connection = HTTPConnection(address)
    try:
        connection.request(method, path)
        response = connection.getresponse()
        return response.status, response.read().decode()
    finally:
        connection.close()


def scrape(server):
    status, text = fetch(server)
    assert status == 200
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return text, {name: float(value) for name, value in samples}


def test_metrics_count_what_happened(start_server):
    server = start_server("--metrics-listen", "127.0.0.1:0", "--workers", 1, "--memory-limit", "1G")
    assert scrape(server)[1]["fitd_compiles_total"] == 0
    execution = {"threads": 1, "steps_per_execution": 2}
    wire.fit(server, epochs=3, batch_size=20, execution=execution)
    compiles = server.client.status().compiles
    wire.fit(server, epochs=1, batch_size=20, execution=execution)
    with pytest.raises(fitd.Error):
        server.client.job("missing")

    text, metrics = scrape(server)
    assert metrics["fitd_compiles_total"] == compiles > 0
    assert metrics["fitd_steps_total"] == 4 * 5
    assert metrics["fitd_step_duration_seconds_count"] == 4 * 3
    assert metrics["fitd_queue_wait_seconds_count"] == 2
    assert metrics['fitd_jobs_finished_total{state="succeeded"}'] == 2
    assert metrics['fitd_jobs_finished_total{state="failed"}'] == 0
    assert metrics['fitd_calls_total{code="NOT_FOUND"}'] == 1
    assert metrics['fitd_call_duration_seconds_bucket{method="Fit",le="+Inf"}'] == 2
    assert metrics['fitd_call_duration_seconds_sum{method="Fit"}'] > 0
    assert metrics["fitd_memory_limit_bytes"] == 1 << 30
    assert metrics["process_resident_memory_bytes"] > 1 << 20
    subprocess.run([os.environ["PROMTOOL"], "check", "metrics"], input=text, text=True, check=True)

    assert fetch(server, "/")[0] == 404
    assert fetch(server, method="DELETE")[0] == 405


def test_every_metric_is_in_the_manual():
    names = re.findall(r'X\(\w+, \w+, "(\w+)"', (ROOT / "server/monitor/metrics.h").read_text())
    manual = (ROOT / "docs/monitoring.md").read_text()
    assert "fitd_jobs" in names
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_status_shows_the_load(start_server):
    server = start_server("--workers", 1)
    idle = server.client.status()
    assert (idle.version, idle.devices, idle.workers) == (fitd.__version__, ["cpu"], 1)
    assert (idle.running_jobs, idle.queued_jobs, idle.memory_used_bytes) == (0, 0, 0)

    first = wire.submit_endless(server, execution={"threads": 1})
    wire.watch_until(server, first.id, "batch")
    second = wire.submit_endless(server, execution={"threads": 1})
    busy = server.client.status()
    assert busy.running_jobs >= 1
    assert busy.running_jobs + busy.queued_jobs == 2
    assert busy.metrics['fitd_jobs{state="running"}'] == busy.running_jobs
    assert 0 < busy.memory_used_bytes < busy.memory_limit_bytes
    assert wire.get_job(server, first.id).remaining_seconds > 1000
    assert wire.cancel(server, first.id).remaining_seconds == 0
    wire.cancel(server, second.id)
    assert server.client.status().metrics['fitd_jobs_finished_total{state="cancelled"}'] == 2


def test_a_job_keeps_its_recent_losses(server):
    events = wire.fit(server, epochs=35, execution={"threads": 1})
    losses = [logs["loss"] for logs in wire.history(events)]
    assert list(wire.final(events).recent_losses) == losses[-32:]


@pytest.mark.parametrize("address", ["9090", "127.0.0.1:", "127.0.0.1:70000", "0.0.0.0:0", "taken"])
def test_a_bad_metrics_address_stops_the_start(start_server, server, address):
    with pytest.raises(ServerError, match=r"--metrics-listen: .*(HOST:PORT|loopback|in use)"):
        start_server("--metrics-listen", server.address if address == "taken" else address)


def test_json_log_lines(start_server):
    server = start_server("--log-format", "json", "--log-level", "debug")
    name = 'é"\\\n\x1b\x7f\x9b\u202e'
    for job_id in (name, "é" * 5000):
        with pytest.raises(fitd.Error):
            server.client.job(job_id)
    server.stop()
    assert server.log.replace("\n", "").isprintable()
    lines = [json.loads(line) for line in server.log.splitlines()]
    assert all(list(line) == ["time", "level", "message"] for line in lines)
    failures = [line["message"] for line in lines if line["level"] == "debug"]
    assert any(name in message for message in failures)
    assert failures[-1].endswith("é...")


def test_following_the_log(start_server):
    server = start_server()
    with pytest.raises(fitd.Error):
        server.client.job("unheard")
    past = list(server.client.server_log("debug"))
    assert [line.message for line in past] == [
        line.split(" ", 2)[2] for line in server.log.splitlines()
    ]
    assert list(server.client.server_log("error")) == []

    with fitd.connect(server.address) as client:
        lines = client.server_log("debug", follow=True)
        assert [next(lines) for _ in past] == past
        with pytest.raises(fitd.Error):
            server.client.job("heard")
        line = next(lines)
        assert (line.level, line.sequence) == ("debug", len(past) + 1)
        assert '"heard"' in line.message
        assert "heard" not in server.log
        server.stop()
        assert next(lines).message == "stopping"
        with pytest.raises(fitd.Error, match="UNAVAILABLE"):
            list(lines)
