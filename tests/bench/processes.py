"""Times `convnet` on 2 ranks of 1 thread, beside 1 rank of 1 and of 2 threads, in turns.

It also prints what an estimate of scaling starts from: one core's time for a step at each share of
the batch, and what a rank sends.
"""

import argparse
import math
import re
import statistics
import tempfile
from itertools import pairwise
from pathlib import Path
from typing import Any

import fitd
import workloads
from harness import Server

TARGET = 1.7
SETTINGS = {
    "1 rank of 1 thread": (1, 1),
    "1 rank of 2 threads": (1, 2),
    "2 ranks of 1 thread": (2, 1),
}
# Each does a rank's share and waits for nobody, which shows what the two cores can give.
APART = "2 separate halves"
# Assumed, not measured: bytes a second, and the seconds of one message.
LINKS = {"shared memory": (5e9, 2e-6), "10 Gbit Ethernet": (1.1e9, 30e-6)}


def exchange_ms(ranks: int, exchanges: int, size: int, speed: float, latency: float) -> float:
    rounds = 2 * math.log2(ranks) * exchanges
    return 1e3 * (2 * (ranks - 1) / ranks * size / speed + rounds * latency)


def step_ms(job: fitd.Job, steps: int) -> list[float]:
    """Of each epoch but the first, by the times of the server's events."""
    job.wait()
    ends = [event.time.timestamp() for event in job.events() if event.kind == "epoch"]
    return [1e3 * (end - begin) / steps for begin, end in pairwise(ends)]


def measure(client: fitd.Client, rounds: int, epochs: int) -> None:
    import keras

    work = workloads.convnet(keras)
    work.compile()
    data = client.upload(work.x, work.y)

    def submit(batch_size: int, **options: Any) -> fitd.Job:
        return client.submit(work.model, data, batch_size=batch_size, verbose=0, **options)

    times: dict[str, list[float]] = {name: [] for name in SETTINGS}
    times[APART], steps = [], data.rows // work.batch_size
    for _ in range(rounds):
        for name, (processes, threads) in SETTINGS.items():
            job = submit(work.batch_size, epochs=epochs, num_processes=processes, threads=threads)
            times[name] += step_ms(job, steps)
        pair = [submit(work.batch_size // 2, epochs=epochs // 2 + 1, threads=1) for _ in range(2)]
        times[APART] += (ms for each in pair for ms in step_ms(each, 2 * steps))
    medians = [statistics.median(each) for each in times.values()]
    for (name, each), median in zip(times.items(), medians, strict=True):
        spread = f"{min(each):.2f} to {max(each):.2f}"
        print(f"{name:20} {median:6.2f} ms per step ({spread}), {medians[0] / median:.2f}x")
    reached = medians[0] / statistics.median(times["2 ranks of 1 thread"]) >= TARGET
    print(f"The target of {TARGET}x for 2 ranks is {'met' if reached else 'MISSED'}.\n")

    (traffic,) = (e.message for e in job.events() if e.message and "exchanges" in e.message)
    _, exchanges, summed, _ = map(int, re.findall(r"\d+", traffic))
    print(f"{traffic}.\nranks  rows  measured on one core  estimated speed-up over {list(LINKS)}")
    whole = 0.0
    for ranks in (1, 2, 4, 8, 16):
        rows = work.batch_size // ranks
        compute = statistics.median(step_ms(submit(rows, epochs=4, threads=1), data.rows // rows))
        whole = whole or compute
        gains = (
            whole / (compute + exchange_ms(ranks, exchanges, summed, *link))
            for link in LINKS.values()
        )
        print(f"{ranks:5} {rows:5} {compute:18.2f} ms", *(f"{gain:8.1f}x" for gain in gains))


def main() -> None:
    parser = argparse.ArgumentParser("./run bench processes", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as place, Server(Path(place), "--device", "cpu") as server:
        measure(server.client, options.rounds, options.epochs)


if __name__ == "__main__":
    main()
