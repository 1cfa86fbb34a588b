"""Installs a conda environment where there is no conda, with py-rattler.

Usage: install_with_rattler.py ENVIRONMENT_YML PREFIX PACKAGE_CACHE
"""

import asyncio
import os
import sys
from pathlib import Path

import rattler


def read_lists(path: Path) -> dict[str, list[str]]:
    """The flat lists of a YAML file, by key. That is all that environment.yml uses."""
    lists: dict[str, list[str]] = {}
    items: list[str] = []
    for raw_line in path.read_text().splitlines():
        line = raw_line.partition("#")[0].strip()
        if line.startswith("- "):
            items.append(line[2:])
        elif line.endswith(":"):
            items = lists[line[:-1]] = []
    return lists


async def install(environment: Path, prefix: Path, cache: Path) -> None:
    lists = read_lists(environment)
    records = await rattler.solve(
        lists["channels"],
        [rattler.MatchSpec(spec, strict=False) for spec in lists["dependencies"]],
        gateway=rattler.Gateway(cache_dir=cache / "index"),
        virtual_packages=rattler.VirtualPackage.detect(),
    )
    await rattler.install(
        records, prefix, cache_dir=cache / "packages", show_progress=sys.stderr.isatty()
    )


if __name__ == "__main__":
    asyncio.run(install(*map(Path, sys.argv[1:])))
    os._exit(0)  # Skips Python's shutdown, which rattler's threads can outlive.
