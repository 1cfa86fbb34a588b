"""Forecasts next year's sunspot number from the last twelve years', with a GRU.

Start a server, then: python clients/examples/time_series.py [ADDRESS]
"""

import sys
from pathlib import Path

import keras
import numpy as np

import fitd

DATA = Path(__file__).parent / "data" / "sunspots.csv"
WINDOW, FIRST_TEST_YEAR, SCALE = 12, 1921, 100


def main(address: str | None = None) -> None:
    years, spots = np.loadtxt(DATA, np.float32, delimiter=",", skiprows=1, unpack=True)
    windows = np.lib.stride_tricks.sliding_window_view(spots / SCALE, WINDOW + 1)[..., None]
    x, y = windows[:, :-1], windows[:, -1]
    test = years[WINDOW:] >= FIRST_TEST_YEAR

    keras.utils.set_random_seed(1)
    model = keras.Sequential(
        [keras.Input((WINDOW, 1)), keras.layers.GRU(16), keras.layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(0.005), "mean_squared_error")

    with fitd.connect(address) as client:
        client.fit(model, x[~test], y[~test], epochs=100, seed=1, verbose=0)
        forecasts = client.predict(model, x[test], verbose=0)

    error = SCALE * np.abs(forecasts - y[test]).mean()
    naive = SCALE * np.abs(x[test, -1] - y[test]).mean()
    print(f"Mean error from {FIRST_TEST_YEAR} on: {error:.1f} (repeating last year: {naive:.1f})")


if __name__ == "__main__":
    main(*sys.argv[1:])
