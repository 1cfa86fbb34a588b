"""Runs clang-tidy, on every core, over those of the given files that a build compiles.

Usage: clang_tidy.py BUILD_DIRECTORY FILE...
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path


def gcc_flags(gcc: str, borrowed: Path) -> list[str]:
    """What clang needs to read a gcc command as gcc does: its headers, and its warnings' names."""

    def ask(option: str) -> str:
        return subprocess.check_output([gcc, option], text=True).strip()

    # Only gcc has omp.h here. The headers beside it, like stdatomic.h, must stay clang's.
    borrowed.mkdir(exist_ok=True)
    shutil.copy(ask("-print-file-name=include/omp.h"), borrowed)
    return [
        f"--sysroot={ask('-print-sysroot') or '/'}",
        f"--gcc-install-dir={Path(ask('-print-libgcc-file-name')).parent}",
        f"-isystem{Path(gcc).parent.parent / 'include'}",
        f"-idirafter{borrowed.resolve()}",
        "-D__malloc__(...)=__malloc__",  # omp.h gives it an argument, which clang refuses.
        "-Wno-unknown-warning-option",
        "-Wno-ignored-optimization-argument",
        "-Wno-unused-command-line-argument",
    ]


def main(build: str, *files: str) -> int:
    commands = json.loads(Path(build, "compile_commands.json").read_text())
    compiled = {Path(command["file"]).resolve() for command in commands}
    sources = [path for file in files if (path := Path(file).resolve()) in compiled]
    sources.sort(key=lambda path: -path.stat().st_size)  # No core is left with a long one last.
    flags = gcc_flags(shlex.split(commands[0]["command"])[0], Path(build, "tidy-include"))
    tidy = ["clang-tidy", "--quiet", f"-p={build}", *(f"--extra-arg={flag}" for flag in flags)]

    def passes(source: Path) -> bool:
        result = subprocess.run([*tidy, source], capture_output=True, text=True, check=False)
        if result.returncode:
            print(result.stdout or result.stderr, end="", flush=True)
        return result.returncode == 0

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        return list(pool.map(passes, sources)).count(False)


if __name__ == "__main__":
    failures = main(*sys.argv[1:])
    sys.exit(f"clang-tidy found faults in {failures} files" if failures else 0)
