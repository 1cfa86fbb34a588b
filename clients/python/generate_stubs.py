"""Generates fitd/v1 from the repository's .proto files, unless it is up to date."""

import hashlib
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).resolve().parent
API = HERE.parent.parent / "api"
STUBS = HERE / "fitd" / "v1"


def main() -> None:
    protos = sorted(API.glob("fitd/v1/*.proto"))
    init = STUBS / "__init__.py"
    if not protos:
        if init.exists():  # A source archive carries its stubs.
            return
        sys.exit(f"{API} has no .proto files: build from a whole checkout of fitd")

    inputs = version("grpcio-tools").encode() + b"".join(path.read_bytes() for path in protos)
    stamp = f'"""Generated from api/fitd/v1 ({hashlib.sha256(inputs).hexdigest()[:16]})."""\n'
    if init.exists() and init.read_text() == stamp:
        return
    shutil.rmtree(STUBS, ignore_errors=True)
    outputs = [f"--{kind}_out={HERE}" for kind in ("python", "grpc_python")]
    outputs += [f"--{kind}_out=quiet:{HERE}" for kind in ("mypy", "mypy_grpc")]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", f"--proto_path={API}"]
    subprocess.run([*protoc, *outputs, *protos], check=True)
    init.write_text(stamp)


if __name__ == "__main__":
    main()
