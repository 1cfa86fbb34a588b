"""Trains `convnet` on the whole of Fashion-MNIST through a real server, and checks its accuracy."""

import argparse
import sys
import time
from pathlib import Path

import keras
import numpy as np

import fashion_mnist
from support import fresh_server
from workloads import WORKLOADS

REQUIRED_ACCURACY = 0.88


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench accuracy", description=__doc__)
    parser.add_argument("directory", type=Path, help="holds the four .gz files")
    parser.add_argument("--epochs", type=int, default=10, help="10 by default")
    arguments = parser.parse_args()
    try:
        x, y = fashion_mnist.load(arguments.directory, "train")
        x_test, y_test = fashion_mnist.load(arguments.directory, "t10k")
    except (OSError, ValueError) as error:
        parser.error(str(error))

    keras.utils.set_random_seed(1)
    work = WORKLOADS["convnet"]
    model = work.model()
    with fresh_server() as server:
        client, scale = server.client, np.float32(255)
        began = time.perf_counter()
        client.fit(model, x / scale, y, work.batch_size, arguments.epochs, seed=1)
        seconds = time.perf_counter() - began
        accuracy = client.evaluate(model, x_test / scale, y_test, return_dict=True)["accuracy"]

    print(
        f"Test accuracy {accuracy:.2%} after {arguments.epochs} epochs, which took {seconds:.1f} s"
    )
    if not accuracy >= REQUIRED_ACCURACY:
        sys.exit(f"That is below the required {REQUIRED_ACCURACY:.0%}")


if __name__ == "__main__":
    main()
