"""How fitd's time and memory grow with 10 times the data, and with 10 times the layers.

Each figure is from a new server. Memory is its peak without the mapped dataset. The deep `resnet`
has 11 times the arithmetic, since the added blocks have no stride.
"""

import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from resident import fit_peak_mib
from support import (
    epoch_ends,
    first_step_seconds,
    fresh_server,
    parser_for,
    print_table,
    ratio,
    with_spread,
)
from workloads import WORKLOADS, Arrays, Workload, resnet, transformer

GROWN = {
    ("convnet", "Data"): replace(WORKLOADS["convnet"], steps=10 * WORKLOADS["convnet"].steps),
    ("transformer", "Layers"): replace(
        WORKLOADS["transformer"], build=partial(transformer, blocks=20)
    ),
    ("resnet", "Layers"): replace(WORKLOADS["resnet"], build=partial(resnet, blocks=10)),
}


def times(work: Workload, model: Path, arrays: Arrays) -> dict[str, float]:
    with fresh_server() as server:
        began = time.perf_counter()
        data = server.client.upload(*arrays)
        upload = time.perf_counter() - began
        first_step = first_step_seconds(server.client, work, model, data)
        first, second = epoch_ends(work.submit(server.client, model, data, epochs=2))
    return {"Upload, s": upload, "First step, s": first_step, "An epoch, s": second - first}


def compare(workload: str, what: str, rounds: int) -> Iterator[list[str]]:
    sizes = WORKLOADS[workload], GROWN[workload, what]
    figures: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    with tempfile.TemporaryDirectory() as place:
        cases = [(work, Path(place, f"{i}.keras"), work.data()) for i, work in enumerate(sizes)]
        for work, path, _ in cases:
            work.model().save(path)
        for _ in range(rounds):
            for i, case in enumerate(cases):
                for measure, seconds in times(*case).items():
                    figures[measure][i].append(seconds)
        for i, case in enumerate(cases):  # Apart, since sampling takes a core's time.
            with fresh_server() as server:
                figures["Memory, MiB"][i].append(fit_peak_mib(server, *case))
    if what != "Data":
        del figures["Upload, s"]
    for measure, (small, large) in figures.items():
        grown = with_spread(small), with_spread(large), ratio(large, small)
        yield [f"{what} of `{workload}`", measure, *grown]


def main() -> None:
    rounds = parser_for("growth", __doc__).parse_args().rounds
    print_table(
        "Time and memory at ten times the size",
        ["What grows", "Measure", "At 1×", "At 10×", "Growth"],
        (row for workload, what in GROWN for row in compare(workload, what, rounds)),
    )


if __name__ == "__main__":
    main()
