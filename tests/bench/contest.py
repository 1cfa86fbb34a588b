"""Trainers in processes of their own, which stay warm and take turns on the cores."""

import argparse
import json
import math
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import BIN
from support import note, positive, step_ms, with_spread
from trainers import BATCHED, TORCH
from workloads import WORKLOADS

FAR_BEHIND = 1.5
CALL_MS = 2  # More than Keras spends in Python on one execution.
LONG_STEP_MS = 50  # Beside this, that time is lost in the noise.
REMEMBERED = BIN.parent / "fastest-peers.json"


class Contender:
    """A process of trainers.py. It has built its model once this is made."""

    def __init__(self, name: str, workload: str) -> None:
        self.name, self.steps = name, WORKLOADS[workload].steps
        self.step_ms: list[float] = []
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        python = os.environ["PYTORCH_PYTHON"] if name in TORCH else sys.executable
        self.process = subprocess.Popen(
            [python, Path(__file__).with_name("trainers.py"), name, workload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,  # So that select() sees all that has not been read.
        )
        self.matrices = self._read()

    def __enter__(self) -> "Contender":
        return self

    def __exit__(self, *exception: object) -> None:
        if not self._log.closed:
            if self.name != "fitd":  # Which has a server to stop.
                self.process.kill()
            self.process.communicate()
            self._log.close()

    def _read(self, seconds: float | None = None) -> Any:
        assert self.process.stdout
        if not select.select([self.process.stdout], [], [], seconds)[0]:
            self.process.kill()
            raise TimeoutError
        line = self.process.stdout.readline()
        if not line:
            self._log.seek(0)
            sys.exit(f"{self.name} failed:\n{self._log.read().decode()}")
        return json.loads(line)

    def ask(self, *call: object, seconds: float | None = None) -> Any:
        """Calls a method of the trainer, and gives its first answer."""
        assert self.process.stdin
        self.process.stdin.write(json.dumps(call).encode() + b"\n")
        return self._read(seconds)

    def run_epochs(self, epochs: int, limit: float | None = None) -> list[float]:
        """Gives the times of their ends. `limit` is each one's in seconds, and twice that first."""
        first = self.ask("train", epochs, seconds=limit and 2 * limit)
        return [first, *(self._read(limit) for _ in range(epochs - 1))]

    def run_round(self, epochs: int) -> None:
        """Times that many epochs, after one that is left out."""
        self.step_ms += step_ms(self.run_epochs(epochs + 1), self.steps)

    @property
    def median_ms(self) -> float:
        return statistics.median(self.step_ms)


def add_search_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--same-peers",
        action="store_true",
        help="skip the search for the peers' best settings, where an earlier run has made it",
    )
    parser.add_argument(
        "--compile-limit",
        type=positive,
        default=600,
        metavar="SECONDS",
        help="after which a peer that is still compiling is left out; 600 by default",
    )


def prepare(
    names: Iterable[str], workload: str, cleanup: ExitStack, limit: float | None = None
) -> list[Contender]:
    """Starts them and lets them compile, side by side, since none of that is timed."""

    def start(name: str) -> Contender | None:
        contender = cleanup.enter_context(Contender(name, workload))
        try:
            contender.ask("warm_up", seconds=limit)
        except TimeoutError:
            note(f"{name}: LEFT OUT, still compiling after {limit} s")
            return None
        return contender

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        return list(filter(None, threads.map(start, names)))


def leaders(peers: list[Contender], margin: float = FAR_BEHIND) -> list[Contender]:
    """Ends those whose quickest epoch is far behind the best median, and gives the others."""
    best = min(each.median_ms for each in peers)
    for each in peers:
        if min(each.step_ms) > margin * best:
            each.__exit__()
    return [each for each in peers if min(each.step_ms) <= margin * best]


def _search(
    names: Sequence[str], workload: str, cleanup: ExitStack, compile_limit: float
) -> list[Contender]:
    """Times two epochs of each, then with more steps per execution where that could win."""
    finished: list[Contender] = []

    def best_ms() -> float:
        return min((each.median_ms for each in finished), default=math.inf)

    def try_out(peer: Contender) -> float:
        """Gives the time of a step, or what it has turned out to be above."""
        limit = 2e-3 * best_ms() * peer.steps + 1 if finished else None
        try:  # The clock is the same in every process.
            peer.step_ms = step_ms([time.perf_counter(), *peer.run_epochs(2, limit)], peer.steps)
        except TimeoutError:
            note(f"{peer.name}: stopped, far behind")
            return 2 * best_ms()
        note(f"{peer.name}: {with_spread(peer.step_ms)} ms")
        finished.append(peer)
        return min(peer.step_ms)

    times = {peer.name: try_out(peer) for peer in prepare(names, workload, cleanup, compile_limit)}
    if best_ms() < LONG_STEP_MS:
        bound = FAR_BEHIND * best_ms() + CALL_MS
        hopeful = [BATCHED[name] for name, ms in times.items() if name in BATCHED and ms < bound]
        for peer in prepare(hopeful, workload, cleanup, compile_limit):
            try_out(peer)
    if not finished:
        sys.exit(f"No peer compiled {workload} within --compile-limit")
    return sorted(leaders(finished), key=lambda each: min(each.step_ms))


def fastest_peers(
    names: Sequence[str], workload: str, cleanup: ExitStack, given: argparse.Namespace
) -> list[Contender]:
    """Those settings, or their variants, that are not far behind: warm, and the quickest first."""
    known = json.loads(REMEMBERED.read_text()) if REMEMBERED.exists() else {}
    question = f"{workload}, among {', '.join(names)}"
    if given.same_peers and question in known:
        return prepare(known[question], workload, cleanup)
    note(f"Trying the peers' settings on {workload}")
    peers = _search(names, workload, cleanup, given.compile_limit)
    REMEMBERED.write_text(json.dumps(known | {question: [peer.name for peer in peers]}, indent=1))
    for peer in peers:
        peer.step_ms.clear()
    return peers
