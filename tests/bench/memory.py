"""The server's peak memory over an upload and an epoch, beside that of its peers.

Each is the resident set of a new process, with its libraries and without one copy of the data. The
server's includes its helper processes. Compiling for XLA or with torch.compile only takes more.
"""

import statistics

from contest import Contender
from support import parser_for, print_table, with_spread
from trainers import KERAS_DEFAULTS, TORCH

PEERS = [TORCH[0], *KERAS_DEFAULTS]


def peak_of(name: str, workload: str) -> float:
    with Contender(name, workload) as contender:
        return float(contender.ask("peak_memory"))


def compare(workload: str, rounds: int) -> list[str]:
    peaks = [[peak_of(name, workload) for _ in range(rounds)] for name in ["fitd", *PEERS]]
    own, *peers = map(statistics.median, peaks)
    return [f"`{workload}`", *map(with_spread, peaks), f"{own / min(peers):.0%}", "50%"]


def main() -> None:
    given = parser_for("memory", __doc__, ["mlp", "convnet", "mobilenet"], rounds=1).parse_args()
    print_table(
        "Peak memory in MiB, without the data",
        ["Workload", "fitd", *PEERS, "Share of the leanest", "Target"],
        (compare(workload, given.rounds) for workload in given.workloads),
    )


if __name__ == "__main__":
    main()
