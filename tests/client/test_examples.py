"""The examples learn."""

import re
import runpy

from harness import ROOT


def run_example(name, server, capsys):
    runpy.run_path(ROOT / "clients" / "examples" / name)["main"](server.address)
    return capsys.readouterr().out


def test_text(server, capsys):
    output = run_example("text.py", server, capsys)
    assert float(re.search(r"unseen definitions: (\S+)", output)[1]) > 0.75, output


def test_time_series(server, capsys):
    output = run_example("time_series.py", server, capsys)
    error, naive = map(float, re.search(r"on: (\S+) .*year: (\S+)\)", output).groups())
    assert error < 0.8 * naive, output


def test_custom_layers(server, capsys):
    output = run_example("custom_layers.py", server, capsys)
    assert float(re.search(r"validation error: (\S+)", output)[1]) < 0.3, output
