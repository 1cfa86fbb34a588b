"""Times fitd beside itself, with settings that the comparison with its peers leaves alone.

The settings of a row take turns. Each has its time, and its speed-up over the row's first.
"""

import argparse
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from support import (
    epoch_ends,
    fresh_server,
    parser_for,
    positive,
    print_table,
    ratio,
    step_ms,
    with_spread,
)
from workloads import WORKLOADS


@dataclass(frozen=True)
class Variant:
    options: dict[str, Any] = field(default_factory=dict)  # Of the fit.
    policy: str = "float32"
    isa: str = "auto"


@dataclass(frozen=True)
class Report:
    title: str
    workloads: list[str]
    variants: dict[str, Variant]
    whole_epochs: int = 0  # If set, it times a whole job of that many, and not its steps.


def _at_1_4_and_32(option: str, **others: int) -> dict[str, Variant]:
    return {str(count): Variant({option: count, **others}) for count in (1, 4, 32)}


REPORTS = {
    "arithmetic": Report(
        "Milliseconds per step",
        ["mlp", "convnet", "mobilenet", "lstm", "transfer", "transformer", "resnet"],
        {
            "float32": Variant(),
            "`mixed_bfloat16`": Variant(policy="mixed_bfloat16"),
            "float32, AVX2 only": Variant(isa="avx2"),
        },
    ),
    "frozen": Report(
        "Seconds for a job of 5 epochs, from its start to its last epoch's end",
        ["transfer"],
        {"Backbone recomputed": Variant(), "Backbone cached": Variant({"cache_frozen": True})},
        whole_epochs=5,
    ),
    "execution": Report(
        "Milliseconds per step by `steps_per_execution`",
        ["mlp", "mobilenet"],
        _at_1_4_and_32("steps_per_execution"),
    ),
    "unrolling": Report(
        "Milliseconds per step by `unrolled_steps_per_execution`, with 32 steps per execution",
        ["mlp", "mobilenet"],
        _at_1_4_and_32("unrolled_steps_per_execution", steps_per_execution=32),
    ),
}


def saved(workload: str, policy: str, directory: Path) -> Path:
    import keras  # Only now, so that --help is quick.

    path = directory / f"{workload}-{policy}.keras"
    if not path.exists():
        keras.config.set_dtype_policy(policy)
        WORKLOADS[workload].model().save(path)
    return path


def compare(report: Report, workload: str, given: argparse.Namespace, models: Path) -> list[str]:
    work, variants = WORKLOADS[workload], list(report.variants.values())
    times: list[list[float]] = [[] for _ in variants]
    with ExitStack() as cleanup:
        clients = {
            isa: cleanup.enter_context(fresh_server("--cpu-isa", isa)).client
            for isa in {variant.isa for variant in variants}
        }
        data = {isa: client.upload(*work.data()) for isa, client in clients.items()}
        for _ in range(given.rounds):
            for variant, own in zip(variants, times, strict=True):
                model, isa = saved(workload, variant.policy, models), variant.isa
                epochs = report.whole_epochs or given.epochs + 1
                job = work.submit(clients[isa], model, data[isa], epochs, **variant.options)
                ends = epoch_ends(job)
                if report.whole_epochs:
                    start = next(event.time for event in job.events() if event.state == "running")
                    own.append(ends[-1] - start.timestamp())
                else:
                    own.extend(step_ms(ends, work.steps))
                job.delete()
    others = (f"{with_spread(each)}, {ratio(times[0], each)}" for each in times[1:])
    return [f"`{workload}`", with_spread(times[0]), *others]


def main() -> None:
    parser = parser_for("variants", __doc__)
    parser.add_argument("--epochs", type=positive, default=1, help="timed in a round; 1 by default")
    parser.add_argument("--report", choices=REPORTS, help="only this one")
    parser.add_argument("--workload", choices=WORKLOADS, help="in place of each report's own")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as place:
        for report in [REPORTS[given.report]] if given.report else REPORTS.values():
            names = [given.workload] if given.workload else report.workloads
            rows = (compare(report, name, given, Path(place)) for name in names)
            print_table(report.title, ["Workload", *report.variants], rows)


if __name__ == "__main__":
    main()
