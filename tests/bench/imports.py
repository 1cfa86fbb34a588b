"""Times uploads of each format at two sizes, and trains on a dataset beyond the memory limit.

Wall time is from the call of `upload` to its answer, and processor time is the server's alone.
Memory is how far the peak resident set of a fresh server (VmHWM) rises. That counts the pages of
mapped files, and not the kernel's cache of them.
"""

from __future__ import annotations

import gzip
import io
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from harness import Server
from resident import MIB, peak_mib
from support import fresh_server, print_table

PIXELS = np.random.default_rng(0).integers(0, 16, (10_000, 28, 28), dtype="uint8")


def write_npy(path: Path, scale: int) -> None:
    with path.open("wb") as file:
        np.save(file, np.asfortranarray(np.tile(PIXELS, (scale, 1, 1))))


def write_npz(path: Path, scale: int) -> None:
    with path.open("wb") as file:
        np.savez_compressed(file, x=np.tile(PIXELS, (scale, 1, 1)))


def write_idx(path: Path, scale: int) -> None:
    header = b"\0\0\x08\x03" + np.array([scale * len(PIXELS), 28, 28], ">u4").tobytes()
    path.write_bytes(gzip.compress(header) + gzip.compress(PIXELS.tobytes()) * scale)


def write_csv(path: Path, scale: int) -> None:
    values = np.random.default_rng(0).normal(size=(1000, 20))
    rows = "".join(",".join(f"{v:.5f}" for v in row) + f",class{row.argmax()}\n" for row in values)
    path.write_text(",".join(f"x{i}" for i in range(20)) + ",label\n" + rows * 40 * scale)


def write_photos(path: Path, scale: int) -> None:
    photo = io.BytesIO()
    Image.fromarray(PIXELS[:3].T * 16).resize((500, 375)).save(photo, "JPEG", quality=90)
    for i in range(100 * scale):
        (path / str(i % 10)).mkdir(parents=True, exist_ok=True)
        (path / str(i % 10) / f"{i}.jpg").write_bytes(photo.getvalue())


FORMATS: dict[str, tuple[Callable[[Path, int], None], dict[str, Any]]] = {
    ".npy in Fortran order": (write_npy, {}),
    "Compressed .npz": (write_npz, {}),
    "Gzipped IDX": (write_idx, {}),
    "CSV of 21 columns": (write_csv, {"target": "label"}),
    "500x375 JPEGs to 224x224": (write_photos, {"image_size": 224}),
}


def processor_seconds(server: Server) -> float:
    assert server.process is not None
    user, system = Path(f"/proc/{server.process.pid}/stat").read_text().split()[13:15]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def time_import(name: str, scale: int) -> list[object]:
    write, options = FORMATS[name]
    with fresh_server() as server:
        write(path := server.data_dir.with_name("input"), scale)
        server.client.datasets()
        idle, spent, began = peak_mib(server), processor_seconds(server), time.perf_counter()
        data = server.client.upload(path, **options)
        seconds, memory = time.perf_counter() - began, peak_mib(server) - idle
        spent = processor_seconds(server) - spent
    size = f"{data.size_bytes / MIB:.0f} MiB"
    return [
        name,
        f"{scale}×",
        data.rows,
        size,
        f"{seconds:.2f} s",
        f"{spent:.2f} s",
        f"{memory:.0f} MiB",
    ]


def train_beyond_the_limit(size_mib: int, limit_mib: int) -> str:
    batch = np.ones((32, 128, 128, 4), "uint8"), np.zeros(32)
    configs = {"GlobalAveragePooling2D": {}, "Dense": {"units": 1}}
    layers = [{"class_name": name, "config": config} for name, config in configs.items()]
    model = json.dumps({"class_name": "Sequential", "config": {"layers": layers}})
    with fresh_server("--memory-limit", f"{limit_mib}M") as server:
        data = server.client.upload(batch for _ in range(size_mib // 2))
        server.client.fit(model, data, optimizer="sgd", loss="mse", verbose=0)
        return (
            f"A shuffled epoch of {size_mib} MiB with --memory-limit {limit_mib}M: "
            f"the server's peak was {peak_mib(server):.0f} MiB in all."
        )


def main() -> None:
    print_table(
        "Uploads",
        ["Format", "Scale", "Rows", "Dataset", "Wall", "Processor", "Memory"],
        (time_import(name, scale) for name in FORMATS for scale in (1, 10)),
    )
    for size_mib in (200, 2000):
        print(train_beyond_the_limit(size_mib, 64), flush=True)


if __name__ == "__main__":
    main()
