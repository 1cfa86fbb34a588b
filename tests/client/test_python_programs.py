"""The client as other programs meet it: on a terminal, in a pipe, installed, and in the demo."""

import contextlib
import os
import pty
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from harness import ROOT

PROGRAM = """
import sys
import fitd
from python_models import dense_config, labelled_rows

client = fitd.connect()
x, y = labelled_rows(int(sys.argv[1]))
verbose = {"auto": "auto", "0": 0, "2": 2}[sys.argv[2]]
job = client.fit(dense_config(), x, y, batch_size=1, epochs=2, verbose=verbose).job
client.evaluate(job, x, y, verbose=verbose)
assert client.predict(job, x, verbose=verbose).shape == (len(x), 3)
assert not {"keras", "jax", "tensorflow"} & set(sys.modules)
"""
LINES = (
    r"(Epoch [12]/2 - \S+ - \S+/step - loss: \d\.\d{4} - accuracy: \d\.\d{4}\n){2}"
    r"Evaluate - .* - loss: \d\.\d{4} - accuracy: \d\.\d{4}\n"
    r"Predict \d+ rows - \S+\n"
)


def environment(server, *paths):
    python_path = os.pathsep.join(map(str, [Path(__file__).parent, *paths]))
    return {**os.environ, "FITD_SERVER": server.address, "PYTHONPATH": python_path}


def run_in_terminal(command, env):
    ours, theirs = pty.openpty()
    with subprocess.Popen(command, stdout=theirs, env=env) as process:
        os.close(theirs)
        output = b""
        with contextlib.suppress(OSError):  # Linux ends a terminal's output with EIO.
            while chunk := os.read(ours, 65536):
                output += chunk
    os.close(ours)
    assert process.returncode == 0
    return output.decode().replace("\r\n", "\n")


@pytest.mark.parametrize(("verbose", "expected"), [("auto", LINES), ("0", "")], ids=["auto", "0"])
def test_a_pipe_gets_plain_lines_and_keras_stays_unloaded(server, verbose, expected):
    command = [sys.executable, "-c", PROGRAM, "50", verbose]
    output = subprocess.check_output(command, env=environment(server, ROOT / "clients/python"))
    assert re.fullmatch(expected, output.decode())


def test_a_terminal_gets_a_bar_that_fits_and_leaves_the_same_lines(server):
    env = environment(server, ROOT / "clients/python") | {"COLUMNS": "70", "PYTHONUTF8": "1"}
    output = run_in_terminal([sys.executable, "-c", PROGRAM, "100000", "auto"], env)
    bars = re.findall(r"\r(Epoch \d/2 [━·]{20} +\d+/100000 - ETA \d[^\r]*)", output)
    assert bars and max(map(len, bars)) < 70
    assert re.fullmatch(LINES, re.sub(r"[^\n]*\r", "", output))
    assert re.fullmatch(LINES, run_in_terminal([sys.executable, "-c", PROGRAM, "50", "2"], env))


@pytest.mark.filterwarnings("error::UserWarning")
def test_stock_keras_opens_the_demos_file_and_agrees_with_it(tmp_path):
    import keras

    demo, path = ROOT / "clients/examples/demo.py", tmp_path / "demo.keras"
    env = {**os.environ, "PYTHONPATH": str(ROOT / "clients/python"), "TMPDIR": str(tmp_path)}
    command = [sys.executable, demo, "--epochs", "1", "--output", path]
    output = subprocess.check_output(command, env=env, text=True)
    assert list(tmp_path.iterdir()) == [path]
    assert "is: Ankle boot" in output

    with np.load(ROOT / "clients/examples/data/fashion-mnist.npz") as data:
        predictions = keras.models.load_model(path).predict(data["x_test"], verbose=0)
        accuracy = np.mean(predictions.argmax(axis=1) == data["y_test"])
    assert accuracy > 0.7
    reported = re.findall(r"val_accuracy: (\S+)", output)[-1]
    assert float(reported) == pytest.approx(accuracy, abs=0.0015)  # One image in a thousand.


@pytest.mark.full
@pytest.mark.timeout(600)
def test_pip_installs_it_from_a_git_url(server, tmp_path):
    repository, venv = tmp_path / "repository", tmp_path / "venv"
    for directory in ("api", "clients/python"):
        shutil.copytree(ROOT / directory, repository / directory)
    shutil.copy(ROOT / ".gitignore", repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Test"]):
        subprocess.run([*git, *arguments], check=True)

    env, python = environment(server), venv / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", venv], check=True)
    url = f"git+file://{repository}#subdirectory=clients/python"
    subprocess.run([python, "-m", "pip", "install", "--quiet", url], env=env, check=True)
    output = subprocess.check_output([python, "-c", PROGRAM, "50", "auto"], env=env, text=True)
    assert re.fullmatch(LINES, output)
    assert list(venv.glob("lib/*/site-packages/fitd/py.typed"))
