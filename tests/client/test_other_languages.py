"""The examples that use nothing but the API's files."""

import json
import os
import re
import shutil
import subprocess

import pytest

from harness import ROOT

EXAMPLES = ROOT / "clients/examples"
DEBIANS_PACKAGES = "/usr/share/gocode"


def test_grpcurl(server):
    command = [EXAMPLES / "grpcurl.sh", server.address]
    done = subprocess.run(command, check=False, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stderr.count('"value"') >= 100  # Each epoch's loss.
    assert json.loads(done.stdout)["outputs"][0]["values"] == [pytest.approx(21, abs=0.05)]


@pytest.mark.skipif(
    not all(map(shutil.which, ["go", "protoc-gen-go", "protoc-gen-go-grpc"]))
    or not os.path.isdir(f"{DEBIANS_PACKAGES}/src/google.golang.org/grpc"),
    reason="it needs the Go packages that .ci/run installs",
)
@pytest.mark.timeout(600)
def test_go(server, tmp_path):
    example = shutil.copytree(EXAMPLES / "go", tmp_path / "src/example")
    env = os.environ | {"GO111MODULE": "off", "GOPATH": f"{tmp_path}:{DEBIANS_PACKAGES}"}
    env["CGO_ENABLED"] = "0"
    subprocess.run([example / "generate.sh", ROOT / "api"], check=True)
    subprocess.run(["go", "vet", "."], cwd=example, env=env, check=True)
    output = subprocess.check_output(["go", "run", ".", server.address], cwd=example, env=env)
    assert len(re.findall(rb"epoch \d+/20: loss", output)) == 20
    assert float(re.search(rb"at 10: (\S+)", output)[1]) == pytest.approx(21, abs=0.1)
