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

from support import note, positive, step_ms, with_spread
from trainers import BATCHED, TORCH
from workloads import WORKLOADS

FAR_BEHIND = 1.5
HOPELESS = 2.5  # Behind by more than a busy machine usually explains.
CALL_MS = 2  # More than Keras spends in Python on one execution.
LONG_STEP_MS = 50  # Beside this, that time is lost in the noise.
# In the peers' environment, so that other versions of them are searched afresh.
REMEMBERED = Path(sys.prefix, "peer-times")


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
        "--close-peers",
        action="store_true",
        help=f"leave out the peers that an earlier run found {HOPELESS} times behind the best",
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
            if contender.ask("warm_up", seconds=limit) is not None:
                return contender
            note(f"{name}: left out, since it cannot run this model")
        except TimeoutError:
            note(f"{name}: LEFT OUT, still compiling after {limit} s")
        return None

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
) -> tuple[list[Contender], dict[str, float]]:
    """Times two epochs of each, then with more steps per execution where that could win.

    Gives those that finished, and for each name the least time that a step of it may take.
    """
    finished: list[Contender] = []

    def best_ms() -> float:
        return min((min(each.step_ms) for each in finished), default=math.inf)

    def try_out(peer: Contender) -> float:
        limit = 1e-3 * HOPELESS * best_ms() * peer.steps + 1 if finished else None
        try:  # The clock is the same in every process.
            peer.step_ms = step_ms([time.perf_counter(), *peer.run_epochs(2, limit)], peer.steps)
        except TimeoutError:
            note(f"{peer.name}: stopped, far behind")
            return HOPELESS * best_ms()
        note(f"{peer.name}: {with_spread(peer.step_ms)} ms")
        finished.append(peer)
        return min(peer.step_ms)

    times = {peer.name: try_out(peer) for peer in prepare(names, workload, cleanup, compile_limit)}
    if not finished:
        sys.exit(f"No peer compiled {workload} within --compile-limit")
    if best_ms() < LONG_STEP_MS:
        bound = FAR_BEHIND * best_ms() + CALL_MS
        hopeful = {BATCHED[name]: name for name in times if name in BATCHED and times[name] < bound}
        for peer in prepare(hopeful, workload, cleanup, compile_limit):
            times[hopeful[peer.name]] = min(times[hopeful[peer.name]], try_out(peer))
    return finished, times


def fastest_peers(
    names: Sequence[str], workload: str, cleanup: ExitStack, given: argparse.Namespace
) -> list[Contender]:
    """Those settings, or their variants, that are not far behind: warm, and the quickest first."""
    memory = REMEMBERED / f"{workload}.json"
    known: dict[str, float] = json.loads(memory.read_text()) if memory.exists() else {}
    if given.close_peers:
        best = min(known.get(name, math.inf) for name in names)
        names = [name for name in names if known.get(name, 0) < HOPELESS * best]
    note(f"Trying the peers' settings on {workload}")
    finished, times = _search(names, workload, cleanup, given.compile_limit)
    REMEMBERED.mkdir(exist_ok=True)
    memory.write_text(json.dumps(known | times, indent=1))
    peers = sorted(leaders(finished), key=lambda each: min(each.step_ms))
    for peer in peers:
        peer.step_ms.clear()
    return peers
