"""libfitd, from C programs."""

import os
import re
import subprocess

from harness import BIN, ROOT

HEADER = ROOT / "clients/c/include/fitd.h"
LIBRARY = BIN.parent / "lib/libfitd.so"


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_every_call(start_server, tmp_path):
    env = {**os.environ, "FITD_SERVER": start_server().address}
    run(BIN.parent / "unit/c_client_tour", cwd=tmp_path, env=env)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["line.json", "line.keras"]


def test_exports_what_the_header_declares_and_nothing_else():
    declared = re.findall(r"^FITD_(?:API|CALL) [^(]*?(\w+)\(", HEADER.read_text(), re.MULTILINE)
    symbols = run("nm", "--dynamic", "--defined-only", LIBRARY).split()[2::3]
    assert {symbol.split("@")[0] for symbol in symbols} == {*declared, "FITD_1"}


def test_header_stands_alone_in_c_and_cpp():
    strict = ["-fsyntax-only", "-Wall", "-Wextra", "-Wpedantic", "-Werror"]
    run("gcc", "-std=c99", *strict, "-x", "c", HEADER)
    run("g++", "-std=c++11", *strict, "-x", "c++", HEADER)


def test_example_of_the_manual(server, tmp_path):
    page = (ROOT / "docs/c-client.md").read_text()
    (tmp_path / "example.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    (tmp_path / "model.json").write_text(
        '{"class_name": "Sequential", "config": {"layers": ['
        '{"class_name": "Dense", "config": {"units": 1}}]}}'
    )
    sanitized = ["-fsanitize=address,undefined"] * (BIN.parent.name == "sanitized")
    places = [f"-I{HEADER.parent}", f"-L{LIBRARY.parent}", f"-Wl,-rpath,{LIBRARY.parent}"]
    run("gcc", "-Wall", "-Werror", *sanitized, "example.c", *places, "-lfitd", cwd=tmp_path)
    output = run("./a.out", cwd=tmp_path, env={**os.environ, "FITD_SERVER": server.address})
    assert output.count("loss") == 5
    assert (tmp_path / "trained.keras").exists()
