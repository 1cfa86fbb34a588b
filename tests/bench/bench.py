"""Times fitd, through a real server, side by side with its peers on the same cores.

Each peer's settings are tried once, and one that takes twice as long as the best peer's so far is
stopped. Each remaining peer's fastest then takes turns with fitd for several rounds.
A round's first epoch is left out, and the others are timed from one epoch's end to the next.
"""

import argparse
import itertools
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

from trainers import TRAINERS
from workloads import WORKLOADS


class Contender:
    """A process of trainers.py."""

    def __init__(self, trainer: str, setting: str, workload: str) -> None:
        self.trainer, self.setting = trainer, setting
        self.first_step = 0.0  # Seconds.
        self.trial = 0.0  # Seconds for an epoch.
        self.step_ms: list[float] = []
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        program = Path(__file__).with_name("trainers.py")
        self._process = subprocess.Popen(
            [TRAINERS[trainer].python, program, trainer, setting, workload],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            bufsize=0,  # So that select() sees all that has not been read.
        )
        self.steps = self._read("ready")

    def _read(self, expected: str, seconds: float | None = None) -> float:
        assert self._process.stdout
        if not select.select([self._process.stdout], [], [], seconds)[0]:
            self._process.kill()
            raise TimeoutError
        line = self._process.stdout.readline()
        if not line:
            self._log.seek(0)
            sys.exit(f"{self.trainer} ({self.setting}) failed:\n{self._log.read().decode()}")
        what, value = json.loads(line)
        assert what == expected, what
        return float(value)

    def _train(self, epochs: int) -> None:
        assert self._process.stdin
        self._process.stdin.write(b"%d\n" % epochs)

    def try_out(self, own_best: "Contender | None", epoch_limit: float | None) -> None:
        """Compiles, then times one epoch. Raises TimeoutError where it is far behind."""
        self._train(2)
        compile_limit = 3 * (own_best.first_step + own_best.trial) + 10 if own_best else None
        self.first_step = self._read("first_step", compile_limit)
        began = self._read("epoch_end", epoch_limit)
        self.trial = self._read("epoch_end", epoch_limit) - began

    def run_round(self, epochs: int) -> None:
        self._train(epochs + 1)
        ends = [self._read("epoch_end") for _ in range(epochs + 1)]
        self.step_ms += [1e3 * (b - a) / self.steps for a, b in itertools.pairwise(ends)]

    def close(self) -> None:
        if not self._log.closed:
            self._process.communicate()
            self._log.close()


def find_best(
    trainer: str, workload: str, peers: list[Contender], cleanup: ExitStack
) -> list[Contender]:
    """Gives the trainer's fastest setting, or nothing if all are far behind `peers`."""
    best = None
    for setting in TRAINERS[trainer].settings:
        print(f"  {trainer}, {setting}: ", end="", file=sys.stderr, flush=True)
        contender = Contender(trainer, setting, workload)
        cleanup.callback(contender.close)
        limits = [2 * each.trial + 1 for each in filter(None, (best, *peers))]
        try:
            contender.try_out(best, min(limits, default=None))
        except TimeoutError:
            print("stopped, far behind the best peer", file=sys.stderr)
            continue
        print(f"{1e3 * contender.trial / contender.steps:.3f} ms per step", file=sys.stderr)
        best, *slower = sorted(filter(None, (best, contender)), key=lambda each: each.trial)
        for each in slower:
            each.close()
    return [best] if best else []


def compare(workload: str, rounds: int, epochs: int) -> list[list[str]]:
    print(f"{workload}: finding the best settings", file=sys.stderr)
    with ExitStack() as cleanup:
        able = [name for name, trainer in TRAINERS.items() if workload in trainer.workloads]
        contenders: list[Contender] = []
        for trainer in able:  # fitd comes first, and sets no limit for the others.
            contenders += find_best(trainer, workload, contenders[1:], cleanup)
        print(f"{workload}: {rounds} alternating rounds", file=sys.stderr)
        for _, contender in itertools.product(range(rounds), contenders):
            contender.run_round(epochs)

    medians = {each.trainer: statistics.median(each.step_ms) for each in contenders}
    fastest_peer = min(median for trainer, median in medians.items() if trainer != "fitd")
    return [
        [
            *(workload, each.trainer, each.setting),
            f"{medians[each.trainer]:.3f}",
            f"{min(each.step_ms):.3f} to {max(each.step_ms):.3f}",
            f"{each.first_step:.2f} s",
            f"{fastest_peer / medians[each.trainer]:.2f}x",
        ]
        for each in contenders
    ]


def print_table(rows: list[list[str]]) -> None:
    """In Markdown, ready for the manual."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in [rows[0], ["-" * width for width in widths], *rows[1:]]:
        print("|", " | ".join(map(str.ljust, row, widths)), "|")


def processor() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return f"{len(os.sched_getaffinity(0))} cores of {next(names, os.uname().machine)}"


def main() -> None:
    parser = argparse.ArgumentParser(prog="./run bench", description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3, help="3 by default")
    parser.add_argument("--epochs", type=int, default=2, help="timed in each round; 2 by default")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {unknown.pop()}; there are {', '.join(WORKLOADS)}")
    if min(arguments.rounds, arguments.epochs) < 1:
        parser.error("--rounds and --epochs must be at least 1")

    rows = [["Workload", "Trainer", "Setting", "ms per step", "Spread", "First step", "Speed"]]
    for workload in arguments.workloads or WORKLOADS:
        rows += compare(workload, arguments.rounds, arguments.epochs)
    print_table(rows)
    print(f"\nMedians in float32 with Adam, on {processor()}. The fastest peer's speed is 1.")
    print("First step: from the call to the first report of progress, compiling included.")


if __name__ == "__main__":
    main()
