"""The Python of docs/text.md runs as it stands."""

import re

import keras
import pytest

from harness import ROOT


@pytest.mark.timeout(600)  # Keras's string layers import TensorFlow.
def test_classifies_and_serves_text(server, monkeypatch, capsys):
    monkeypatch.chdir(ROOT)
    monkeypatch.setenv("FITD_SERVER", server.address)
    keras.utils.set_random_seed(0)
    names = {}
    page = (ROOT / "docs/text.md").read_text()
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    names["client"].close()
    assert names["history"].history["val_acc"][-1] > 0.75
    printed = capsys.readouterr().out.split()
    assert [word for word in printed if word in names["kinds"]] == ["animal", "person"]
