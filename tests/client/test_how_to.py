"""The README and the how-to pages work as written. test_package.py has the one on deploying."""

import re

import numpy as np
import pytest
from PIL import Image

from pages import run_page


def test_readme(server, tmp_path):
    output = run_page("../../README.md", tmp_path, server.address)
    assert re.search(r"Epoch 1/1.*Epoch 2/2.*\[9 2 1 1 \d\]", output, re.DOTALL)


def test_first_fit(tmp_path):
    output = run_page("first-fit.md", tmp_path, address="127.0.0.1:1")  # It starts its own server.
    assert float(re.search(r"test accuracy: (\S+)", output)[1]) > 0.7
    assert (tmp_path / "trained.keras").exists()


def test_detach(server, tmp_path):
    assert "epochs: [0, 1, 2]" in run_page("detach.md", tmp_path, server.address)
    assert (tmp_path / "trained.keras").exists()


def test_serve(start_server, tmp_path):
    server = start_server()
    ours, tritons = re.findall(
        r"(?:fitd|triton): +(\[.*\])", run_page("serve.md", tmp_path, server.address)
    )
    assert ours == tritons
    assert server.client.published_model("clothes").current_version == 1


@pytest.mark.full
@pytest.mark.timeout(900)
def test_fine_tune(server, tmp_path):
    random = np.random.default_rng(0)
    for i in range(20):
        folder = tmp_path / "photos" / ("cats", "dogs")[i % 2]
        folder.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (40 + i, 60, 3), np.uint8)).save(
            folder / f"{i}.jpg"
        )
    offline = 'weights="imagenet"', "weights=None"
    output = run_page("fine-tune.md", tmp_path, server.address, offline)
    assert "['cats', 'dogs'] skipped: []" in output
    assert re.search(r"Epoch 10/10.*Epoch 2/2.*it shows: (cats|dogs)", output, re.DOTALL)
