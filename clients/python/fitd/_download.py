"""Stored models on their way into files."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from fitd._rpc import Connection
from fitd.v1 import model_pb2


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """A new file, which takes the place of `path` only once it is whole."""
    target = Path(path)
    partial = target.with_name(f".{target.name}.{uuid.uuid4().hex}")
    try:
        with partial.open("xb") as file:
            yield file
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def download_model(connection: Connection, model_id: str, file: IO[bytes]) -> None:
    """A download that breaks goes on where it broke."""
    request = model_pb2.DownloadModelRequest(model_id=model_id)

    def fetch(_: bool) -> None:
        for response in connection.models.DownloadModel(request):
            file.write(response.chunk)
            request.offset += len(response.chunk)

    connection.patiently(fetch)
