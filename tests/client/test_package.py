"""What `./run package` makes works outside the checkout."""

import os
import re
import socket
import subprocess
import sys

import pytest

from harness import ROOT
from pages import run_page

pytestmark = [pytest.mark.full, pytest.mark.timeout(1200)]

MODEL = '{"class_name": "Sequential", "config": {"layers": [{"class_name": "Dense", "config": {"units": 1}}]}}'  # noqa: E501
PROGRAM = """
import subprocess
import fitd
with fitd.serve(device="cpu") as client:
    line = [[-1.0], [1.0]], [[-1.0], [3.0]]
    job = client.fit("model.json", *line, epochs=300, verbose=0, optimizer="sgd", loss="mse").job
    answer = client.predict(job, [[10.0]], verbose=0).item()
    print(f"at 10: {answer:.0f}", fitd.__file__, flush=True)
    env = {"FITD_SERVER": client.address, "FITD_TOKEN": client.token}
    subprocess.run("./example", env=env, check=True)
"""


@pytest.fixture(scope="module")
def package():
    subprocess.run([ROOT / "run", "package"], check=True)
    return ROOT / "build/package"


def test_the_page_on_deploying(package, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    run_page("deploy.md", tmp_path, address)
    assert (tmp_path / "trained.keras").exists()


def test_the_wheel_and_the_c_client_fit_on_the_tarballs_server(package, tmp_path):
    def run(*command, **options):
        return subprocess.check_output(command, cwd=tmp_path, text=True, **options)

    run("tar", "-xf", *package.glob("*.tar.gz"), "--strip-components", "1")
    assert (tmp_path / "share/fitd/api/fitd/v1/job.proto").exists()
    assert "libgrpc" in (tmp_path / "share/fitd/licences/LIBRARIES").read_text()
    for program in ("fitd", "fitctl", "fitd-weights"):
        places = re.findall(r"=> (\S+)", run("ldd", f"bin/{program}"))
        assert all(place.startswith((str(tmp_path), "/lib", "/usr/lib")) for place in places)

    (tmp_path / "model.json").write_text(MODEL)
    page = (ROOT / "docs/c-client.md").read_text()
    (tmp_path / "example.c").write_text(re.search(r"```c\n(.*?)```", page, re.DOTALL)[1])
    found = os.environ | {"PKG_CONFIG_PATH": str(tmp_path / "lib/pkgconfig")}
    flags = run("pkg-config", "--cflags", "--libs", "fitd", env=found).split()
    run("gcc", "example.c", "-o", "example", *flags)

    bare = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    run(sys.executable, "-m", "venv", "venv", env=bare)
    run("venv/bin/pip", "install", "--quiet", *package.glob("*.whl"), env=bare)
    output = run("venv/bin/python", "-c", PROGRAM, env={"PATH": f"{tmp_path}/bin:/usr/bin:/bin"})
    assert f"at 10: 21 {tmp_path}/venv" in output
    assert output.count("loss ") == 5 and (tmp_path / "trained.keras").exists()
