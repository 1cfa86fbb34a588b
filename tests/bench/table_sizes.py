"""Times sparse_adam on the `embedding` workload's model with 1 and 10 million rows, in turns.

It needs 16 GB of memory. The model goes as JSON and each job is cancelled, so no table is saved.
"""

import statistics
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

import fitd
from harness import Server

SIZES, ROUNDS, EPOCHS, STEPS, BATCH_SIZE = (1_000_000, 10_000_000), 3, 4, 256, 256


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


def step_ms(client: fitd.Client, words: int) -> list[float]:
    random, rows = np.random.default_rng(0), STEPS * BATCH_SIZE
    x, y = random.integers(0, words, (rows, 20), np.int32), random.integers(0, 2, (rows, 1))
    job = client.submit(model_of(words), x, y, BATCH_SIZE, epochs=1_000_000)
    ends = []
    for event in job.events():
        if event.kind == "epoch":
            ends.append(event.time.timestamp())
            if len(ends) == EPOCHS:
                job.cancel()
    if len(ends) < EPOCHS:
        job.wait()  # Raises the job's error.
    return list(1e3 * np.diff(ends[:EPOCHS]) / STEPS)


def main() -> None:
    times: dict[int, list[float]] = {words: [] for words in SIZES}
    with tempfile.TemporaryDirectory() as place, Server(Path(place), "--device", "cpu") as server:
        for words in SIZES * ROUNDS:
            times[words] += step_ms(server.client, words)
    smallest = statistics.median(times[SIZES[0]])
    for words, each in times.items():
        median, spread = statistics.median(each), f"{min(each):.3f} to {max(each):.3f}"
        print(f"{words:>10,} rows: {median:.3f} ms per step ({spread}), {median / smallest:.2f}x")


if __name__ == "__main__":
    main()
