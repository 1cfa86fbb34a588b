"""How the server as a whole is doing."""

from __future__ import annotations

from collections.abc import Generator
from dataclasses import dataclass
from datetime import datetime, timezone

from fitd._rpc import Connection, invalid
from fitd.v1 import job_pb2, server_pb2, server_pb2_grpc

_LEVELS = {
    "debug": job_pb2.LOG_LEVEL_DEBUG,
    "info": job_pb2.LOG_LEVEL_INFO,
    "warning": job_pb2.LOG_LEVEL_WARNING,
    "error": job_pb2.LOG_LEVEL_ERROR,
}


@dataclass(frozen=True)
class ServerStatus:
    """`metrics` has what Prometheus gets, by names like `fitd_jobs{state="queued"}`."""

    version: str
    start_time: datetime
    devices: list[str]
    cores: int
    workers: int
    memory_limit_bytes: int
    memory_used_bytes: int
    queued_jobs: int
    running_jobs: int
    compiles: int
    metrics: dict[str, float]


@dataclass(frozen=True)
class LogLine:
    sequence: int
    time: datetime
    level: str
    message: str


def status(connection: Connection) -> ServerStatus:
    stub = server_pb2_grpc.ServerServiceStub(connection.channel)
    with connection.errors():
        reply = stub.GetStatus(server_pb2.GetStatusRequest())
    return ServerStatus(
        reply.version,
        reply.start_time.ToDatetime(timezone.utc),
        list(reply.devices),
        reply.cores,
        reply.workers,
        reply.memory_limit_bytes,
        reply.memory_used_bytes,
        reply.queued_jobs,
        reply.running_jobs,
        reply.compiles,
        {metric.name: metric.value for metric in reply.metrics},
    )


def log(connection: Connection, level: str, *, follow: bool) -> Generator[LogLine]:
    if level not in _LEVELS:
        raise invalid(f"level must be one of {', '.join(_LEVELS)}, not {level!r}")
    names = {number: name for name, number in _LEVELS.items()}
    stub = server_pb2_grpc.ServerServiceStub(connection.channel)
    stream = stub.WatchLog(server_pb2.WatchLogRequest(level=_LEVELS[level], follow=follow))
    try:
        with connection.errors():
            for line in (line for reply in stream for line in reply.lines):
                time = line.time.ToDatetime(timezone.utc)
                yield LogLine(line.sequence, time, names.get(line.level, "unknown"), line.message)
    finally:
        stream.cancel()
