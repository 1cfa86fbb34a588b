"""Usage: package.py BUILD TOOLCHAIN TREE

Fills TREE with the programs, the C client, the .proto files and the toolchain's libraries that they
need, so that it runs wherever it is put. glibc, NVIDIA's libraries and Open MPI are the host's.
"""

import json
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The last two are built only where there is Open MPI, or a CUDA toolkit.
FILES = ["bin/fitd", "bin/fitctl", "bin/fitd-weights", "lib/libfitd.so.1"]
OPTIONAL_FILES = ["bin/fitd-worker", "lib/libfitd_cuda.so"]
# It must be the one that the host's mpiexec belongs to, and that knows the host's network.
HOSTS_OWN = ("libmpi.so",)

PKG_CONFIG = """\
prefix=${{pcfiledir}}/../..

Name: fitd
Description: The C client of fitd
Version: {version}
Cflags: -I${{prefix}}/include
Libs: -L${{prefix}}/lib -Wl,-rpath,${{prefix}}/lib -lfitd
"""


def output_of(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


def copy_with_libraries(source: Path, target: Path, toolchain: Path, libraries: Path) -> None:
    shutil.copy(source, target)
    for name in output_of("patchelf", "--print-needed", source).split():
        library = toolchain / "lib" / name
        if library.exists() and not name.startswith(HOSTS_OWN) and not (libraries / name).exists():
            copy_with_libraries(library, libraries / name, toolchain, libraries)


def write_licences(toolchain: Path, libraries: Path, licences: Path) -> None:
    """Lists the packages that the libraries came from, with their texts where conda kept those."""
    bundled = {f"lib/{library.name}" for library in libraries.iterdir()}
    lines = ["lib/ has libraries from these packages of conda-forge, which has their sources:", ""]
    for record in sorted(toolchain.glob("conda-meta/*.json")):
        package = json.loads(record.read_text())
        if bundled.intersection(package["files"]):
            lines.append(f"{package['name']} {package['version']}: {package.get('license')}")
            texts = Path(package.get("extracted_package_dir") or record, "info", "licenses")
            if texts.is_dir():
                shutil.copytree(texts, licences / package["name"])
    (licences / "LIBRARIES").write_text("\n".join([*lines, ""]))
    shutil.copy(ROOT / "LICENSE", licences)


def main(build: Path, toolchain: Path, tree: Path) -> None:
    shutil.rmtree(tree, ignore_errors=True)
    for directory in ("bin", "include", "lib/pkgconfig", "share/fitd/licences"):
        (tree / directory).mkdir(parents=True)
    for name in FILES + [name for name in OPTIONAL_FILES if (build / name).exists()]:
        copy_with_libraries(build / name, tree / name, toolchain, tree / "lib")
        output_of("strip", "--strip-debug", tree / name)
        output_of("patchelf", "--force-rpath", "--set-rpath", "$ORIGIN/../lib", tree / name)
    (tree / "lib/libfitd.so").symlink_to("libfitd.so.1")
    shutil.copy(ROOT / "clients/c/include/fitd.h", tree / "include")
    version = output_of(tree / "bin/fitd", "--version").split()[-1]
    (tree / "lib/pkgconfig/fitd.pc").write_text(PKG_CONFIG.format(version=version))
    for proto in ROOT.glob("api/**/*.proto"):
        target = tree / "share/fitd" / proto.relative_to(ROOT)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(proto, target)
    write_licences(toolchain, tree / "lib", tree / "share/fitd/licences")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
