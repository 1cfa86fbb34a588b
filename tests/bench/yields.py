"""What yields and checkpoints cost a fit, and how long a small prediction waits beside one."""

import argparse
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

import fitd
from fitd.v1 import predict_pb2
from harness import Server
from support import fresh_server, print_table
from workloads import WORKLOADS

COST_LIMIT = 0.02
LATENCY_LIMITS_MS = {"convnet": 25, "transfer": 100}
CHECKPOINT_SECONDS = 10  # The server's default, for a model of this size.


@contextmanager
def training(server: Server, workload: str, **options: Any) -> Iterator[fitd.Job]:
    """Trains without end, from its first report on."""
    work = WORKLOADS[workload]
    job = server.client.submit(work.model(), *work.data(), work.batch_size, 10**9, **options)
    if not any(event.kind == "batch" for event in job.events()):
        job.wait()  # Raises the job's error.
    yield job
    assert job.state == "running"
    job.cancel()


def costs(server: Server, seconds: float) -> list[list[str]]:
    with training(server, "mlp") as job:
        end = time.monotonic() + seconds
        next(event for event in job.events() if time.monotonic() > end)
        metrics = server.client.status().metrics
    trained = metrics["fitd_training_seconds_total"]
    saved = metrics.get("fitd_checkpoint_duration_seconds_sum", 0)
    count = metrics.get("fitd_checkpoint_duration_seconds_count", 0)
    spent = {"Yields": metrics["fitd_yield_seconds_total"], f"Checkpoints ({count:.0f})": saved}
    return [
        [
            f"{name}, of mlp's {trained:.1f} s of training",
            f"{part / trained:.3%}",
            f"{COST_LIMIT:.0%}",
            "yes" if 0 < part / trained < COST_LIMIT else "NO",
        ]
        for name, part in spent.items()
    ]


def latencies_ms(server: Server, name: str, x: Any, seconds: float) -> list[float]:
    """At random moments, so that they meet every part of a step."""
    tensor = {"dtype": "DATA_TYPE_FLOAT32", "shape": x.shape, "data": x.tobytes()}
    fields: Any = {"model": {"published": name}, "data": {"tensors": {"x": [tensor]}}}
    request, random, times = predict_pb2.PredictRequest(**fields), np.random.default_rng(0), []
    server.predictions.Predict(request)  # Compiles for this size.
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        time.sleep(random.uniform(0.002, 0.02))
        began = time.perf_counter()
        server.predictions.Predict(request)
        times.append(1e3 * (time.perf_counter() - began))
    return times


def waits(server: Server, seconds: float) -> list[list[str]]:
    """The first prediction is so quick that it needs no core of the pool. The second needs one."""
    small = {name: WORKLOADS[name].data()[0][:rows] for name, rows in (("mlp", 1), ("convnet", 16))}
    for name in small:
        server.client.publish(WORKLOADS[name].model(), name)
    rows, cores = [], server.client.status().cores
    for trained, limit in LATENCY_LIMITS_MS.items():
        with training(server, trained, threads=cores, cache_frozen=False):
            for name, x in small.items():
                times = latencies_ms(server, name, x, seconds)
                median, p99 = np.percentile(times, [50, 99])
                title = f"p99 of {len(times)} predictions ({len(x)} by {name}) beside {trained}"
                figure = f"{p99:.1f} ms (median {median:.1f})"
                rows.append([title, figure, f"{limit} ms", "yes" if p99 < limit else "NO"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench yields", description=__doc__)
    parser.add_argument("--seconds", type=float, default=6, help="of each series; 6 by default")
    seconds = parser.parse_args().seconds
    with fresh_server() as server:
        rows = costs(server, CHECKPOINT_SECONDS + 1) + waits(server, seconds)
    print_table("With the client on the same cores", ["Measure", "Result", "Limit", "Met"], rows)
    sys.exit(any(row[-1] == "NO" for row in rows))


if __name__ == "__main__":
    main()
