"""Learns from a dictionary definition what kind of thing it defines, with a bidirectional LSTM.

Start a server, then: python clients/examples/text.py [ADDRESS]
"""

import gzip
import re
import sys
from collections import Counter
from pathlib import Path

import keras
import numpy as np
from numpy.typing import NDArray

import fitd

DATA = Path(__file__).parent / "data" / "definitions.tsv.gz"
PADDING, UNKNOWN = 0, 1
LENGTH, TRAINING_ROWS = 20, 4000


def words(text: str) -> list[str]:
    return re.findall(r"[a-z]+", text.lower())


def encode(texts: list[str], ids: dict[str, int]) -> NDArray[np.int32]:
    rows = np.full((len(texts), LENGTH), PADDING, np.int32)
    for row, text in zip(rows, texts, strict=True):
        found = [ids.get(word, UNKNOWN) for word in words(text)[:LENGTH]]
        row[: len(found)] = found
    return rows


def main(address: str | None = None) -> None:
    table = [line.split("\t") for line in gzip.decompress(DATA.read_bytes()).decode().splitlines()]
    texts = [text for _, text in table]
    kinds, y = np.unique([kind for kind, _ in table], return_inverse=True)
    counts = Counter(word for text in texts[:TRAINING_ROWS] for word in words(text))
    common = [word for word, count in counts.items() if count > 1]
    ids = {word: number for number, word in enumerate(common, UNKNOWN + 1)}
    x = encode(texts, ids)

    keras.utils.set_random_seed(1)
    model = keras.Sequential(
        [
            keras.Input((LENGTH,), dtype="int32"),
            keras.layers.Embedding(len(ids) + 2, 32, mask_zero=True),
            keras.layers.Bidirectional(keras.layers.LSTM(32, dropout=0.3)),
            keras.layers.Dense(len(kinds), activation="softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.003), "sparse_categorical_crossentropy", metrics=["acc"])

    with fitd.connect(address) as client:
        client.fit(model, x[:TRAINING_ROWS], y[:TRAINING_ROWS], epochs=4, seed=1)
        _, accuracy = client.evaluate(model, x[TRAINING_ROWS:], y[TRAINING_ROWS:], verbose=0)
        new = ["a small bird with a red head", "someone who repairs old clocks"]
        for text, scores in zip(
            new, client.predict(model, encode(new, ids), verbose=0), strict=True
        ):
            print(f"{text}: {kinds[scores.argmax()]}")
    print(f"Accuracy on unseen definitions: {accuracy:.3f} (guessing: {1 / len(kinds):.3f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
