"""Health, reflection, limits on calls, and a client that has nothing but grpcurl."""

import json
import os
import subprocess
import time

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

import wire
from fitd.v1 import dataset_pb2, job_pb2, job_pb2_grpc, model_pb2, predict_pb2
from harness import ROOT
from wire import Code, fails

SERVICES = [
    service
    for module in (dataset_pb2, job_pb2, model_pb2, predict_pb2)
    for service in module.DESCRIPTOR.services_by_name.values()
]


def grpcurl(server, *words, request=None):
    body = [] if request is None else ["-d", json.dumps(request)]
    command = ["grpcurl", "-plaintext", *body, server.address, *words]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout + result.stderr


def test_grpcurl_finds_every_service_with_its_comments(server):
    assert set(grpcurl(server, "list").split()) == {
        *(service.full_name for service in SERVICES),
        "fitd.v1.AdaptService",
        "fitd.v1.AugmentationService",
        "fitd.v1.ServerService",
        "fitd.v1.ServingService",
        "inference.GRPCInferenceService",
        "grpc.health.v1.Health",
        "grpc.reflection.v1.ServerReflection",
        "grpc.reflection.v1alpha.ServerReflection",
    }
    assert "// Submits a fit" in grpcurl(server, "describe", "fitd.v1.JobService.Fit")


def test_every_method_of_the_api_is_served(server):
    for method in (method for service in SERVICES for method in service.methods):
        call = server.channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        with fails(Code.INVALID_ARGUMENT, f"not a valid {method.input_type.full_name}"):
            list(call(iter([b"\xff"])))


def test_the_manuals_grpcurl_commands_train_and_predict(server):
    blocks = (ROOT / "docs/api.md").read_text().split("```sh\n")[1:]
    script = "".join(block.split("```")[0] for block in blocks)
    script = script.replace("127.0.0.1:50051", server.address)
    output = subprocess.run(["bash", "-ec", script], capture_output=True, text=True, check=True)
    assert "JOB_STATE_SUCCEEDED" in output.stdout
    answer = json.loads(output.stdout[output.stdout.rindex("\n{") :])
    assert answer["outputs"][0]["values"] == pytest.approx([21], abs=0.1)


def test_health(server):
    method = "grpc.health.v1.Health/Check"
    for service in ("", "fitd.v1.JobService"):
        answer = json.loads(grpcurl(server, method, request={"service": service}))
        assert answer == {"status": "SERVING"}
    assert "NotFound" in grpcurl(server, method, request={"service": "other"})
    watch = server.channel.unary_stream("/grpc.health.v1.Health/Watch")(b"\x0a\x05other")
    assert next(watch) == b"\x08\x03"
    watch.cancel()


@pytest.mark.parametrize("version", ["v1", "v1alpha"])
def test_reflection(server, tmp_path, version):
    package = f"grpc.reflection.{version}"
    proto = f"grpc/reflection/{version}/reflection.proto"
    subprocess.run(["protoc", "-I", ROOT / "api", "-o", tmp_path / "set", proto], check=True)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(descriptor_pb2.FileDescriptorSet.FromString((tmp_path / "set").read_bytes()).file[0])
    request, response = (
        message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}"))
        for name in ("ServerReflectionRequest", "ServerReflectionResponse")
    )
    call = server.channel.stream_stream(
        f"/{package}.ServerReflection/ServerReflectionInfo",
        request.SerializeToString,
        response.FromString,
    )

    def files(answer):
        assert not answer.HasField("error_response")
        packed = answer.file_descriptor_response.file_descriptor_proto
        return [descriptor_pb2.FileDescriptorProto.FromString(file).name for file in packed]

    symbols = ["fitd.v1.JobService.Fit", "fitd.v1.Job", "fitd.v1.Job.state", "fitd.v1.JobKind"]
    questions = [request(file_containing_symbol=symbol) for symbol in symbols]
    questions += [request(file_by_filename="fitd/v1/job.proto")]
    answers = list(call(iter(questions)))
    assert [answer.original_request for answer in answers] == questions
    for answer in answers:
        assert files(answer)[0] == "fitd/v1/job.proto"
        assert files(answer).count("fitd/v1/tensor.proto") == 1

    unknown = [request(file_containing_symbol=s) for s in ("", "fitd.v1", "fitd.v1.Job.nothing")]
    unknown += [request(file_by_filename="x"), request(file_containing_extension={})]
    assert [answer.error_response.error_code for answer in call(iter(unknown))] == [5] * 5
    (answer,) = call(iter([request(all_extension_numbers_of_type="fitd.v1.Job")]))
    assert answer.all_extension_numbers_response.base_type_name == "fitd.v1.Job"


def test_idle_watchers_hold_no_thread_and_calls_have_a_limit(start_server):
    server = start_server("--workers", 1, "--max-calls", 1000)
    wire.watch_until(server, wire.submit_endless(server).id, "log")
    request = job_pb2.WatchJobRequest(job_id=wire.submit(server, execution={"priority": -1}).id)
    calls = [server.jobs.WatchJob(request) for _ in range(990)]
    for call in calls:
        next(call)
    with fails(Code.RESOURCE_EXHAUSTED, "--max-calls"):
        while len(calls) <= 1000:
            calls.append(server.jobs.WatchJob(request))
            next(calls[-1])
    assert len(os.listdir(f"/proc/{server.process.pid}/task")) < 300
    assert server.channel.unary_unary("/grpc.health.v1.Health/Check")(b"") == b"\x08\x01"

    for call in calls[500:]:
        call.cancel()
    wire.eventually(lambda: "fitd.v1.JobService" in grpcurl(server, "list"))
    server.jobs.CancelJob(job_pb2.CancelJobRequest(job_id=request.job_id))
    for call in calls[:500]:
        assert wire.states([response.event for response in call]) == ["CANCELLED"]


@pytest.mark.full
def test_a_quiet_stream_survives_its_clients_pings(start_server):
    server = start_server()
    job = wire.submit_endless(server)
    options = [("grpc.keepalive_time_ms", 10_000), ("grpc.http2.max_pings_without_data", 0)]
    with grpc.insecure_channel(server.address, options) as channel:
        request = job_pb2.WatchJobRequest(job_id=job.id, after_sequence=2**62)
        call = job_pb2_grpc.JobServiceStub(channel).WatchJob(request)
        time.sleep(60)
        wire.cancel(server, job.id)
        assert list(call) == []
