"""fitd.serve()"""

import gc
import os
import signal
import subprocess
import sys
import time

import grpc
import pytest

import fitd
from harness import BIN, ROOT
from python_models import dense_config, labelled_rows

OPTIONS = {"program": BIN / "fitd", "device": "cpu"}


def test_it_is_private_and_leaves_nothing():
    with fitd.serve(**OPTIONS, workers=1) as client:
        assert client.status().workers == 1
        with pytest.raises(fitd.Error) as refused:
            fitd.connect(client.address).jobs()
        assert refused.value.code == grpc.StatusCode.UNAUTHENTICATED
    assert not client.log_path.parent.exists()


def test_a_data_dir_stays_and_a_job_keeps_its_server(tmp_path):
    job = fitd.serve(**OPTIONS, data_dir=tmp_path).submit(dense_config(), *labelled_rows(8))
    gc.collect()
    assert job.wait(verbose=0).epoch == [0]
    job_id = job.id
    del job
    gc.collect()
    with fitd.serve(**OPTIONS, data_dir=tmp_path) as client:
        assert client.job(job_id).state == "succeeded"


def test_it_closes_while_a_forked_child_lives():
    client = fitd.serve(**OPTIONS)
    _, _, (keeper, _), _ = client._stop.peek()
    with open(os.dup(keeper.stdin.fileno()), "wb"):  # As a worker of multiprocessing has it.
        client.close()
    assert keeper.returncode == 0


def test_what_goes_wrong_is_named():
    with pytest.raises(fitd.Error, match=r"did not start.*--no-such-flag"):
        fitd.serve(**OPTIONS, no_such_flag=1)
    with pytest.raises(fitd.Error, match="there is no program /absent"):
        fitd.serve(program="/absent")


def test_it_ends_with_a_program_that_is_killed(tmp_path):
    code = f"import fitd, os; s = fitd.serve(program='{BIN}/fitd'); os.kill(os.getpid(), 9)"
    env = os.environ | {"PYTHONPATH": str(ROOT / "clients/python"), "TMPDIR": str(tmp_path)}
    assert (
        subprocess.run([sys.executable, "-c", code], env=env, check=False).returncode
        == -signal.SIGKILL
    )
    (log,) = tmp_path.glob("fitd-*/log")
    while "stopping" not in log.read_text():
        time.sleep(0.05)
