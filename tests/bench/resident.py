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
_MAPPING = re.compile(r"^\w+-\w+ (.*)\n(?:.*\n)*?Rss: +(\d+)", re.MULTILINE)


def _proc(owner: "Server | int") -> Path:
    if isinstance(owner, int):
        return Path(f"/proc/{owner}")
    assert owner.process is not None
    return _proc(owner.process.pid)


def peak_mib(owner: "Server | int") -> float:
    """The greatest resident set so far of a server or a process id, with mapped files' pages."""
    return int(re.findall(r"VmHWM:\s+(\d+)", (_proc(owner) / "status").read_text())[0]) / 1024


def _now_mib(server: "Server") -> float:
    """The resident sets of the server and its helper processes, without mapped datasets."""
    own = _MAPPING.findall((_proc(server) / "smaps").read_text())
    mappings = list(own)
    for listing in _proc(server).glob("task/*/children"):
        with suppress(FileNotFoundError, ProcessLookupError):  # It has just ended.
            for child in listing.read_text().split():
                its = _MAPPING.findall((_proc(int(child)) / "smaps").read_text())
                if its and its[0][0] != own[0][0]:  # Until its exec, it shows the server's pages.
                    mappings += its
    datasets = str(server.data_dir / "datasets")
    return sum(int(kib) for what, kib in mappings if datasets not in what) / 1024


def fit_peak_mib(server: "Server", work: Workload, model: Any, arrays: Arrays) -> float:
    """A new server's peak over an upload, an epoch and the saving of its result.

    The kernel's own peak counts the mapped dataset, which need not be resident at that moment. So
    it only bounds the answer from below, and samples of the process's mappings give the rest.
    """
    data = server.client.upload(*arrays)
    peaks = [peak_mib(server)]
    with ThreadPoolExecutor(1) as thread:
        fit = thread.submit(lambda: work.submit(server.client, model, data, epochs=1).wait())
        while not fit.done():
            peaks.append(_now_mib(server))
            time.sleep(SAMPLE_SECONDS)
        fit.result()
    return max(*peaks, peak_mib(server) - float(data.size_bytes) / MIB)
