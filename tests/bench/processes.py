"""Times `convnet` on 2 ranks of 1 thread, beside 1 rank of 1 and of 2 threads, in turns.

It also prints what an estimate of scaling starts from: one core's time for a step at each share of
the batch, and what a rank sends.
"""

import math
import re
import statistics
from typing import Any

import fitd
from support import (
    epoch_ends,
    figure,
    fresh_server,
    parser_for,
    positive,
    print_table,
    ratio,
    step_ms,
    with_spread,
)
from workloads import WORKLOADS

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


def measure(client: fitd.Client, rounds: int, epochs: int) -> None:
    work = WORKLOADS["convnet"]
    model, data = work.model(), client.upload(*work.data())

    def submit(batch_size: int, **options: Any) -> fitd.Job:
        return client.submit(model, data, batch_size=batch_size, verbose=0, **options)

    times: dict[str, list[float]] = {name: [] for name in SETTINGS}
    times[APART], steps = [], data.rows // work.batch_size
    for _ in range(rounds):
        for name, (processes, threads) in SETTINGS.items():
            job = submit(work.batch_size, epochs=epochs, num_processes=processes, threads=threads)
            times[name] += step_ms(epoch_ends(job), steps)
        pair = [submit(work.batch_size // 2, epochs=epochs // 2 + 1, threads=1) for _ in range(2)]
        times[APART] += (ms for each in pair for ms in step_ms(epoch_ends(each), 2 * steps))
    single = times["1 rank of 1 thread"]
    print_table(
        "Milliseconds per step",
        ["Setting", "Time", "Speed-up"],
        ([name, with_spread(each), ratio(single, each)] for name, each in times.items()),
    )
    reached = statistics.median(single) >= TARGET * statistics.median(times["2 ranks of 1 thread"])
    print(f"The target of {TARGET}x for 2 ranks is {'met' if reached else 'MISSED'}.\n")

    (traffic,) = (e.message for e in job.events() if e.message and "exchanges" in e.message)
    _, exchanges, summed, _ = map(int, re.findall(r"\d+", traffic))
    whole, estimates = 0.0, []
    for ranks in (1, 2, 4, 8, 16):
        rows = work.batch_size // ranks
        ends = epoch_ends(submit(rows, epochs=4, threads=1))
        compute = statistics.median(step_ms(ends, data.rows // rows))
        whole = whole or compute
        gains = (
            whole / (compute + exchange_ms(ranks, exchanges, summed, *link))
            for link in LINKS.values()
        )
        estimates.append(
            [ranks, rows, f"{figure(compute)} ms", *(f"{gain:.1f}×" for gain in gains)]
        )
    print(f"{traffic}.")
    print_table("Estimated speed-ups", ["Ranks", "Rows", "Measured on one core", *LINKS], estimates)


def main() -> None:
    parser = parser_for("processes", __doc__)
    parser.add_argument("--epochs", type=positive, default=5, help="in a round; 5 by default")
    options = parser.parse_args()
    with fresh_server() as server:
        measure(server.client, options.rounds, options.epochs)


if __name__ == "__main__":
    main()
