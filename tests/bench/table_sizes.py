"""Times sparse_adam on the `embedding` workload's model with 1 and 10 million rows.

The two jobs take turns on the cores, so the machine's drift meets both alike.
It needs 16 GB of memory. The server is killed at the end, so no table is saved.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import fitd
from support import fresh_server, print_table, ratio, with_spread

SIZES, EPOCHS, STEPS, BATCH_SIZE = (1_000_000, 10_000_000), 40, 256, 256


def model_of(words: int) -> dict[str, Any]:
    layers = [
        ("InputLayer", {"batch_shape": [None, 20], "dtype": "int32"}),
        ("Embedding", {"input_dim": words, "output_dim": 64}),
        ("GlobalAveragePooling1D", {}),
        ("Dense", {"units": 64, "activation": "relu"}),
        ("Dense", {"units": 1, "activation": "sigmoid"}),
    ]
    return {
        "class_name": "Sequential",
        "config": {"layers": [{"class_name": name, "config": config} for name, config in layers]},
        "compile_config": {"optimizer": "SparseAdam", "loss": "binary_crossentropy"},
    }


def start(client: fitd.Client, words: int) -> fitd.Job:
    random, rows = np.random.default_rng(0), STEPS * BATCH_SIZE
    x, y = random.integers(0, words, (rows, 20), np.int32), random.integers(0, 2, (rows, 1))
    return client.submit(model_of(words), x, y, BATCH_SIZE, 10**6, threads=client.status().cores)


def epochs_of(job: fitd.Job) -> Iterator[fitd.Event]:
    yield from (event for event in job.events() if event.kind == "epoch")
    job.wait()  # Raises the job's error.


def main() -> None:
    with fresh_server("--checkpoint-interval", 3600) as server:
        streams = {words: epochs_of(start(server.client, words)) for words in SIZES}
        both_run = max(next(epochs).time for epochs in streams.values())
        times = {}
        for words, epochs in streams.items():
            timed = itertools.islice((event for event in epochs if event.time > both_run), EPOCHS)
            times[words] = [1e3 * (event.seconds or 0) / STEPS for event in timed]
        server.kill()
    print_table(
        "Milliseconds per step",
        ["Rows", "Time", "Ratio"],
        ([f"{n:,}", with_spread(each), ratio(each, times[SIZES[0]])] for n, each in times.items()),
    )


if __name__ == "__main__":
    main()
