"""How much memory a process holds, by /proc."""

import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workloads import Arrays, Workload

if TYPE_CHECKING:
    from harness import Server

MIB = 1 << 20
SAMPLE_SECONDS = 0.002
_MAPPING = re.compile(
    r"^(\w+)-(?:\S+ +){5}(.*)\n(?:.*\n)*?Rss: +(\d+).*\n(?:.*\n)*?Anonymous: +(\d+)", re.MULTILINE
)


def _proc(owner: "Server | int") -> Path:
    if isinstance(owner, int):
        return Path(f"/proc/{owner}")
    assert owner.process is not None
    return _proc(owner.process.pid)


def _status_mib(process: Path, field: str) -> float:
    found = re.search(rf"{field}:\s+(\d+)", (process / "status").read_text())
    return int(found[1]) / 1024 if found else 0  # A process that has ended has no such field.


def peak_mib(owner: "Server | int") -> float:
    """The greatest resident set so far of a server or a process id, with mapped files' pages."""
    return _status_mib(_proc(owner), "VmHWM")


def _resident_mib(process: Path, left_out: set[str]) -> float:
    """A mapping that changes while smaps is read can come twice, so that only gives the files."""
    mappings = _MAPPING.findall((process / "smaps").read_text())
    files = {at: int(rss) - int(own) for at, name, rss, own in mappings if name not in left_out}
    return sum(files.values()) / 1024 + _status_mib(process, "RssAnon")


def _with_helpers_mib(server: Path, left_out: set[str]) -> float:
    total = _resident_mib(server, left_out)
    for listing in server.glob("task/*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            for child in map(_proc, map(int, listing.read_text().split())):
                # Until its exec, a child shows the server's pages.
                if (child / "exe").readlink() != (server / "exe").readlink():
                    total += _resident_mib(child, left_out)
    return total


def fit_peak_mib(server: "Server", work: Workload, model: Any, arrays: Arrays) -> float:
    """A new server's peak over an upload, an epoch and the saving of its result.

    The kernel's own peak counts the mapped dataset, which need not be resident at that moment, and
    no helper process. So it only bounds the answer from below, and samples give the rest.
    """
    before = set(server.data_dir.rglob("*"))
    data = server.client.upload(*arrays)
    dataset = {str(path.resolve()) for path in set(server.data_dir.rglob("*")) - before}
    peaks = [peak_mib(server)]
    with ThreadPoolExecutor(1) as thread:
        fit = thread.submit(lambda: work.submit(server.client, model, data, epochs=1).wait())
        while not fit.done():
            peaks.append(_with_helpers_mib(_proc(server), dataset))
            time.sleep(SAMPLE_SECONDS)
        fit.result()
    return max(*peaks, peak_mib(server) - float(data.size_bytes) / MIB)
