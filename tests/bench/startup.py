"""Times fitd from submitting to the first finished step, beside the time that Keras compiles for.

The data is already uploaded, and the model's upload counts. Every figure is from a new process, so
nothing is cached. Keras's is what a first fit of one step takes more than a second one.
"""

import statistics
from collections import defaultdict
from collections.abc import Iterator

from contest import Contender
from support import parser_for, print_table, with_spread
from trainers import KERAS_DEFAULTS

FORMS = ["A Keras model", "A `.keras` file"]


def compare(workload: str, rounds: int) -> Iterator[list[str]]:
    seconds = defaultdict(list)
    for _ in range(rounds):
        with Contender("fitd", workload) as own:
            for form, taken in zip(FORMS, own.ask("start_up"), strict=True):
                seconds[form].append(taken)
        for name in KERAS_DEFAULTS:
            with Contender(name, workload) as peer:
                seconds[name].append(peer.ask("warm_up"))
    for form in FORMS:
        row = [f"`{workload}`", form, with_spread(seconds[form])]
        for name in KERAS_DEFAULTS:
            share = statistics.median(seconds[form]) / statistics.median(seconds[name])
            row += [with_spread(seconds[name]), f"{share:.1%}"]
        yield [*row, "10%"]


def main() -> None:
    given = parser_for("startup", __doc__, ["convnet", "mobilenet"]).parse_args()
    peers = (title for name in KERAS_DEFAULTS for title in (name, "Share"))
    print_table(
        "Seconds to fitd's first finished step, and of Keras's compiling",
        ["Workload", "Submitted", "fitd", *peers, "Target"],
        (row for workload in given.workloads for row in compare(workload, given.rounds)),
    )


if __name__ == "__main__":
    main()
