"""Reads Fashion-MNIST. As a program, it makes the cut that the demo ships.

Usage: ./run exec python tools/fashion_mnist.py /usr/share/datasets/fashion-mnist
"""

import gzip
import sys
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

CUT = Path(__file__).resolve().parent.parent / "clients/examples/data/fashion-mnist.npz"


def _read_idx(path: Path) -> NDArray[np.uint8]:
    content = gzip.decompress(path.read_bytes())
    if content[:3] != b"\0\0\x08":
        raise ValueError(f"{path} is not an IDX file of bytes")
    rank = content[3]
    shape = np.frombuffer(content, ">u4", count=rank, offset=4)
    return np.frombuffer(content, np.uint8, offset=4 + 4 * rank).reshape(shape)


def load(directory: Path, part: str) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    """The images, as (rows, 28, 28, 1), and the labels of `part`, which is "train" or "t10k"."""
    images = _read_idx(directory / f"{part}-images-idx3-ubyte.gz")
    return images[..., np.newaxis], _read_idx(directory / f"{part}-labels-idx1-ubyte.gz")


def main(directory: str) -> None:
    x, y = (array[:5000] for array in load(Path(directory), "train"))
    x_test, y_test = (array[:1000] for array in load(Path(directory), "t10k"))
    np.savez_compressed(CUT, x=x, y=y, x_test=x_test, y_test=y_test)


if __name__ == "__main__":
    main(*sys.argv[1:])
