"""Gives `assert_parity` a second server, on the simulated GPU, where that is built."""

import pytest

import parity
from harness import CUDA_SIM, Server


@pytest.fixture(scope="session")
def gpu_server(tmp_path_factory):
    flags = ["--device", "cuda", "--tf32", "off", "--cuda-module", CUDA_SIM]
    with Server(tmp_path_factory.mktemp("server"), *flags) as shared:
        yield shared


@pytest.fixture(autouse=True)
def _also_on_the_gpu(request, monkeypatch):
    gpu = request.getfixturevalue("gpu_server") if CUDA_SIM.exists() else None
    if gpu is not None:
        if gpu.process is None:
            gpu.start()  # A broken rule of the simulator ended it under an earlier test.
        monkeypatch.setitem(parity.OTHER_CLIENTS, "cuda", gpu.client)
    yield
    if gpu is not None:
        gpu.check_alive()
