"""Times a whole `client.fit` of `convnet` on Fashion-MNIST, beside `model.fit` at its best setting.

Each fit is the first of a new process. fitd's includes the upload of data and model, and the
download of the result. Keras's includes its compiling.
"""

import os
from contextlib import ExitStack

from contest import Contender, add_search_options, fastest_peers
from support import note, parser_for, positive, print_table, ratio, with_spread
from trainers import KERAS


def main() -> None:
    parser = parser_for("whole-fit", __doc__)
    parser.add_argument("--epochs", type=positive, default=5, help="5 by default")
    add_search_options(parser)
    given = parser.parse_args()
    with ExitStack() as cleanup:
        best = fastest_peers(KERAS, "convnet", cleanup, given)[0].name
    seconds: dict[str, list[float]] = {best: [], "fitd": []}
    accuracy = {}
    for _ in range(given.rounds):
        for name, times in seconds.items():
            with Contender(name, "convnet") as each:
                taken, accuracy[name] = each.ask(
                    "whole_fit", os.environ["FASHION_MNIST"], given.epochs
                )
            times.append(taken)
            note(f"{name}: {taken:.1f} s")
    print_table(
        f"Seconds for {given.epochs} epochs of `convnet` on Fashion-MNIST",
        ["Trainer", "Time", "Training accuracy", "Speed-up", "Target"],
        (
            [name, with_spread(times), f"{accuracy[name]:.1%}", ratio(seconds[best], times), target]
            for (name, times), target in zip(seconds.items(), ["", "2×"], strict=True)
        ),
    )


if __name__ == "__main__":
    main()
