"""For tests of jobs that run in several processes."""

import io
import os
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

from harness import BIN
from wire import download, final, history, of_kind

needs_mpi = pytest.mark.skipif(
    not (BIN / "fitd-worker").exists(), reason="fitd was built without Open MPI"
)


def on(processes, **more):
    return {"seed": 3, "threads": 1, "num_processes": processes, **more}


def variables(server, model_id):
    """The weights and the optimizer's state of a stored model, by their paths."""
    found = {}
    with zipfile.ZipFile(io.BytesIO(download(server, model_id))) as archive:
        content = io.BytesIO(archive.read("model.weights.h5"))
    with h5py.File(content) as file:
        file.visititems(
            lambda name, item: found.update({name: item[()]} if hasattr(item, "shape") else {})
        )
    return found


def result(server, events):
    return variables(server, final(events).result_model_id)


def assert_alike(server, got, expected):
    """Two fits' histories and results are equal within rounding."""
    assert len(history(got)) == len(history(expected)) > 0
    for ours, theirs in zip(history(got), history(expected), strict=True):
        assert ours == pytest.approx(theirs, rel=2e-5, abs=1e-6)
    ours, theirs = result(server, got), result(server, expected)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=2e-5, atol=2e-6, err_msg=name)


def said(events):
    return "\n".join(log.message for log in of_kind(events, "log"))


def processes_of(server):
    """The command line of each live mpiexec, daemon or rank that names the server's data."""
    found = {}
    for entry in Path("/proc").glob("[0-9]*"):
        try:
            words = (entry / "cmdline").read_bytes().decode(errors="replace").split("\0")
        except OSError:
            continue
        if any(word.startswith(f"{server.data_dir}/incoming/") for word in words):
            found[int(entry.name)] = words
    return found


def ranks_of(server):
    """The process id of each of the server's ranks, by its number."""
    found = {}
    for pid, words in processes_of(server).items():
        try:
            settings = Path(f"/proc/{pid}/environ").read_bytes().split(b"\0")
        except OSError:
            continue
        for setting in settings:
            if words[1] == "rank" and setting.startswith(b"OMPI_COMM_WORLD_RANK="):
                found[int(setting.partition(b"=")[2])] = pid
    return found


def signal_rank(server, rank, number):
    os.kill(ranks_of(server)[rank], number)
