"""Times single-row predictions of the `mlp` workload from a C client on loopback.

Their round trip is set beside a health check's, and the throughput of 32 clients beside that of a
Python gRPC server around the jitted Keras model, with its best number of threads.
"""

import argparse
import statistics
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import grpc
import jax
import numpy as np

from fitd._arrays import array_of, tensor_of
from fitd.v1 import predict_pb2, predict_pb2_grpc, tensor_pb2
from harness import BIN, Server
from support import fresh_server
from workloads import WORKLOADS

CLIENTS, ROUNDS, PEER_THREADS = 32, 3, (1, 2, 8)
LATENCY_TARGET, THROUGHPUT_TARGET = 1.5, 3.0


def run_clients(*arguments: object) -> Any:
    command = [str(word) for word in (BIN.parent / "bench/bench_serving_load", *arguments)]
    return np.loadtxt(subprocess.check_output(command, text=True).splitlines(), ndmin=2)


@contextmanager
def python_server(model: Any, threads: int) -> Iterator[str]:
    """It answers fitd's own Predict, so both servers have the same client."""
    weights = [
        [variable.value for variable in variables]
        for variables in (model.trainable_variables, model.non_trainable_variables)
    ]
    forward = jax.jit(lambda weights, x: model.stateless_call(*weights, x, training=False)[0])

    def predict(request: predict_pb2.PredictRequest, _: Any) -> predict_pb2.PredictResponse:
        y = np.asarray(forward(weights, array_of(request.data.tensors.x[0])))
        tensor = tensor_pb2.Tensor(
            dtype=tensor_pb2.DATA_TYPE_FLOAT32, shape=y.shape, data=y.tobytes()
        )
        return predict_pb2.PredictResponse(outputs=[tensor])

    handler: Any = grpc.unary_unary_rpc_method_handler(
        predict,
        predict_pb2.PredictRequest.FromString,
        predict_pb2.PredictResponse.SerializeToString,
    )
    service = grpc.method_handlers_generic_handler(
        "fitd.v1.PredictionService", {"Predict": handler}
    )
    server = grpc.server(ThreadPoolExecutor(threads), [service])
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"127.0.0.1:{port}"
    finally:
        server.stop(None).wait()


def check_agreement(server: Server, peer: grpc.Channel, x: Any) -> None:
    request = predict_pb2.PredictRequest()
    request.model.published = "mlp"
    request.data.tensors.x.append(tensor_of("", x))
    stubs = server.predictions, predict_pb2_grpc.PredictionServiceStub(peer)
    ours, theirs = (array_of(stub.Predict(request).outputs[0]) for stub in stubs)
    np.testing.assert_allclose(ours, theirs, rtol=1e-4)


def report_latency(server: Server, seconds: float) -> None:
    health, predict = np.median(run_clients("latency", server.address, seconds, 0), axis=0)
    print(
        f"round trip: health check {health:.0f} µs, Predict {predict:.0f} µs: "
        f"{predict / health:.2f}x (target: at most {LATENCY_TARGET}x)"
    )


def report_throughput(server: Server, model: Any, seconds: float) -> None:
    def rate(address: str) -> float:
        return float(run_clients("load", address, seconds, CLIENTS).item())

    own: list[float] = []
    peers: dict[int, list[float]] = {threads: [] for threads in PEER_THREADS}
    for _ in range(ROUNDS):
        own.append(rate(server.address))
        for threads, rates in peers.items():
            with python_server(model, threads) as address:
                rates.append(rate(address))
    peer, threads = max((statistics.median(rates), threads) for threads, rates in peers.items())
    fitd = statistics.median(own)
    print(
        f"{CLIENTS} clients: fitd {fitd:.0f}/s, Python with {threads} threads {peer:.0f}/s: "
        f"{fitd / peer:.2f}x (target: at least {THROUGHPUT_TARGET}x)"
    )


def report_beside_a_fit(server: Server, seconds: float) -> None:
    work, cores = WORKLOADS["convnet"], server.client.status().cores
    job = server.client.submit(work.model(), *work.data(), work.batch_size, 10**6, threads=cores)
    next(event for event in job.events() if event.kind == "batch")
    times = run_clients("latency", server.address, seconds, 0.005)[:, 1] / 1e3
    job.cancel()
    print(
        f"beside a fit on all {cores} cores: Predict {np.median(times):.2f} ms, "
        f"and {np.percentile(times, 99):.2f} ms at the 99th percentile"
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench serving", description=__doc__)
    parser.add_argument("--seconds", type=float, default=2, help="of each measurement (2)")
    seconds = parser.parse_args().seconds
    model, (x, _) = WORKLOADS["mlp"].model(), WORKLOADS["mlp"].data()
    with fresh_server() as server:
        server.client.publish(model, "mlp")
        with python_server(model, 1) as address, grpc.insecure_channel(address) as channel:
            check_agreement(server, channel, x[:1])
        report_latency(server, 2 * seconds)
        report_throughput(server, model, seconds)
        report_beside_a_fit(server, 2 * seconds)


if __name__ == "__main__":
    main()
