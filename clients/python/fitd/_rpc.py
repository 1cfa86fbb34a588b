"""The channel to a server, and the one exception that its failures become."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import grpc

from fitd._access import Access
from fitd.v1 import (
    dataset_pb2_grpc,
    job_pb2,
    job_pb2_grpc,
    model_pb2_grpc,
    predict_pb2_grpc,
    serving_pb2_grpc,
)

# Bulk data moves in messages of this size. Anything smaller travels inside its request.
CHUNK_BYTES = 1 << 20
# How long a server may be away, say for a restart.
RECONNECT_SECONDS = 60
# gRPC itself cancels a call that reaches a server while that is shutting down.
_SERVER_AWAY = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)


class Error(Exception):
    """A failure, found by the server or before reaching it. `code` says which kind."""

    def __init__(self, code: grpc.StatusCode, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code.name}: {self.message}"


def invalid(message: str) -> Error:
    return Error(grpc.StatusCode.INVALID_ARGUMENT, message)


def unsupported(what: str) -> Error:
    return Error(grpc.StatusCode.UNIMPLEMENTED, f"{what} is not supported")


def status_code(number: int) -> grpc.StatusCode:
    known = (code for code in grpc.StatusCode if code.value[0] == number)
    return next(known, grpc.StatusCode.UNKNOWN)


class Connection:
    def __init__(self, address: str, access: Access) -> None:
        self.address = address
        self._closed = False
        loopback = address.startswith(("127.", "localhost:", "[::1]"))
        options = {
            "grpc.enable_http_proxy": int(not loopback),
            "grpc.max_receive_message_length": -1,
            # A restarted server should be found again soon, and by a new client at once.
            "grpc.max_reconnect_backoff_ms": 2000,
            "grpc.use_local_subchannel_pool": 1,
            # Pings end a quiet watch whose server has vanished without closing the connection.
            "grpc.keepalive_time_ms": 30_000,
            "grpc.http2.max_pings_without_data": 0,
        }
        self.channel = access.open_channel(address, list(options.items()))
        self.datasets = dataset_pb2_grpc.DatasetServiceStub(self.channel)
        self.jobs = job_pb2_grpc.JobServiceStub(self.channel)
        self.models = model_pb2_grpc.ModelServiceStub(self.channel)
        self.predictions = predict_pb2_grpc.PredictionServiceStub(self.channel)
        self.serving = serving_pb2_grpc.ServingServiceStub(self.channel)

    def close(self) -> None:
        self._closed = True
        self.channel.close()

    def server_is_away(self, error: Error) -> bool:
        return error.code in _SERVER_AWAY and not self._closed

    @contextmanager
    def errors(self) -> Iterator[None]:
        """Turns gRPC's exceptions into Error."""
        try:
            yield
        except grpc.RpcError as error:
            message = error.details() or "the call failed"
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                message = f"cannot reach fitd at {self.address}: {message}"
            raise Error(error.code(), message) from None

    def cancel(self, job_id: str) -> None:
        """For a caller that is about to raise an error of its own."""
        with suppress(grpc.RpcError):
            self.jobs.CancelJob(job_pb2.CancelJobRequest(job_id=job_id))

    def answer(self, request: job_pb2.AnswerCallRequest) -> bool:
        """False if the job no longer waits for it."""
        sent_before = False
        while True:
            try:
                with self.errors():
                    self.jobs.AnswerCall(request)
                return True
            except Error as error:
                if error.code == grpc.StatusCode.FAILED_PRECONDITION:
                    return sent_before
                if not self.server_is_away(error):
                    raise
                time.sleep(0.2)
                if not self.reconnect(RECONNECT_SECONDS):
                    raise
                sent_before = True

    def reconnect(self, seconds: float) -> bool:
        """Waits for the server to answer again, and says whether it did."""
        ready = grpc.channel_ready_future(self.channel)
        try:
            ready.result(seconds)
        except grpc.FutureTimeoutError:
            return False
        finally:
            ready.cancel()
        return True
