"""A job's TensorBoard files, on their way from the server into a directory."""

from __future__ import annotations

import math
import os
import re
import time
from pathlib import Path
from typing import Any

import grpc

from fitd._rpc import Connection, Error
from fitd.v1 import job_pb2

_ARGUMENTS = (
    "histogram_freq write_graph write_images write_steps_per_second update_freq embeddings_freq"
)
_PLAIN_PATH = re.compile(r"[\w-][\w.-]*/[\w-][\w.-]*", re.ASCII)
_PAUSE_SECONDS = 1.0


def config(callback: Any) -> dict[str, Any] | None:
    """What the server needs of Keras's callback. None for a `log_dir` that only Keras can write."""
    if "://" in callback.log_dir:
        return None
    given = {name: getattr(callback, name) for name in _ARGUMENTS.split()}
    switches = {name: bool(value) for name, value in given.items() if name.startswith("write_")}
    counts = {name: int(given[name] or 0) for name in ("histogram_freq", "embeddings_freq")}
    profiled = [callback._start_batch, callback._stop_batch]
    return given | switches | counts | {"profile_batch": profiled}


class LogDirectory:
    """Each piece has its place in its file, so any thread may fetch, and more than once."""

    def __init__(self, connection: Connection, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()
        self.path.mkdir(parents=True, exist_ok=True)
        self._connection = connection
        self._number = 0  # Of the last piece.
        self._fetched_at = -math.inf

    def fetch(self, job_id: str) -> None:
        """Writes what is new."""
        request = job_pb2.DownloadTensorBoardRequest(job_id=job_id, after_number=self._number)
        with self._connection.errors():
            for piece in self._connection.jobs.DownloadTensorBoard(request):
                if not _PLAIN_PATH.fullmatch(piece.path):
                    raise Error(grpc.StatusCode.INTERNAL, f"the server named {piece.path!r}")
                target = self.path / piece.path
                target.parent.mkdir(parents=True, exist_ok=True)
                target.touch()
                with target.open("r+b") as file:
                    file.seek(piece.offset)
                    file.write(piece.chunk)
                self._number = piece.number
        self._fetched_at = time.monotonic()

    def keep_up(self, event: job_pb2.Event) -> None:
        if event.HasField("state") or time.monotonic() - self._fetched_at > _PAUSE_SECONDS:
            self.fetch(event.job_id)
