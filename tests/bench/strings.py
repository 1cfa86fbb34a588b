"""Times adapting a TextVectorization and running it over a corpus, beside Keras on TensorFlow.

Both get the strings in memory, so fitd's times include their upload, once. Memory is how far the
server's peak resident set rises, with the pages of mapped files.
"""

from __future__ import annotations

import gzip
import sys
import time
from collections.abc import Callable

import keras
import numpy as np

from harness import ROOT
from resident import peak_mib
from support import fresh_server, print_table

TABLE = gzip.decompress((ROOT / "clients/examples/data/definitions.tsv.gz").read_bytes()).decode()
DEFINITIONS = [line.split("\t")[1] for line in TABLE.splitlines()]


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def make_model() -> keras.Model:
    vectorize = keras.layers.TextVectorization(max_tokens=20_000, output_sequence_length=200)
    text = keras.Input((1,), dtype="string")
    return keras.Model(text, keras.ops.max(vectorize(text), axis=1))


def compare(rows: int) -> list[object]:
    picks = np.random.default_rng(0).integers(0, len(DEFINITIONS), (rows, 10))
    x = np.array([[" ".join(DEFINITIONS[i] for i in row)] for row in picks], object)
    ours, theirs, outputs = make_model(), make_model(), []
    tensor = keras.ops.convert_to_tensor(x, "string")
    keras_adapt = seconds(lambda: theirs.layers[1].adapt(tensor))
    keras_run = seconds(lambda: outputs.append(theirs.predict(tensor, 1024, verbose=0)))
    with fresh_server() as server:
        client, stored = server.client, []
        client.datasets()
        idle = peak_mib(server)
        upload = seconds(lambda: stored.append(client.upload(x)))
        adapt = seconds(lambda: client.adapt(ours, stored[0]))
        run = seconds(lambda: outputs.append(client.predict(ours, stored[0], 1024, verbose=0)))
        memory = peak_mib(server) - idle
    np.testing.assert_array_equal(*outputs)
    times = (f"{each:.2f} s" for each in (upload, adapt, keras_adapt, run, keras_run))
    faster = f"{(keras_adapt + keras_run) / (upload + adapt + run):.1f}×"
    return [rows, f"{stored[0].size_bytes >> 20} MiB", *times, faster, f"{memory:.0f} MiB"]


def main(rows: str = "10000") -> None:
    times = ["Upload", "Adapt", "In Keras", "Run", "In Keras"]
    print_table(
        "TextVectorization",
        ["Rows", "Text", *times, "Faster in all", "Memory"],
        (compare(int(rows) * scale) for scale in (1, 10)),
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
