"""What the benchmarks share: a server, their arguments, and the form of their reports."""

import argparse
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from workloads import WORKLOADS, Workload

if TYPE_CHECKING:
    import fitd
    from harness import Server


@contextmanager
def fresh_server(*flags: object) -> Iterator["Server"]:
    """On the CPU, as the peers are."""
    from harness import Server  # PyTorch's Python has no gRPC.

    with (
        tempfile.TemporaryDirectory() as place,
        Server(Path(place), "--device", "cpu", *flags) as server,
    ):
        yield server


def epoch_ends(job: "fitd.Job") -> list[float]:
    """Waits for the job, and gives those times by the server's clock."""
    ends = [event.time.timestamp() for event in job.events() if event.kind == "epoch"]
    job.wait(verbose=0)  # Raises the job's error.
    return ends


def step_ms(ends: Iterable[float], steps: int) -> list[float]:
    """Of each epoch but the first."""
    return [1e3 * (end - begin) / steps for begin, end in itertools.pairwise(ends)]


def first_step_seconds(client: "fitd.Client", work: Workload, model: Any, data: Any) -> float:
    """From the call of `submit`. Reports of progress are spaced out, so the job has one step."""
    began = time.time()
    job = work.submit(client, model, data, epochs=1, steps_per_epoch=1)
    return epoch_ends(job)[0] - began


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _workload(name: str) -> str:
    if name not in WORKLOADS:
        raise argparse.ArgumentTypeError(f"there is no {name}; there are {', '.join(WORKLOADS)}")
    return name


def parser_for(
    command: str, text: str, workloads: Iterable[str] = (), rounds: int = 3
) -> argparse.ArgumentParser:
    """It takes --rounds, and workloads if there are default ones."""
    parser = argparse.ArgumentParser(f"./run bench {command}".strip(), description=text)
    parser.add_argument("--rounds", type=positive, default=rounds, help=f"{rounds} by default")
    if names := list(workloads):
        listed = f"by default {', '.join(names)}"
        parser.add_argument(
            "workloads", nargs="*", type=_workload, default=names, metavar="WORKLOAD", help=listed
        )
    return parser


def figure(value: float) -> str:
    """With three significant digits, and no exponent."""
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def with_spread(values: Sequence[float]) -> str:
    """The median, with the least and the greatest if there are several."""
    median = figure(statistics.median(values))
    return f"{median} ({figure(min(values))}–{figure(max(values))})" if values[1:] else median


def ratio(above: Sequence[float], below: Sequence[float]) -> str:
    """Of the medians."""
    return figure(statistics.median(above) / statistics.median(below)) + "×"


def note(text: str) -> None:
    """Progress goes to the standard error, so that the output is only tables."""
    print(" ", text, file=sys.stderr, flush=True)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, ready for the manual. Each row is printed as soon as it comes."""
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    print(f"{title}, on {len(os.sched_getaffinity(0))} cores of {next(names, os.uname().machine)}.")
    print("\n|", " | ".join(header), "|\n" + "|---" * len(header) + "|", flush=True)
    for row in rows:
        print("|", " | ".join(map(str, row)), "|", flush=True)
    print()
