"""Times fitd, through a real server, side by side with its peers on the same cores.

Each peer's settings are tried for two epochs. Those within 1.5 times of the best then take turns
with fitd for several rounds, and leave once they fall behind. A round's first epoch is left out,
and the others are timed from one epoch's end to the next.
"""

import argparse
from contextlib import ExitStack

from contest import Contender, add_search_options, fastest_peers, leaders
from support import note, parser_for, positive, print_table, ratio, with_spread
from trainers import KERAS, TORCH
from workloads import WORKLOADS

CLOSE = 1.2  # A peer stays for another round if it has once come this near to the best.


def compare(workload: str, given: argparse.Namespace) -> list[str]:
    work = WORKLOADS[workload]
    names = TORCH if work.sparse_adam else TORCH + KERAS  # Keras has no sparse Adam.
    with ExitStack() as cleanup:
        peers = fastest_peers(names, workload, cleanup, given)
        own = cleanup.enter_context(Contender("fitd", workload))
        assert all(peer.matrices == own.matrices for peer in peers), "the models differ"
        for _ in range(given.rounds):
            for contender in own, *peers:
                contender.run_round(given.epochs)
            note("; ".join(f"{each.name}: {with_spread(each.step_ms)}" for each in (own, *peers)))
            peers = leaders(peers, CLOSE)
    best = min(peers, key=lambda peer: peer.median_ms)
    times = with_spread(own.step_ms), best.name, with_spread(best.step_ms)
    return [f"`{workload}`", *times, ratio(best.step_ms, own.step_ms), f"{work.target}×"]


def main() -> None:
    parser = parser_for("", __doc__, WORKLOADS)
    parser.add_argument("--epochs", type=positive, default=2, help="timed in a round; 2 by default")
    add_search_options(parser)
    given = parser.parse_args()
    print_table(
        "Milliseconds per step in float32 with Adam",
        ["Workload", "fitd", "Fastest peer", "Its time", "Speed-up", "Target"],
        (compare(workload, given) for workload in given.workloads),
    )


if __name__ == "__main__":
    main()
